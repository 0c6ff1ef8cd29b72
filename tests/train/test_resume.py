import os
import pickle
import shutil
import signal
from pathlib import Path

import filelock
import pytest
import torch

import lit_tidegsa
from lit_tidegsa.config.arguments import read_settings
from lit_tidegsa.formats.checkpoint import read_checkpoint
from lit_tidegsa.tracking.store import Ending
from lit_tidegsa.train.module import LanguageModel
from lit_tidegsa.train.resume.conflicts import on_top_of
from lit_tidegsa.util.errors import UserError

HYBRID = ["--model.arch.mixers=[gsa2, swa]", "--model.arch.tide.banks=2", "--data.micro_batch_size=2"]


@pytest.fixture
def stopped_at(project, monkeypatch):
    """Trains until a real SIGTERM, sent in the middle of a step."""

    def stop(step, *flags):
        def send(model, optimizer):
            if model.global_step == step - 1:
                os.kill(os.getpid(), signal.SIGTERM)

        with monkeypatch.context() as patch:
            patch.setattr(LanguageModel, "on_before_zero_grad", send)
            assert project("fit", "--config", "tiny.yaml", *flags).code == 143
        return project.runs()[-1]

    return stop


def rows(project, run, key):
    return sorted((row.step, row.value) for row in project.client.get_metric_history(run.id, key))


@pytest.mark.parametrize("step", [1, 3, 4, 7])
def test_a_stopped_run_resumes_bit_for_bit_in_the_same_run(project, stopped_at, step):
    whole, cut = project.fit(*HYBRID), stopped_at(step, *HYBRID)
    assert (cut.ending, read_checkpoint(project.checkpoint(cut)).step) == (Ending.STOPPED, step)
    assert project("fit", "--ckpt_path", project.checkpoint(cut)).code == 0

    assert [run.ending for run in project.runs()] == [Ending.COMPLETED] * 2
    for key in ("train/loss", "train/lr", "val/loss", "test/loss"):
        assert rows(project, cut, key) == rows(project, whole, key)
    weights = [read_checkpoint(project.checkpoint(run)).weights for run in (whole, cut)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    seconds = [value for _, value in rows(project, cut, "train/seconds")]
    assert seconds == sorted(seconds)


def test_replayed_steps_are_logged_once(project, stopped_at):
    run = stopped_at(3)
    shutil.copy(project.checkpoint(run), "early.ckpt")
    for path in (project.checkpoint(run), "early.ckpt", project.checkpoint(run)):
        assert project.fit("--ckpt_path", path).id == run.id
    assert [step for step, _ in rows(project, run, "train/loss")] == list(range(1, 9))
    assert len(rows(project, run, "test/loss")) == 1


def test_another_micro_batch_size_continues_on_the_same_batches(project, stopped_at):
    whole, cut = project.fit(), stopped_at(3)
    resumed = project.fit("--ckpt_path", project.checkpoint(cut), "--data.micro_batch_size=2")
    assert resumed.id == cut.id and resumed.metrics["test/loss"] == pytest.approx(whole.metrics["test/loss"], abs=1e-5)


def test_a_larger_max_steps_is_applied_and_recorded(project):
    first = project.fit()
    for steps in (12, 16):
        run = project.fit("--ckpt_path", project.checkpoint(first), f"--trainer.max_steps={steps}")
    assert run.id == first.id
    assert [run.params[f"{prefix}trainer.max_steps"] for prefix in ("", "resume1.", "resume2.")] == ["8", "12", "16"]
    assert float(run.params["resume2.cost.train_flops"]) == run.metrics["train/flops"]
    rates = project.store.history(run.id, "train/lr")
    assert rates[9] == pytest.approx(0.008) and rates[8] == 0 == rates[16]


def test_a_checkpoint_passes_on_its_arithmetic_and_not_its_devices(project, stopped_at):
    checkpoint = read_checkpoint(project.checkpoint(stopped_at(3, "--model.tf32=false")))
    config = on_top_of(checkpoint, read_settings([]), training=True).config()
    assert (config.model.tf32, config.trainer.accelerator) == (False, "auto")


def test_a_branch_from_an_old_checkpoint_leaves_the_finished_run_alone(project, stopped_at):
    run = stopped_at(3)
    shutil.copy(project.checkpoint(run), "early.ckpt")
    finished = project.fit("--ckpt_path", "early.ckpt")
    branch = project.fit("--ckpt_path", "early.ckpt", "--trainer.max_steps=6")
    assert branch.id != run.id == branch.tags["tidegsa.checkpoint_run"]
    assert project.store.run(run.id).metrics == finished.metrics


def test_steps_of_an_abandoned_schedule_never_pass_for_the_new_ones(project, stopped_at):
    run = stopped_at(3)
    shutil.copy(project.checkpoint(run), "early.ckpt")
    stopped_at(7, "--ckpt_path", "early.ckpt")
    branch = project.fit("--ckpt_path", "early.ckpt", "--trainer.max_steps=5")
    assert branch.id != run.id and branch.metrics["train/lr"] == 0


def test_an_extension_that_was_killed_goes_on_in_its_run(project, stopped_at):
    run = project.fit()
    shutil.copy(project.checkpoint(run), "end.ckpt")
    stopped_at(10, "--ckpt_path", "end.ckpt", "--trainer.max_steps=12")
    assert project.fit("--ckpt_path", "end.ckpt", "--trainer.max_steps=12").id == run.id


def test_one_process_at_a_time_trains_a_run(project):
    run = project.fit()
    with filelock.FileLock(f"mlruns/locks/{run.id}.lock"):
        assert "another process" in project.refused("fit", "--ckpt_path", project.checkpoint(run))
    assert project.store.run(run.id).ending == Ending.COMPLETED


def test_trained_text_cannot_be_scored_as_held_out(project):
    path = project.checkpoint(project.fit("--trainer.limit_test_batches=0"))
    assert "data.max_eval_bytes" in project.refused("test", "--ckpt_path", path, "--data.max_eval_bytes=100000")
    assert "test/bpb" in project("test", "--ckpt_path", path).out


def test_checkpoints_are_written_with_validation_off(project, monkeypatch):
    def crash(model, optimizer):
        if model.global_step == 6:
            raise RuntimeError

    monkeypatch.setattr(LanguageModel, "on_before_zero_grad", crash)
    with pytest.raises(RuntimeError):
        project.fit("--trainer.limit_val_batches=0")
    assert read_checkpoint(project.checkpoint(project.runs()[-1])).step == 4


def test_fp64_resumes_bit_for_bit(project, stopped_at):
    whole, cut = project.fit("--trainer.precision=64"), stopped_at(3, "--trainer.precision=64")
    resumed = project.fit("--ckpt_path", project.checkpoint(cut), "--trainer.precision=64")
    assert resumed.metrics["test/loss"] == whole.metrics["test/loss"]


@pytest.mark.parametrize(
    "flag",
    [
        "model.arch.tide.banks=4",
        "model.arch.norm_eps=1e-3",
        "model.optim.lr=0.1",
        "seed_everything=1",
        "data.batch_size=4",
        "trainer.precision=bf16-mixed",
        "trainer.max_steps=2",
    ],
)
def test_a_conflict_with_the_checkpoint_is_refused_by_name(project, flag):
    path = project.checkpoint(project.fit())
    assert flag.partition("=")[0] in project.refused("fit", "--config", "tiny.yaml", "--ckpt_path", path, f"--{flag}")


def test_data_may_move_but_not_change(project, stopped_at):
    path = project.checkpoint(stopped_at(3))
    text = (project.folder / "corpus.jsonl").read_text()
    project.write("corpus.jsonl", text.replace("a", "b"))
    assert "other tokens" in project.refused("fit", "--ckpt_path", path)
    assert project.fit("--ckpt_path", path, "--data.source", project.write("moved.jsonl", text)).ending == "completed"


@pytest.mark.parametrize(("command", "split"), [("validate", "val"), ("test", "test")])
def test_scoring_a_checkpoint_repeats_the_score_of_fit(project, command, split):
    trained = project.fit(*HYBRID)
    outcome = project(command, "--config", "tiny.yaml", "--ckpt_path", project.checkpoint(trained))
    scored = project.runs()[-1]
    assert f"{trained.metrics[f'{split}/loss']:.6f}" in outcome.out
    assert scored.metrics == {key: value for key, value in trained.metrics.items() if key.startswith(split)}
    assert (scored.tags["tidegsa.checkpoint_run"], list(project.store.history(scored.id, f"{split}/loss"))) == (
        trained.id,
        [8],
    )
    assert "untrained" in project(command, "--config", "tiny.yaml").err


def test_other_text_is_scored_only_with_the_checkpoints_tokenizer(project):
    run = project.fit("--data.tokenizer=bpe:300")
    other = project.write("other.jsonl", (project.folder / "corpus.jsonl").read_text().replace("a", "b"))
    command = "test", "--ckpt_path", project.checkpoint(run), "--data.source", other
    assert "another tokenizer" in project.refused(*command)
    assert (
        project(*command, "--data.tokenizer", project.client.download_artifacts(run.id, "tokenizer.json", ".")).code
        == 0
    )
    assert project.runs()[-1].metrics["test/loss"] != run.metrics["test/loss"]


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs a device that is always full")
def test_a_full_disk_is_named_and_keeps_the_last_checkpoint(project, stopped_at, monkeypatch):
    whole, path = project.fit(), project.checkpoint(stopped_at(3))

    def fails(name):
        outcome, run = project("fit", "--ckpt_path", path), project.runs()[-1]
        assert outcome.code == 1 and f"{name}: No space left" in outcome.err and "Traceback" not in outcome.err
        assert run.ending == Ending.CRASHED and "No space left" in run.tags["tidegsa.cause"]
        assert read_checkpoint(path).step == 3 and list(path.parent.iterdir()) == [path]

    path.with_name("last.ckpt.partial").symlink_to("/dev/full")
    fails("last.ckpt")
    with monkeypatch.context() as patch:
        real = Path.open
        patch.setattr(
            Path, "open", lambda at, mode="r", *a, **k: real(Path("/dev/full") if mode == "a" else at, mode, *a, **k)
        )
        fails("unsent.jsonl")
    assert rows(project, project.fit("--ckpt_path", path), "train/loss") == rows(project, whole, "train/loss")


def test_last_goes_on_with_the_run_of_the_same_command(project, stopped_at, monkeypatch):
    last = "--ckpt_path=last"
    assert "no run with these settings" in project.refused("test", "--config", "tiny.yaml", last)
    with monkeypatch.context() as patch:  # Before any checkpoint.
        patch.setattr(LanguageModel, "on_before_zero_grad", lambda model, _: 1 / (2 - model.global_step))
        with pytest.raises(ZeroDivisionError):
            project.fit(last)
    cut = stopped_at(5, last)
    other_seed = project.fit(last, "--seed_everything=1")
    project.fit(last, "--data.micro_batch_size=5")
    assert [(run.id, run.ending) for run in project.runs()] == [(cut.id, "completed"), (other_seed.id, "completed")]

    whole = project.fit()
    assert rows(project, cut, "train/loss") == rows(project, whole, "train/loss")
    assert project.fit(last).id == whole.id
    assert f"{whole.metrics['test/loss']:.6f}" in project("test", "--config", "tiny.yaml", last).out
    project.checkpoint(whole).unlink()
    assert f"MLflow run {cut.id}" in project("fit", "--config", "tiny.yaml", last).err
    assert "trainer.logger" in project.refused("fit", "--config", "tiny.yaml", last, "--trainer.logger=false")


def test_last_neither_takes_an_extended_run_nor_extends_one_that_ended_early(project):
    extended = project.fit("--ckpt_path", project.checkpoint(project.fit("--trainer.max_steps=4")))
    assert project.fit("--ckpt_path=last").id != extended.id
    stopping = "--trainer.callbacks={class_path: EarlyStopping, init_args: {monitor: val/loss, stopping_threshold: 9}}"
    first, again = (project.fit("--ckpt_path=last", stopping) for _ in range(2))
    assert first == again and first.ending == Ending.EARLY and read_checkpoint(project.checkpoint(first)).step == 4


def test_a_replay_that_differs_supersedes_the_scores_of_the_lost_weights(project, stopped_at):
    run = stopped_at(3)
    content = torch.load(project.checkpoint(run), weights_only=True)
    content["state_dict"]["decoder.norm.weight"] *= 1.1  # As other rounding would, but more.
    torch.save(content, "early.ckpt")
    first, replayed = (project.fit("--ckpt_path", path) for path in (project.checkpoint(run), "early.ckpt"))
    assert project("validate", "--ckpt_path", project.checkpoint(run)).code == 0 and replayed.id == run.id
    assert first.metrics["val/loss"] != replayed.metrics["val/loss"] == project.runs()[-1].metrics["val/loss"]


def test_a_file_that_is_no_checkpoint_of_ours_is_named(project):
    whole = project.checkpoint(project.fit())
    (project.folder / "cut.ckpt").write_bytes(whole.read_bytes()[:5000])
    damaged = bytearray(whole.read_bytes())
    damaged[damaged.index(read_checkpoint(whole).weights["embedding.weight"].numpy().tobytes())] ^= 1
    (project.folder / "flipped.ckpt").write_bytes(damaged)
    torch.save({"state_dict": {}}, "foreign.ckpt")
    torch.save({"object": pickle.PickleError()}, "object.ckpt")
    content = torch.load(whole, weights_only=True)
    content["lit_tidegsa"]["format"] = 99
    torch.save(content, "future.ckpt")
    problems = {
        "cut": "cut short",
        "flipped": "checksum",
        "foreign": "not written by",
        "object": "pickled",
        "future": "format 99",
        "no": "no check",
    }
    for name, problem in problems.items():
        message = project.refused("test", "--ckpt_path", f"{name}.ckpt")
        assert f"{name}.ckpt" in message and problem in message


def test_a_checkpoint_cannot_choose_code_to_import(project):
    project.write("planted.py", "open('imported', 'w').close()")
    content = torch.load(project.checkpoint(project.fit()), weights_only=True)
    config = content["lit_tidegsa"]["config"]
    config["trainer"]["callbacks"] = [{"class_path": "planted.Callback"}]
    torch.save(content, "callback.ckpt")
    config["model"]["arch"]["mixers"] = ["planted.Mixer"]
    torch.save(content, "mixer.ckpt")

    assert project("test", "--ckpt_path", "callback.ckpt").code == 0
    assert "planted.Mixer" in project.refused("test", "--ckpt_path", "mixer.ckpt")
    with pytest.raises(UserError, match="trust_code"):
        lit_tidegsa.load("mixer.ckpt")
    assert not (project.folder / "imported").exists()
