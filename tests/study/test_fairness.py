"""Only like is compared with like, and the report names what a reader must know."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from lit_tidegsa.study.metrics import known_direction
from lit_tidegsa.study.report.answer import answer
from lit_tidegsa.study.results import gather
from lit_tidegsa.study.spec import read_study
from lit_tidegsa.study.verdicts.cautions import spike
from lit_tidegsa.tracking.store import Row

LR = "model.optim.lr"
SHORT = {"trainer.max_steps": 2}
NORMED = {"set": {"model.arch.embedding_norm": False}}


def untested(study, **options):
    (comparison,) = study.report(**options)["comparisons"]
    assert (comparison["verdict"], comparison["p"]) == ("inconclusive", None)
    return comparison["reason"]


def test_tokenizers_are_compared_in_bits_per_byte_and_never_per_token(project, study, sweep):
    sweep({"bpe": {"set": {"data.tokenizer": "bpe:300"}}, "bytes": {}}, set=SHORT)
    found = study.report()
    assert found["metric"] == "test/bpb" and found["comparisons"][0]["p"] and not found["comparisons"][0]["exploratory"]
    for metric in (
        "test/loss",
        "val/ppl",
        "test/accuracy",
        "test/loss_common",
        "train/loss",
        "train/tokens_per_second",
    ):
        assert "per token" in untested(study, metric=metric)


def test_there_is_no_verdict_across_held_out_texts_until_the_arms_share_one(project, study, sweep):
    arms = {"small": {"set": {"data.max_tokens": 9000}}, "large": {}}
    rows = Path("corpus.jsonl").read_text().splitlines()
    project.write(
        "long.jsonl",
        "\n".join(row[:10] + row[10:].replace(" ", f" {copy}") for copy in range(30) for row in rows[:1000]),
    )
    shared = SHORT | {"data.source": "long.jsonl"}
    sweep(arms, set=shared, metric="test/bpb")
    assert "will get no verdict" in sweep.outcome.err and "data.held_out" in untested(study)

    project.write("apart.jsonl", "\n".join(rows[1000:]))
    sweep(arms, set=shared | {"data.held_out": "apart.jsonl"}, metric="test/bpb")
    assert study.report()["comparisons"][0]["p"] and "training text" in untested(study, metric="test/loss_common")


def test_arms_at_chance_are_not_equivalent(project, study, sweep):
    task = {"data.source": "task:mqar", "data.task": {"pairs": 4, "keys": 16, "values": 16, "examples": 100}}
    sweep({"dense": {}, "normed": NORMED}, set=SHORT | task, metric="test/accuracy", margin=0.9)
    assert "neither has learnt the task" in untested(study)


def test_a_pretrained_start_is_not_free(project, study, sweep):
    source = project.fit()
    shutil.copy(project.checkpoint(source), "pretrained.ckpt")
    arms = {
        "scratch": {},
        "warm": {"set": {"model.start.source": "pretrained.ckpt"}},
        "longer": {"match": {"arm": "warm", "equal": "train_flops", "vary": "trainer.max_steps"}},
    }
    sweep(arms, set={"trainer.max_steps": 4}, seeds=[0, 1, 2])
    found = study.report()
    warm, _, longer = found["comparisons"]
    assert found["arms"]["warm"]["source_flops"] == float(source.params["cost.train_flops"])
    assert warm["cost_ratios"]["train_flops"] == (8 + 4) / 4
    assert (longer["cost_ratios"]["train_flops"], longer["matched_on"]) == (1, ("train_flops",))
    shutil.copy(project.checkpoint(study.runs[0]), "pretrained.ckpt")
    assert "a pretrained start that has since changed" in study.report()["cautions"][0]
    Path("pretrained.ckpt").unlink()
    assert study.report()["comparisons"] == found["comparisons"]

    shutil.copy(project.checkpoint(study.runs[1]), "twice.ckpt")
    sweep({"scratch": {}, "warm": {"set": {"model.start.source": "twice.ckpt"}}}, set={"trainer.max_steps": 4})
    results = gather(read_study(Path("study.yaml")), project.store)
    assert results.comparisons[0].cost_ratios["train_flops"] is None and results.comparisons[0].pretrained == ("warm",)
    study.write(arms=arms | {"warm": {"set": {"model.start.source": "twice.ckpt"}}})
    assert "are unknown" in project.refused("plan", "study.yaml")


@pytest.mark.parametrize(
    ("metric", "direction"),
    [
        ("train/tokens_per_second", "maximize"),
        ("train/seconds", "minimize"),
        ("val/f1", "maximize"),
        ("test/top5_acc", "maximize"),
        ("val/aux_loss", "minimize"),
        ("test/bpb", "minimize"),
        ("val/my_score", None),
        ("train/grad_norm", None),
    ],
)
def test_the_direction_follows_from_the_metric_or_must_be_given(project, study, metric, direction):
    assert known_direction(metric) == direction
    study.write(metric=metric, set={"trainer.callbacks": [{"class_path": "Timer"}]})
    assert read_study(Path("study.yaml")).spec.direction_of(metric) == direction
    assert direction or "direction: say whether" in project.refused("plan", "study.yaml")


def test_a_metric_with_no_known_direction_gets_no_verdict(project, study, sweep):
    sweep(set=SHORT, metric="train/tokens_per_second", flags=["--workers", 2])
    assert "one at a time" in sweep.outcome.err
    assert study.report()["direction"] == "maximize" and "--direction" in untested(study, metric="train/grad_norm")


def test_speeds_are_compared_only_between_runs_that_were_timed_alike(project, study, sweep):
    sweep({"dense": {}}, set=SHORT, metric="train/tokens_per_second")
    sweep(set=SHORT | {"data.micro_batch_size": 1}, metric="train/tokens_per_second")
    assert "different data.micro_batch_size" in untested(study)


def test_a_study_is_tuned_by_default_until_each_best_rate_is_inside(project, study, sweep):
    arms, low = {"dense": {}, "normed": NORMED}, {LR: 0.03}
    started = sweep(arms, set=low, tune=...)
    for name, arm in study.report()["arms"].items():
        own = [run for run in study.runs if run.tags["arm"] == name]
        tried = {float(run.params[LR]): run.metrics["val/loss"] for run in own if run.tags["role"] == "tuning"}
        assert list(tried)[:4] == [0.03, 0.015, 0.06, 0.12]
        assert min(tried) < arm["tuned"][LR] == min(tried, key=tried.get) < max(tried)
        assert [run.tags["role"] for run in own[len(tried) :]] == ["final"] * 2
    assert study.status == f"{len(started)} done, 0 running, 0 failed, 0 left"
    assert "one learning rate" not in answer(gather(read_study(Path("study.yaml")), project.store)).lead
    assert sweep(arms, set=low, tune={"space": {LR: {"choices": [0.06, 0.12]}}}) == []
    assert not study.report()["comparisons"][0]["exploratory"]


def test_arms_that_set_their_own_rate_are_not_tuned(project, study):
    study.write(arms={"dense": {}, "slow": {"set": {LR: 1e-4}}}, tune=...)
    assert project("plan", "study.yaml", "--json").json["runs"] == 2


def test_an_arm_at_an_edge_is_called_neither_worse_nor_equivalent(project, study, sweep):
    arms, tune = {"dense": {}, "normed": NORMED}, {"widen": 0, "space": {LR: {"choices": [1e-4, 2e-4]}}}
    sweep(arms, tune=tune, margin=10)
    assert "under-tuned" in untested(study) and "tune.widen" in untested(study)


def test_repeated_data_and_a_spike_are_named_in_every_report(project, study, sweep):
    sweep({"dense": {}}, set={"data.max_tokens": 480})
    project.store.log_rows(study.runs[1].id, [Row("train/loss_max", 9.0, 2**42, 6)])
    for _ in range(2):
        repeated, spiked = study.report()["cautions"]
        assert "repeated (2.11 passes)" in repeated and spiked.startswith("dense: the training loss spiked on seed 1 ")


def test_a_spike_is_told_from_the_noise_of_the_batches():
    draw, steps = np.random.default_rng(0), np.arange(1, 501)
    for noise in [0.02, 0.1, 0.3] * 20:
        losses = 3 + 4 * np.exp(-steps / 60) + draw.normal(0, noise, len(steps))
        for jump, expected in ((0, None), (0.6 + 12 * noise, 310)):
            losses[303:306] += jump
            rows = {step: losses[step - 1] for step in range(10, 501, 10)}
            found = spike(rows, {step: losses[step - 10 : step].max() for step in rows}, math.log(1100))
            assert (found and found[0]) == expected


def test_overlap_is_refused_or_its_share_is_reported(project, study, sweep):
    rows = Path("corpus.jsonl").read_text().splitlines()
    Path("leaky").mkdir()
    for name, chosen in {"train": rows[:900], "valid": rows[900:1000], "test": rows[:100]}.items():
        project.write(f"leaky/{name}.jsonl", "\n".join(chosen))
    leaky = SHORT | {"data.source": "leaky", "data.max_eval_bytes": 10**5}
    assert sweep(set=leaky, code=2) == [] and "test.jsonl" in sweep.outcome.err
    sweep(set=leaky | {"data.allow_overlap": True}, seeds=[0])
    assert study.report()["cautions"] == ["Every arm: 100.0% of the test text is also in the training text."]


def test_a_part_that_reads_the_next_token_stops_the_sweep_before_any_training(project, study, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    project.write(
        "peeking_mixer.py",
        "from lit_tidegsa.nn.mixers.attention import Attention\n"
        "class Ahead(Attention):\n"
        "    def forward(self, x, cache):\n"
        "        return super().forward(x.roll(-1, 1), cache)\n",
    )
    study.write(arms={"dense": {}, "ahead": {"set": {"model.arch.mixers": ["peeking_mixer.Ahead"]}}})
    message = project.refused("sweep", "study.yaml")
    assert "arm ahead" in message and "peeking_mixer.Ahead" in message and "position" in message
