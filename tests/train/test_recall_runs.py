"""Training on a recall task, through the commands."""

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
