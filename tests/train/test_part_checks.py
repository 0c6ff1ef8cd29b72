"""The checks on a user's parts, with the mixers in `tests/nn/checked_parts.py`."""

import importlib
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import lit_tidegsa
from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.evaluate.finding import NotApplicable
from lit_tidegsa.evaluate.generation import generate
from lit_tidegsa.evaluate.probes import Settings
from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.evaluate.subject import Subject
from lit_tidegsa.nn.parts.checks import verdicts
from lit_tidegsa.train.part_checks import check_parts, examine_parts
from lit_tidegsa.util.errors import SettingError, UserError

PARTS = Path(__file__).parents[1] / "nn" / "checked_parts.py"
SMALL = {"d_model": 16, "n_layers": 1, "n_heads": 2, "window": 8, "gsa2.slots": 4, "mamba3.state_dim": 8}
BUILT_IN = ["Attention", "SlidingWindowAttention", "Gsa2", "Gsa", "Gdn2", "Oja2", "Mamba3"]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(PARTS.parent)


def arch(name):
    return SMALL | {"vocab_size": 257, "mixers": [f"checked_parts.{name}"]}


def config(name, length=256, **trainer):
    settings = {"model.arch": arch(name), "data.seq_len": length, "trainer": {"accelerator": "cpu"} | trainer}
    return RunConfig.from_dict(settings).resolved(257)


def refusal(*arguments, matched=(), **trainer):
    with pytest.raises(SettingError) as caught:
        check_parts(config(*arguments, **trainer), matched)
    assert caught.value.problem.startswith(f"checked_parts.{arguments[0]} ")
    return caught.value.problem


def scrambled(name):
    model, generator = lit_tidegsa.build(arch(name)).eval(), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.5, generator=generator)
    return model


@pytest.mark.parametrize("name", ["Next", "Faint", "Gated", "Shut", "Detached", "Dropped", "Long", "Ragged"])
def test_a_read_of_the_next_token_is_refused_with_its_position(name):
    position, cut = re.search(r"not causal: .* position (\d+) .* position (\d+) on", refusal(name)).groups()
    assert int(cut) == int(position) + 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *((name, "is not causal") for name in ("Mean", "InChunk", "TopK", "Circular")),
        ("Last", "position 0 changes"),
        ("Edge", "position 127 changes"),
        ("OddEdge", "position 36 changes"),
        ("Training", "in training mode"),
        ("Eval", "in eval mode"),
        ("NoGrad", "in eval mode"),
        *((name, "mixes the rows") for name in ("BatchNorm", "RowBefore", "RowAfter", "Joined")),
        *((name, "carries state") for name in ("Carried", "Shared")),
        ("Unseeded", "PyTorch's generator"),
        ("Raising", "raised RuntimeError at checked_parts.py:"),
        ("Overflowing", "NaN or infinity"),
        ("Narrow", "of [1, 256, 1]"),
        ("Triple", "returned a tuple"),
        *((name, "counts about") for name in ("FreeScores", "FreeAttention", "Reused", "Bare")),
        *((name, "counts at most") for name in ("DearScores", "Doubled")),
    ],
)
def test_a_fault_is_named(name, words):
    assert words in refusal(name)


@pytest.mark.parametrize("name", ["Autocast", "Faint"])
def test_a_run_in_16_bits_is_checked_in_them_and_in_fp32(name):
    assert "is not causal" in refusal(name, 32, precision="bf16-mixed")


@pytest.mark.parametrize(
    "name",
    [
        *("Dropout", "Noisy", "OwnNoise", "Annealed", "Experts", "Fft", "FftTopK", "Root", "Fp32", "Aligned", "Gru"),
        *("Scores", "Windowed", "Quadratic", "Stateless", "Cacheless", "Long"),
        *(f"Cacheless{name}" for name in BUILT_IN),
    ],
)
def test_a_sound_part_may_train_and_no_generator_moves(name):
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    check_parts(config(name, 48))
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[2]
    assert (np.random.get_state()[1] == before[1]).all()


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_subclass_of_a_built_in_mixer_passes_everything(name):
    report, _mlp = examine_parts(config(f"My{name}", 24))
    assert (report.generation, report.unmatchable) == ("cache", {})


def test_the_count_of_attention_follows_the_documented_formula():
    report, _mlp = examine_parts(config("MyAttention"))
    assert report.counted_flops == pytest.approx(2 * 4 * 16 * 16 + 4 * 16 * 257 / 2, rel=0.01)
    assert report.counted_state == 2 * 16 * 256


@pytest.mark.parametrize(("name", "quantity"), [("Stateless", "state_size"), ("Experts", "train_flops")])
def test_a_figure_that_is_far_off_cannot_be_matched_on(name, quantity):
    check_parts(config(name, 48), matched=["params"])
    assert "own_cost" in refusal(name, 48, matched=[quantity])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_part_for_a_gpu_is_left_to_the_run_but_a_leak_is_not():
    check_parts(config("Raising", accelerator="gpu"))
    assert "is not causal" in refusal("Next", accelerator="gpu")


def test_compiled_code_is_still_compiled_after_the_checks():
    check_parts(config("Compiled", 24))
    scrambled("Compiled")(torch.zeros(1, 24, dtype=torch.long))
    assert importlib.import_module("checked_parts").COMPILED_CALLS == [1]


def test_numpy_and_python_start_values_follow_the_seed():
    first, again, other = (lit_tidegsa.build(arch("NumpyStart"), seed).layers[0].mixer.drawn for seed in (0, 0, 1))
    assert torch.equal(first, again) and (first != other).all()


@pytest.mark.parametrize(
    ("name", "length"), [("Cacheless", 9), ("CachelessAttention", 9), ("Summing", 9), ("Forgetful", 600)]
)
def test_generation_gives_the_tokens_of_full_passes_whatever_the_cache_does(name, length):
    model, draw = scrambled(name), random.Random(0)
    prompts = [draw.choices(range(257), k=size) for size in (length, 3, length, 5)]
    expected = [list(prompt) for prompt in prompts]
    for _ in range(6):
        for row in expected:
            row.append(int(model(torch.tensor([row]))[0, -1].argmax()))
    assert generate(model, prompts, 6) == [row[-6:] for row in expected]


def test_a_wrong_cache_is_not_handed_out_or_timed():
    with pytest.raises(UserError, match="different outputs from its cache"):
        scrambled("Cacheless").new_cache()
    assert scrambled("Summing").new_cache().length == 0
    with pytest.raises(UserError, match="left padding"):
        scrambled("Summing").new_cache(torch.tensor([0, 2]))
    with pytest.raises(NotApplicable, match="different outputs from its cache"):
        Bench(Subject("model", scrambled("Cacheless"), context=16), Settings()).measure("decoding")


@pytest.mark.parametrize("command", ["fit", "validate", "test", "check"])
def test_a_leak_exits_2_before_a_run_is_opened(project, command):
    message = project.refused(command, "--config", "tiny.yaml", "--model.arch.mixers=[checked_parts.Next]")
    assert "model.arch.mixers: checked_parts.Next is not causal" in message


def test_check_reports_on_every_mixer_and_trains_nothing(project):
    flags = "check", "--config", "tiny.yaml", "--model.arch.mixers=[swa, checked_parts.Cacheless]"
    found = {one["part"]: one["generation"] for one in project(*flags, "--json").json}
    assert found == {"swa": "cache", "checked_parts.Cacheless": "full passes", "swiglu": "cache"}
    assert "swa may train at a length of 24" in project(*flags).out and not project.all_runs()


def test_the_checks_change_no_number(project, monkeypatch):
    verdicts.require_causal.cache_clear()
    checked = project.fit("--model.arch.mixers=[checked_parts.Experts]", "--trainer.max_steps=3")
    monkeypatch.setattr("lit_tidegsa.train.checks.check_parts", lambda config: None)
    unchecked = project.fit("--model.arch.mixers=[checked_parts.Experts]", "--trainer.max_steps=3")
    first, second = (lit_tidegsa.load(run.id, trust_code=True).state_dict() for run in (checked, unchecked))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert checked.id != unchecked.id and checked.metrics["test/loss"] == unchecked.metrics["test/loss"]


def test_a_stored_model_that_leaks_opens_but_is_not_scored(project, monkeypatch):
    monkeypatch.setattr("lit_tidegsa.train.checks.check_parts", lambda config: None)
    run = project.fit("--model.arch.mixers=[checked_parts.Next]", "--trainer.max_steps=1")
    for command in (["eval"], ["probe"], ["generate", "--prompt", "a"]):
        assert "is not causal" in project.refused(command[0], run.id, "--trust-code", *command[1:])
    assert lit_tidegsa.load(run.id, trust_code=True).arch.mixers == ("checked_parts.Next",)


def test_a_leak_beyond_the_training_length_stops_a_measurement_there(project):
    run = project.fit("--model.arch.mixers=[checked_parts.Long]", "--trainer.max_steps=1")
    outcome = project("probe", run.id, "position", "--trust-code", "--reach", "10", "--no-log")
    assert outcome.code == 2 and "is not causal" in outcome.err
