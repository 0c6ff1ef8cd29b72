"""The probes of the recurrent mixers, on known gates."""

import math

import pytest
import torch
from pytest import approx

from lit_tidegsa.evaluate.finding import NotApplicable


def forced(subject, stage, change):
    """Make one memory of the first layer run on other writes."""
    getattr(subject.model.layers[0].mixer, stage).memory.register_forward_hook(lambda _, __, writes: change(writes))


def constant(writes, **values):
    return writes._replace(**{name: torch.full_like(getattr(writes, name), value) for name, value in values.items()})


def in_turn(like, slots):
    """Token t has the one-hot code t mod `slots`."""
    codes = torch.nn.functional.one_hot(torch.arange(like.shape[1]) % slots, like.shape[-1])
    return codes[None, :, None].expand_as(like).float()


@pytest.fixture
def hybrid(subject_with):
    return subject_with(banks=0, mixers=["gsa2", "swa"])


def test_gates_by_stage(hybrid, measure):
    forced(hybrid, "key_stage", lambda writes: constant(writes, log_decay=math.log(0.9), erase=0.2, write=0.7))
    forced(hybrid, "value_stage", lambda writes: writes._replace(erase=in_turn(writes.erase, 8)))
    found = measure(hybrid, "gates")
    assert [found.metrics[f"layer_0/stage_1/{name}"] for name in ("decay", "erase", "write")] == approx([0.9, 0.2, 0.7])
    [row] = [row for row in found.rows if (row["stage"], row["gate"]) == (2, "erase")]
    assert [row[name] for name in ("mean", "p75", "p95")] == approx([1 / 8, 0, 1], abs=6e-4)


def test_half_life_of_a_known_decay_and_a_known_erase(hybrid, measure):
    forced(hybrid, "key_stage", lambda writes: constant(writes, log_decay=-math.log(2) / 5, erase=0))

    def erasing(writes):
        slow = constant(writes, log_decay=-math.log(2) / 100, erase=0.25)
        return slow._replace(address=in_turn(writes.address, 1))

    forced(hybrid, "value_stage", erasing)
    metrics, kept = measure(hybrid, "half-life").metrics, 0.75 * 2**-0.01
    names = ("decay_half_life", "write_half_life", "retained")
    assert [metrics[f"stage_1/{name}"] for name in names] == approx([5, 5, 2 ** (-8 / 5)], rel=1e-4)
    assert [metrics[f"stage_2/{name}"] for name in names] == approx([100, math.log(0.5, kept), kept**8], rel=1e-4)


def test_a_half_life_beyond_the_window_is_left_out(hybrid, measure):
    forced(hybrid, "key_stage", lambda writes: constant(writes, log_decay=-1e-3, erase=0))
    metrics = measure(hybrid, "half-life").metrics
    assert "stage_1/write_half_life" not in metrics and metrics["stage_1/retained"] == approx(math.exp(-8e-3))


@pytest.mark.parametrize("key_rule", ["oja2", "delta2"])
def test_slots_of_known_codes(key_rule, subject_with, measure):
    subject = subject_with(banks=0, mixers=["gsa2", "swa"], gsa2={"slots": 8, "key_rule": key_rule})
    mixer = subject.model.layers[0].mixer
    mixer.code.register_forward_hook(lambda _, __, code: in_turn(code, 4))
    mixer.activation.register_forward_hook(lambda _, __, h: torch.ones_like(h))
    metrics, names = measure(subject, "slots").metrics, ("slots", "per_token", "directions", "idle")
    assert [metrics[f"write/{name}"] for name in names] == approx([4, 1, 4, 0.5], abs=1e-3)
    assert [metrics[f"read/{name}"] for name in names] == approx([8, 8, 1, 0], abs=1e-3)


def test_states_of_a_geometric_sum(hybrid, measure):
    def adding(writes):
        return constant(writes, address=8**-0.5, payload=1, log_decay=math.log(0.95), erase=0, write=1)

    forced(hybrid, "key_stage", adding)
    metrics = measure(hybrid, "states").metrics
    assert metrics["stage_1/norm"] == approx(8**0.5 * (1 - 0.95**16) / 0.05, rel=1e-4)
    assert metrics["stage_1/growth"] == approx((1 - 0.95**64) / (1 - 0.95**16), rel=1e-4)
    assert metrics["stage_1/rank"] == approx(1, abs=1e-3) and metrics["stage_2/rank"] > 1.5


@pytest.mark.parametrize(
    ("mixer", "applying"),
    [
        ("gsa", "gates half-life slots states"),
        ("gdn2", "gates half-life states"),
        ("oja2", "gates half-life states"),
        ("mamba3", "states"),
        ("attention", ""),
    ],
)
def test_the_baselines(mixer, applying, subject_with, measure):
    subject = subject_with(banks=0, mixers=[mixer], mamba3={"state_dim": 8, "head_dim": 8})
    for name in ("gates", "half-life", "slots", "states"):
        if name in applying:
            metrics = measure(subject, name, tokens=64).metrics
            assert any("layer_1" in key for key in metrics) and all(map(math.isfinite, metrics.values()))
        else:
            with pytest.raises(NotApplicable, match="has no gsa2"):
                measure(subject, name)
