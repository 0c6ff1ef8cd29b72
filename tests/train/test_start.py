import shutil

import pytest
import torch

import lit_tidegsa
from lit_tidegsa.formats.checkpoint import read_checkpoint

TUNE = """\
model.start.source: first
data: {source: corpus.jsonl, seq_len: 24, batch_size: 5, max_eval_bytes: 600}
trainer: {max_steps: 4, accelerator: cpu}
"""
STUDY = """\
name: tuned
base: tune.yaml
seeds: [0]
arms: {dense: {}, tide: {set: {model.arch.tide.banks: 2}}}
"""
ADDED = "--config", "tune.yaml", "--model.arch.tide.banks=2"


@pytest.fixture
def first(project):
    """A trained dense model, exported as a Llama."""
    run = project.fit("--data.tokenizer=bpe:300")
    assert project("export", run.id, "first").code == 0
    project.write("tune.yaml", TUNE)
    return run


def test_added_banks_begin_as_the_source_ended_and_then_learn(project, first):
    def last_run(*arguments):
        outcome = project(*arguments)
        assert outcome.code == 0, outcome.err
        return project.runs()[-1]

    assert last_run("test", *ADDED).metrics["test/loss"] == pytest.approx(first.metrics["test/loss"], abs=1e-6)
    assert last_run("test", *ADDED, "--model.start.bank_gain=1").metrics["test/loss"] > first.metrics["test/loss"]

    run = last_run("fit", *ADDED, "--model.optim.weight_decay=0")
    saved = read_checkpoint(project.checkpoint(run))
    drawn = lit_tidegsa.build(saved.config.model.arch.to_dict()).state_dict()
    assert run.metrics["test/loss"] < first.metrics["test/loss"]
    assert not torch.equal(saved.weights["banks.tables.0.weight"], drawn["banks.tables.0.weight"])

    resume = "fit", "--ckpt_path", project.checkpoint(run), "--trainer.max_steps=6"
    assert "model.start.fingerprint" in project.refused(*resume, f"--model.start.source={run.id}")
    (project.folder / "first" / "model.safetensors").unlink()
    assert last_run(*resume, "--config", "tune.yaml", "--trainer.max_steps=6").id == run.id


def test_what_would_change_the_meaning_of_the_weights_is_refused(project, first):
    for flag, expected in {
        "--model.arch.rope_theta=500": "model.arch.rope_theta: is 10000.0 in first, not 500",
        "--model.arch.n_layers=3": "only TIDE can be added",
        "--data.tokenizer=bytes": "gives different ids",
        "--model.start.fingerprint=abc": "not abc",
        "--model.start.source=./missing": "model.start.source: there is no checkpoint file or model folder",
    }.items():
        assert expected in project.refused("fit", *ADDED, flag)


def test_a_study_knows_a_source_by_its_weights(project, first):
    from lit_tidegsa.config.identity import settings_key
    from lit_tidegsa.study.plan import make_plan
    from lit_tidegsa.study.spec import read_study

    def key(source):
        project.write("study.yaml", f"{STUDY}set: {{model.start.source: '{source}'}}")
        arm = make_plan(read_study(project.folder / "study.yaml")).arms["tide"]
        assert (arm.config.model.arch.d_model, arm.config.model.arch.tide.banks) == (16, 2)
        return settings_key(arm.config)

    shutil.copytree("first", "copy")
    assert key("first") == key("copy") != key(project.fit("--data.tokenizer=bpe:300", "--seed_everything=1").id)
    project.write("study.yaml", STUDY.replace("tide.banks: 2", "mlp_hidden: 8"))
    assert "only TIDE can be added" in project.refused("plan", "study.yaml")
