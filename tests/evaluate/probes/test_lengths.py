"""Loss, time and memory against length."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from pytest import approx

from lit_tidegsa.evaluate.finding import NotApplicable
from lit_tidegsa.evaluate.probes import speed


def test_position_against_a_loop(subject_with, measure, text):
    subject, ids = subject_with(banks=0), torch.tensor([256, *text.encode()])

    def nats(start, target):
        return float(F.cross_entropy(subject.model(ids[None, start:target])[0, -1], ids[target]))

    whole = [nats(0, target) for target in range(17, 33)]
    windowed = [nats(8 if target <= 24 else 16, target) for target in range(17, 33)]
    metrics = measure(subject, "position", reach=2, tokens=32).metrics
    assert metrics["loss_2x"] == metrics["loss_beyond"] == approx(sum(whole) / 16)
    assert metrics["excess_2x"] == approx((sum(whole) - sum(windowed)) / 16, abs=1e-5)
    assert metrics["excess_1x"] == 0 and abs(metrics["excess_2x"]) > 1e-3


def test_a_short_window_neither_gains_nor_loses_by_length(subject_with, measure):
    subject = subject_with(banks=0, mixers=["swa"], window=4)
    assert measure(subject, "position").metrics["excess_beyond"] == approx(0, abs=1e-5)
    with pytest.raises(NotApplicable, match="326 tokens, and a window takes 480"):
        measure(subject, "position", reach=30)


def test_the_cache_grows_with_attention_alone(subject_with, measure):
    def sizes(mixer):
        rows = measure(subject_with(banks=0, mixers=[mixer], n_layers=1), "decoding", batch=2).rows
        assert [row["length"] for row in rows] == [4, 8, 16, 32, 64] and all(row["ms"] > 0 for row in rows)
        return [row["cache_bytes"] for row in rows]

    keys_and_values, states = 2 * 2 * 16 * 4, 2 * 2 * 8 * (8 + 8) * 4
    assert 64 * keys_and_values <= (grown := sizes("attention"))[-1] and grown[-1] > grown[0]
    assert len(set(constant := sizes("gsa2"))) == 1 and states <= constant[0] < 2 * states


def test_a_prompt_is_timed_only_once_its_shape_has_run(subject_with, measure, monkeypatch):
    """A GPU compiles its kernels at the first call. Here a new length takes a second, and no other takes any time."""
    subject, lengths, ticks = subject_with(banks=0, n_layers=1), set(), itertools.count()
    subject.model.embedding.register_forward_pre_hook(lambda _, inputs: lengths.add(inputs[0].shape[1]))
    monkeypatch.setattr(speed, "now", lambda _: 1e3 * len(lengths) + 1e-3 * next(ticks))
    assert all(row["prefill_ms"] < 1 for row in measure(subject, "decoding", reach=1).rows)


def test_throughput_keeps_the_tokens_of_a_step_fixed(subject_with, measure):
    subject = subject_with(n_layers=1)
    one, two = (measure(subject, "throughput", batch=batch, reach=2).rows for batch in (1, 4))
    assert [(row["length"], row["sequences"]) for row in one] == [(8, 4), (16, 2), (32, 1)]
    assert two[0]["activation_bytes"] == approx(4 * one[0]["activation_bytes"], rel=0.15)
