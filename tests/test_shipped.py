"""The files under configs/ and sweeps/: they plan without a network, follow their papers, and train."""

import dataclasses
import functools
import re
import socket
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import lit_tidegsa
from lit_tidegsa.config.arguments import read_settings
from lit_tidegsa.config.optim import OptimConfig
from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.data.cache import id_count
from lit_tidegsa.nn.decoder import costs_of
from lit_tidegsa.study import estimates
from lit_tidegsa.study.jobs import data_tag
from lit_tidegsa.study.ladder import check_ladder
from lit_tidegsa.study.plan import Arm, Plan, make_plan
from lit_tidegsa.study.plan_view import PlanView
from lit_tidegsa.study.spec import read_sizes, read_study
from lit_tidegsa.train.optim.optimiser import Optimiser
from lit_tidegsa.train.optim.schedules import learning_rate

ROOT = Path(__file__).parent.parent


def names_under(folder: str) -> list[str]:
    return sorted(path.relative_to(ROOT / folder).as_posix()[:-5] for path in (ROOT / folder).rglob("*.yaml"))


CONFIGS, STUDIES = names_under("configs"), names_under("sweeps")
LADDERS = [name for name in STUDIES if "ladder" in name]
PUBLISHED = re.search(r"^STUDIES \?= (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
SIZED_STUDIES = [name for name in STUDIES if name not in ("quickstart", *LADDERS, *PUBLISHED)]
CLASSIC_SIZES = ("sotu", "sotu-long", "key-arms")
SIZES = [(name, size) for name in STUDIES for size in read_study(ROOT / f"sweeps/{name}.yaml").spec.sizes or [None]]
LAPTOP_TOKENS = 1_000_000
"""Well under the training split of builtin:python, which differs between Python versions."""


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse(*arguments, **options):
        # Not an Exception, so that no fallback in a library can swallow it.
        pytest.fail("tried to use the network")

    monkeypatch.setattr(socket.socket, "__init__", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)


def shipped(name: str, *flags: str) -> Arm:
    config = read_settings(["--config", str(ROOT / f"configs/{name}.yaml"), *flags]).config()
    config = config.resolved(config.model.arch.vocab_size or id_count(config.data))
    return Arm(name, config, costs_of(config.model.arch, config.data.seq_len, config.tokens), (), frozenset(), {}, 0)


@functools.cache
def planned(name: str, size: str | None) -> Plan:
    return make_plan(read_study(ROOT / f"sweeps/{name}.yaml", size))


def by_default(name: str) -> list[Plan]:
    """The plans that a command acts on when it is given no size."""
    return [planned(name, study.size) for study in read_sizes(ROOT / f"sweeps/{name}.yaml")]


def check_run(config: RunConfig) -> None:
    if not config.data.task_name:  # A task never runs out.
        assert config.tokens <= (LAPTOP_TOKENS if config.data.source == "builtin:python" else config.data.max_tokens)
    if "swa" in config.model.arch.mixers:
        assert config.model.arch.window < config.data.seq_len


def warmup_steps(config: RunConfig) -> int:
    optim, steps = config.model.optim, config.trainer.max_steps
    return round(optim.lr / learning_rate(optim, 1, steps))


def test_sockets_are_refused():
    with pytest.raises(pytest.fail.Exception, match="network"):
        socket.socket()


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_resolves_and_repeats_no_data(name):
    check_run(shipped(name).config)


@pytest.mark.parametrize(
    ("name", "width", "layers", "matrix_params"),
    [("750m", 2048, 8, 0.749e9), ("1b", 2048, 16, 1.236e9), ("3b", 3072, 28, 3.213e9)],
)
def test_tide_follows_its_paper(name, width, layers, matrix_params):
    tide, dense = shipped(f"tide/{name}-k8"), shipped(f"tide/{name}-k8", "--model.arch.tide.banks=0")
    assert dense.costs["matrix_params"] == pytest.approx(matrix_params, rel=1e-3)
    assert dense.costs["params"] - dense.costs["matrix_params"] == 128_256 * width
    assert tide.costs["params"] - dense.costs["params"] == 8 * 128_256 * width + 8 * width + layers * 9 * width

    config, optim = tide.config, tide.config.model.optim
    assert 0 <= config.tokens - 200e9 < config.tokens_per_step
    assert (config.model.recipe, config.data.seq_len, warmup_steps(config)) == ("classic", 2048, 10_000)
    assert (optim.lr, optim.betas, optim.weight_decay, optim.z_loss) == (1e-4, (0.9, 0.95), 0.1, 1e-6)
    assert learning_rate(optim, config.trainer.max_steps, config.trainer.max_steps) == pytest.approx(1e-5)


@pytest.mark.parametrize(("name", "mixers"), [("1.3b", ("gsa2",)), ("1.3b-hybrid", ("gsa2", "swa"))])
def test_gsa2_follows_its_paper(name, mixers):
    arm = shipped(f"gsa2/{name}")
    config, arch, optim = arm.config, arm.config.model.arch, arm.config.model.optim
    assert (config.model.recipe, round(arm.costs["params"] / 1e9, 2)) == ("classic", 1.30)
    assert (arch.mixers, arch.window, arch.gsa2.slots, arch.gsa2.key_decay_init) == (mixers, 2048, 128, "fast")
    assert 0 <= config.tokens - 100e9 < config.tokens_per_step
    assert warmup_steps(config) * config.tokens_per_step == pytest.approx(1e9, rel=1e-3)
    assert (config.data.seq_len, config.data.batch_size, config.trainer.precision) == (4096, 128, "bf16-mixed")
    assert (optim.lr, optim.betas, optim.weight_decay, optim.min_lr_ratio) == (4e-4, (0.9, 0.95), 0.1, 0.1)


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "tide/3b-k8"])
def test_a_config_fits_one_80_gb_card(name):
    assert estimates.memory(shipped(name, "--trainer.devices=1")).total < 80e9


def test_the_largest_config_fits_because_it_is_sharded_on_eight():
    arm = shipped("tide/3b-k8")
    assert 16 * arm.costs["params"] / 8 < estimates.memory(arm).total < 80e9


def test_memory_is_estimated_for_the_back_end_that_would_run():
    pytest.importorskip("triton")
    arms = [shipped("gsa2/1.3b", f"--model.backend={name}") for name in ("triton", "torch")]
    kernels, plain = map(estimates.memory, arms)
    assert (kernels.backend, plain.backend) == ("triton", "torch") and kernels.activations < plain.activations
    assert estimates.memory(arms[0], on_gpu=False) == plain


def test_the_docs_list_every_file_and_the_runs_of_each_study():
    pages = [(ROOT / "docs" / name).read_text("utf-8") for name in ("recall.md", "recipes.md")]
    rows = [line.strip("|").split("|") for page in pages for line in page.splitlines()]
    cells = {row[0].strip("` "): row for row in rows}
    assert {f"{name}.yaml" for name in CONFIGS} <= cells.keys()
    for name in STUDIES:
        views = list(map(PlanView, by_default(name)))
        runs = dict.fromkeys(sum(getattr(view, which).runs for view in views) for which in ("least", "planned"))
        assert cells[name][2].strip() == "–".join(map(str, runs)), name


def test_a_study_is_named_after_its_file():
    assert [read_study(ROOT / f"sweeps/{name}.yaml").spec.name for name in STUDIES] == STUDIES


@pytest.mark.parametrize("name", SIZED_STUDIES)
def test_a_study_opens_with_a_laptop_size_and_keeps_its_arms_at_every_size(name):
    first, *others = (planned(name, size) for study, size in SIZES if study == name)
    assert first.study.size == "laptop"
    assert all(arm.config.data.source == "builtin:python" or arm.config.data.task_name for arm in first.arms.values())
    assert others
    for plan in (first, *others):
        arms = plan.arms.keys() - {"normalised-input"}  # Only the classic recipe needs that control.
        assert arms == first.arms.keys() or (plan.study.size in CLASSIC_SIZES and arms < first.arms.keys())
        if plan.study.size in CLASSIC_SIZES:
            spec = plan.study.spec
            assert (spec.seeds, spec.looks, spec.compare, plan.effects) == ((0, 1, 2, 3, 4), None, None, [])
            assert {arm.config.model.recipe for arm in plan.arms.values()} == {"classic"}


@pytest.mark.parametrize("name", LADDERS)
def test_a_ladder_spans_fourfold_compute_on_one_test_text(name):
    plans = by_default(name)
    check_ladder(plans)
    small, _, large = (plan.arms[plan.baseline] for plan in plans)
    assert large.costs["train_flops"] > 4 * small.costs["train_flops"]
    assert len({data_tag(arm.config.data) for plan in plans for arm in plan.arms.values()}) == 1
    if name.endswith("-gpu"):
        assert all(estimates.memory(arm).total < 24e9 for arm in plans[-1].arms.values())


def test_the_activation_study_tests_its_interaction():
    keys = {
        tuple(one.key.rpartition(".")[2] for one in x.factors) for x in planned("gsa2-activation", "laptop").effects
    }
    assert keys == {("activation",), ("scaling",), ("activation", "scaling")}


@pytest.mark.parametrize(("name", "size"), SIZES)
def test_a_study_fits_80_gb_is_tuned_around_its_rate_and_matches_within_one_percent(name, size):
    plan = planned(name, size)
    if size not in (None, "laptop"):
        assert PlanView(plan, device_gb=80).warnings == []
    rates = plan.study.spec.tune.space["model.optim.lr"].extremes
    assert plan.tested == {arm.identity for arm in plan.arms.values()}
    for arm in plan.arms.values():
        if (name, arm.config.model.recipe) == ("sotu-tide", "classic"):
            # They share the modern arms' range, and their best learning rates were 0.008 and 0.016.
            assert min(rates) <= 0.008 and max(rates) >= 0.016 and plan.study.spec.tune.widen
        else:
            assert min(rates) < arm.config.model.optim.lr < max(rates)
        check_run(arm.config)
        for match in (solved.match for solved in arm.matches):
            assert arm.costs[match.equal] == pytest.approx(plan.arms[match.arm].costs[match.equal], rel=0.01)
        # A match that starves the MLP makes a control that loses for that reason alone.
        assert arm.config.model.arch.mlp_hidden >= arm.config.model.arch.d_model, arm.name

    repeats = plan.arms.keys() - {arm.name for arm in plan.distinct_arms}
    known = {("tide-controls", "paper"): {"same-compute"}, ("tide-gsa2", "laptop"): {"gsa2-normalised-input"}}
    assert repeats == known.get((name, size), set())


def test_every_laptop_architecture_takes_a_training_step():
    arms = [shipped(name) for name in CONFIGS] + [arm for name in STUDIES for arm in by_default(name)[0].arms.values()]
    laptop = {
        # Many arms differ only in the width that a match gave their MLP.
        dataclasses.replace(arm.config.model.arch, mlp_hidden=64): arm.name
        for arm in arms
        if arm.config.data.source == "builtin:python"
    }
    assert {"attention", "swa", "gsa2", "gsa", "gdn2", "oja2", "mamba3"} <= {m for arch in laptop for m in arch.mixers}

    for arch, name in laptop.items():
        model = lit_tidegsa.build(arch.to_dict() | {"init": "normal"}, seed=0)
        optimiser = Optimiser.of(model, OptimConfig(lr=1e-3).with_recipe("classic", arch.d_model))
        # Longer than one chunk, so that a state is carried.
        ids = torch.randint(arch.vocab_size, (2, 21), generator=torch.Generator().manual_seed(0))
        inputs, targets = ids[:, :-1], ids[:, 1:].flatten()

        before = F.cross_entropy(model(inputs).flatten(0, 1), targets)
        assert before.isfinite(), name
        before.backward()
        for key, parameter in model.named_parameters():
            assert parameter.grad is not None, (name, key)
            assert parameter.grad.isfinite().all(), (name, key)
            assert parameter.grad.any() or key == "memories.bigram.gains", (name, key)  # Its table starts at zero.
        optimiser.step()
        with torch.no_grad():
            assert F.cross_entropy(model(inputs).flatten(0, 1), targets) < before, name
