"""The two recipes: Muon against PyTorch's, the groups and the schedule, and what a recipe means to a run's identity."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch.testing import assert_close

import lit_tidegsa
from lit_tidegsa.config.identity import settings_key
from lit_tidegsa.config.optim import OptimConfig
from lit_tidegsa.config.run import ModelConfig, RunConfig
from lit_tidegsa.data.batches import TrainingBatches
from lit_tidegsa.data.cache import prepare
from lit_tidegsa.formats.checkpoint import read_checkpoint
from lit_tidegsa.study.plan import make_plan
from lit_tidegsa.study.spec import read_study
from lit_tidegsa.train.optim.muon import Muon, orthogonalised
from lit_tidegsa.train.optim.optimiser import Optimiser
from lit_tidegsa.train.optim.schedules import learning_rate


def resolved(**settings):
    return RunConfig.from_dict({"model": settings}).resolved(257)


@pytest.mark.parametrize("nesterov", [True, False])
def test_muon_takes_the_steps_of_pytorchs(nesterov):
    generator, settings = torch.Generator().manual_seed(0), {"lr": 0.02, "weight_decay": 0.1, "momentum": 0.9}
    start = [torch.randn(shape, generator=generator) for shape in [(32, 8), (8, 32), (32, 8), (16, 24)]]
    ours, theirs = ([torch.nn.Parameter(x.clone()) for x in start] for _ in range(2))
    optimisers = [Muon(ours, nesterov=nesterov, **settings)]
    optimisers.append(torch.optim.Muon(theirs, nesterov=nesterov, adjust_lr_fn="match_rms_adamw", **settings))
    for _ in range(5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn(one.shape, generator=generator)
        for optimiser in optimisers:
            optimiser.step()
    for one, other, before in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() < 0.02 * (other - before).norm()  # PyTorch iterates in bf16.


def test_an_update_keeps_the_singular_vectors_and_evens_out_the_values():
    x = torch.randn(2, 3, 20, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    u, values, v = torch.linalg.svd(x, full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert_close(orthogonalised(x, 5), u * values[..., None, :] @ v)
    assert values.min() > 0.6 and values.max() < 1.3 and not orthogonalised(0 * x, 5).any()


def test_a_modern_run_equals_a_bare_loop(project):
    flags = "--model.arch.mixers=[gsa2, swa]", "--model.arch.tide.banks=2", "--model.optim.warmup=0.25"
    flags += "--model.optim.lr=0.01", "--model.optim.table_lr_ratio=7", "--model.optim.cooldown=0.5"
    flags += ("--model.optim.matrix_lr_ratio=0.5",)
    run = project.fit(*flags, "--model.optim.weight_decay=0.3", "--model.optim.eps=1e-6")
    saved = read_checkpoint(project.checkpoint(run))
    model, batches = lit_tidegsa.build(saved.config.model.arch.to_dict()), prepare(saved.config.data)

    def named(*words):
        return [x for name, x in model.named_parameters() if any(word in name for word in words) and x.ndim > 1]

    tables, others = named("embedding.", "tables."), named("head.", "router.", "conv.")
    groups = [(tables, 7, 0), (others, 1, 0.3), ([x for x in model.parameters() if x.ndim < 2], 1, 0)]
    adamw = [{"params": params, "ratio": ratio, "weight_decay": decay} for params, ratio, decay in groups]
    optimisers = [torch.optim.AdamW(adamw, betas=saved.config.model.optim.betas, eps=1e-6)]
    optimisers.append(Muon([x for x in named("") if x not in {*tables, *others}], weight_decay=0.3))
    rates = [0.005, 0.01, 0.01, 0.01, 0.0075, 0.005, 0.0025, 0]
    for step, rate in enumerate(rates):
        inputs, targets = TrainingBatches(batches, saved.config.data, 0).get(step)
        model.zero_grad()
        F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for optimiser in optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate * group.get("ratio", 0.5)
            optimiser.step()
    assert list(project.store.history(run.id, "train/lr").values()) == pytest.approx(rates)
    assert_close(saved.weights, dict(model.state_dict()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["muon", "adamw"])
@pytest.mark.parametrize(("recipe", "hidden", "factor"), [("modern", 64, 1), ("modern", 640, 0.1), ("classic", 640, 1)])
def test_only_a_very_wide_down_projection_takes_smaller_steps(name, recipe, hidden, factor):
    def steps(**optim):
        config = resolved(recipe=recipe, arch={"d_model": 16, "mlp_hidden": hidden}, optim={"name": name} | optim).model
        model = lit_tidegsa.build(config.arch.to_dict(), seed=0).double()
        before, generator = {k: x.clone() for k, x in model.named_parameters()}, torch.Generator().manual_seed(0)
        for x in model.parameters():
            x.grad = torch.randn(x.shape, generator=generator, dtype=x.dtype)
        Optimiser.of(model, config.optim).step()
        return {key: x - before[key] for key, x in model.named_parameters()}

    plain = steps(fan_in_limit=0)
    assert any("down" in key for key in plain)
    assert_close(steps(), {key: step * (factor if "down" in key else 1) for key, step in plain.items()})


@pytest.mark.parametrize("steps", [1, 2, 7, 100])
@pytest.mark.parametrize(("warmup", "cooldown"), [(0, 0), (0.03, 0.5), (0.6, 0.9), (1, 1)])
def test_wsd_rises_and_then_never_rises_again(steps, warmup, cooldown):
    optim = OptimConfig(lr=1, warmup=warmup, cooldown=cooldown).with_recipe("modern", 64)
    rates = [learning_rate(optim, step, steps) for step in range(1, steps + 1)]
    peak = rates.index(max(rates))
    assert 0 < rates[0] <= rates[peak] <= 1 and rates[-1] >= 0
    assert rates[:peak] == sorted(rates[:peak]) and rates[peak:] == sorted(rates[peak:], reverse=True)


def test_each_ingredient_is_a_key_and_the_name_alone_makes_no_new_run():
    classic, modern = resolved(recipe="classic"), resolved()
    spelled = classic.updated({"model.recipe": "modern"})
    assert settings_key(spelled) == settings_key(classic) != settings_key(modern)
    assert not modern.model.departures() and len(spelled.model.departures()) >= 10
    assert None not in modern.model.optim.flat().values() and None not in classic.model.optim.flat().values()


@pytest.mark.parametrize("recipe", ["modern", "classic"])
def test_a_recipe_has_the_values_that_the_manual_gives(recipe):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8").replace("`", "")
    rows = re.findall(r"^\| ((?:arch|optim)\.\w+) \| (.*?) \| (.*?) \|", page, re.MULTILINE)
    nulls, filled = ModelConfig(recipe).flat(), ModelConfig(recipe).with_recipe().flat()
    stated = {key: yaml.safe_load(values[recipe == "classic"].replace("weight_decay", "0.1")) for key, *values in rows}
    assert stated == {key: value for key, value in filled.items() if value != nulls[key]}


def test_classic_tables_follow_the_weight_decay_also_when_it_is_tuned():
    given = resolved(recipe="classic", optim={"weight_decay": 0.3})
    assert given.model.optim.table_weight_decay == 0.3
    assert resolved(recipe="classic").tuned({"model.optim.weight_decay": 0.3}) == given
    assert (
        resolved(optim={"weight_decay": 0}).tuned({"model.optim.weight_decay": 1}).model.optim.table_weight_decay == 0
    )


def test_a_grid_over_the_recipe_tunes_every_arm_around_both_rates(project):
    project.write("study.yaml", "base: tiny.yaml\narms: {r: {grid: {model.recipe: [classic, modern]}}}")
    plan = make_plan(read_study(Path("study.yaml")))
    rates = [arm.config.model.optim.lr for arm in plan.arms.values()]
    assert [arm.config.model.optim.name for arm in plan.arms.values()] == ["adamw", "muon"]
    assert set(plan.study.spec.tune.space["model.optim.lr"].choices) == {r * k for r in rates for k in (0.5, 1, 2)}


def test_a_checkpoint_keeps_its_recipe_and_hands_it_to_a_warm_start(project):
    path = project.checkpoint(project.fit("--model.recipe=classic", "--trainer.max_steps=2"))
    assert "model.recipe is 'classic'" in project.refused("fit", "--ckpt_path", path, "--model.recipe=modern")
    for flags in (["--model.start.source", path], ["--ckpt_path", path]):
        params = project.fit(*flags).params
        assert (params["model.recipe"], params["model.optim.name"]) == ("classic", "adamw")


def test_fit_names_the_recipe_and_a_window_that_covers_everything(project):
    flags = "--model.arch.mixers=[swa]", "--model.arch.window=24", "--model.optim.name=adamw"
    said = project("fit", "--config", "tiny.yaml", "--trainer.max_steps=1", *flags).err
    assert "Recipe: modern, but with optim.name = adamw" in said and "swa is plain attention" in said
