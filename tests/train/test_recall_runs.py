"""Training on a recall task, through the commands."""

from pathlib import Path

import pytest

CONFIGS = Path(__file__).parents[2] / "configs" / "recall"
TASK = """\
model:
  arch: {d_model: 16, n_layers: 1, n_heads: 2}
data: {source: "task:overwrite", seq_len: 24, batch_size: 5, task: {pairs: [2, 3], keys: 8, values: 12, examples: 12}}
trainer: {max_steps: 4, accelerator: cpu, val_check_interval: 2}
"""


def test_a_task_is_trained_on_resumed_and_scored(project):
    project.write("tiny.yaml", TASK)
    run = project.fit()
    assert run.params["model.arch.vocab_size"] == "21"
    assert run.metrics["test/tokens"] == 6 * 2 + 6 * 3
    scores = {name.removeprefix("test/") for name in run.metrics if name.startswith("test/")}
    assert scores == {"loss", "ppl", "accuracy", "tokens"}  # There are no bytes, and no token is rare.

    path = project.checkpoint(run)
    assert "data.task.pairs is [2, 3] in the checkpoint, not 2" in project.refused(
        "fit", "--ckpt_path", path, "--data.task.pairs=2"
    )
    for flags in (
        ["--data.task.keys=7", "--data.task.values=13"],
        ["--data.source=corpus.jsonl", "--data.tokenizer=bytes"],
    ):
        assert "ids" in project.refused("test", "--ckpt_path", path, *flags)
    harder = project("test", "--ckpt_path", path, "--data.source=task:mqar", "--data.task.pairs=6")
    assert harder.code == 0, harder.err
    assert project.runs()[-1].metrics["test/tokens"] == 12 * 6


def test_a_study_refuses_a_key_that_its_source_does_not_read(project):
    project.write("tiny.yaml", TASK)
    study = "base: tiny.yaml\narms:\n  a: {}\n  b: {set: {%s}}\n"
    plan = project("plan", project.write("study.yaml", study % "data.task.values: 20"), "--json").json
    assert [arm["config"]["model"]["arch"]["vocab_size"] for arm in plan["arms"].values()] == [21, 29]
    for key in ("data.task.noise: 3", "data.tokenizer: bytes"):
        assert "has no effect on task:overwrite" in project.refused("plan", project.write("study.yaml", study % key))


def test_a_small_attention_model_passes_95_percent_and_eval_agrees_with_fit(project):
    project.write("tiny.yaml", (CONFIGS / "mqar.yaml").read_text("utf-8"))
    run = project.fit("--trainer.max_steps=500", "--data.task.examples=150", "--trainer.val_check_interval=1.0")
    assert run.metrics["test/accuracy"] > 0.95
    found = project("eval", run.id, "--tasks", "mqar", "--limit", 40, "--json").json["tasks"]["mqar"]
    assert found["accuracy.pairs_8.length_24"] > 0.95 and found["chance"] == pytest.approx((1 / 2 + 1 / 4 + 1 / 8) / 3)

    assert project("test", "--ckpt_path", project.checkpoint(run), "--data.task.pairs=8", "--data.seq_len=96").code == 0
    scored = project.runs()[-1].metrics
    flags = ("--pairs", 8, "--lengths", 96, "--limit", 150, "--json", "--no-log")
    found = project("eval", run.id, "--tasks", "mqar", *flags).json["tasks"]["mqar"]
    assert (found["accuracy"], found["loss"]) == pytest.approx((scored["test/accuracy"], scored["test/loss"]), rel=1e-4)
