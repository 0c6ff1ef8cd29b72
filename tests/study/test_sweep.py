"""The launcher's decisions, on real training and real stores. Each run is called in this process, for speed."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import optuna
import pytest
import yaml
from optuna.storages.journal import JournalFileBackend, JournalStorage
from scipy import stats

from lit_tidegsa.data.batches import TrainingBatches
from lit_tidegsa.errors import StoreError, UserError
from lit_tidegsa.study import workers
from lit_tidegsa.train.command import main as train
from lit_tidegsa.train.config import RunConfig
from lit_tidegsa.train.processes import PARENT_VARIABLE, RUN_VARIABLE

ARMS = {"dense": {}, "tide": {"set": {"model.arch.tide.banks": 2}}}
CONTROL = {"match": {"arm": "tide", "equal": "params", "vary": "model.arch.mlp_hidden"}}
LR = "model.optim.lr"


@pytest.fixture
def sweep(project, monkeypatch):
    """Writes a study, sweeps it, and returns the names of the runs that were trained."""
    started = []

    def popen(command, env, stdout, **_):
        del env[PARENT_VARIABLE]
        started.append(env[RUN_VARIABLE])
        with mock.patch.dict(os.environ, env):
            try:
                code = train("fit", command[command.index("fit") + 1 :])
            except UserError as error:
                stdout.write(f"error: {error}".encode())
                code = error.exit_code
            except RuntimeError:
                code = 1
        return SimpleNamespace(returncode=code, **dict.fromkeys(("poll", "wait", "terminate", "kill"), lambda: code))

    monkeypatch.setattr(workers, "subprocess", SimpleNamespace(Popen=popen, DEVNULL=None))
    monkeypatch.setattr("lit_tidegsa.study.report.publish.publish", lambda study: None)

    def run(arms=ARMS, code=0, flags=(), **more):
        content = {"name": "trial", "base": "tiny.yaml", "seeds": [0, 1], "arms": arms, **more}
        started.clear()
        outcome = project("sweep", project.write("study.yaml", yaml.safe_dump(content, sort_keys=False)), *flags)
        assert outcome.code == code, outcome.err
        return [project.store.run(run_id).tags["mlflow.runName"] for run_id in started]

    return run


def report(project, **options):
    from lit_tidegsa.study.results import gather
    from lit_tidegsa.study.spec import read_study

    results = gather(read_study(Path("study.yaml"), options.pop("size", None)), project.store, **options)
    return results and results.to_json()


def status(project):
    return project("status", "study.yaml").out.splitlines()[0].partition(": ")[2]


def journal():
    storage = JournalStorage(JournalFileBackend("mlruns/optuna.journal"))
    return {name: optuna.load_study(study_name=name, storage=storage) for name in optuna.get_all_study_names(storage)}


def test_a_study_reports_what_single_fits_give(project, sweep):
    assert len(sweep(ARMS | {"wide": CONTROL}, seeds=[0, 1, 2])) == 9
    found = report(project)
    losses = {name: list(arm["values"].values()) for name, arm in found["arms"].items()}
    assert project.fit("--model.arch.tide.banks=2", "--seed_everything=1").metrics["test/loss"] == losses["tide"][1]

    assert [(one["arm"], one["against"]) for one in found["comparisons"]] == [
        ("tide", "dense"),
        ("wide", "dense"),
        ("wide", "tide"),
    ]
    for one in found["comparisons"]:
        expected = stats.ttest_rel(losses[one["arm"]], losses[one["against"]])
        assert (one["p"], *one["ci"]) == pytest.approx((expected.pvalue, *expected.confidence_interval()))
    unmatched, _, matched = found["comparisons"]
    assert unmatched["cost_ratios"]["params"] > 1.5 and not unmatched["matched_on"]
    assert matched["cost_ratios"]["params"] == pytest.approx(1, abs=0.01) and matched["matched_on"] == ("params",)
    assert found["cautions"] == []

    (trials,) = (study.trials for study in journal().values())
    assert sorted(trial.value for trial in trials) == sorted(sum(losses.values(), []))  # noqa: RUF017
    runs = {run.id: run for run in project.runs("trial")}
    for run in (run for run in runs.values() if run.tags["role"] == "final"):
        assert runs[run.tags["mlflow.parentRunId"]].tags["mlflow.runName"] == run.params["arm"]

    assert report(project, metric="val/bpb")["arms"]["tide"]["mean"] != found["arms"]["tide"]["mean"]
    with pytest.raises(UserError, match="Did you mean test/bpb"):
        report(project, metric="test/bbp")
    for path in ("mlruns/checkpoints", "mlruns/artifacts", "../cache"):
        shutil.rmtree(path)
    for path in ("corpus.jsonl", "mlruns/optuna.journal"):
        Path(path).unlink()
    assert report(project) == found and status(project) == "9 done, 0 running, 0 failed, 0 left"


def test_only_what_is_missing_runs_and_an_edit_never_meets_old_results(project, sweep):
    assert sweep() == ["dense seed 0", "tide seed 0", "dense seed 1", "tide seed 1"]
    first = report(project)
    shutil.copy("corpus.jsonl", "moved.jsonl")
    assert (
        sweep() == sweep(set={"data.micro_batch_size": 2, "data.source": "moved.jsonl", "model.arch.window": 3}) == []
    )
    assert sweep({"dense": {}, "renamed": ARMS["tide"], "copy": {"set": {"model.arch.mlp_hidden": 40}}}) == []

    assert sweep(seeds=[0, 1, 2]) == ["dense seed 2", "tide seed 2"]
    assert "Seeds were added" in report(project)["cautions"][0]
    assert sweep(ARMS | {"tide": {"set": {"model.arch.tide.banks": 3}}}) == ["tide seed 0", "tide seed 1"]
    assert report(project)["arms"]["tide"]["values"] != first["arms"]["tide"]["values"]
    assert sweep() == [] and report(project)["comparisons"] == first["comparisons"]

    project.client.delete_run(first["arms"]["tide"]["run_ids"]["1"])
    assert status(project) == "3 done, 0 running, 0 failed, 1 left"
    assert "1 of 2 seeds" in report(project)["comparisons"][0]["reason"]
    assert sweep() == ["tide seed 1"]

    project.write("corpus.jsonl", Path("corpus.jsonl").read_text().replace("a", "b"))
    assert status(project) == "0 done, 0 running, 0 failed, 4 left"
    assert len(sweep()) == 4 and report(project)["arms"]["dense"]["values"] != first["arms"]["dense"]["values"]


def test_editing_a_users_mixer_runs_its_arm_again(project, sweep, monkeypatch):
    code = "from lit_tidegsa.nn.mixers.attention import Attention\nclass Mine(Attention):\n    SCALE = 1\n"
    arms = {"mine": {"set": {"model.arch.mixers": ["edited_mixer.Mine"]}}}
    for text, runs in [(code, 1), (f"# A comment.\n{code}", 0), (code.replace("1", "22"), 1)]:
        project.write("edited_mixer.py", text)
        monkeypatch.delitem(sys.modules, "edited_mixer", raising=False)  # As in a new process.
        assert len(sweep(arms, seeds=[0])) == runs


def test_data_that_change_during_a_sweep_stop_it(project, sweep, monkeypatch):
    get = TrainingBatches.get

    def edit(*arguments):
        project.write("corpus.jsonl", Path("corpus.jsonl").read_text().replace("a", "b"))
        return get(*arguments)

    monkeypatch.setattr(TrainingBatches, "get", edit)
    sweep({"dense": {}}, code=2)
    assert list(report(project)["arms"]["dense"]["values"]) == ["0"]


def test_other_seeds_and_other_code_are_cautioned(project, sweep, monkeypatch):
    sweep({"dense": {}}, seeds=[0])
    sweep({"dense": {}}, seeds=[7])
    monkeypatch.setattr("lit_tidegsa.study.results.code_digest", lambda: "edited")
    code, seeds = report(project)["cautions"]
    assert "other code than is installed" in code and "they were [0]" in seeds


def test_copies_of_an_arm_do_not_weigh_on_the_correction(project, sweep):
    assert len(sweep(ARMS | {"dense-again": {}, "tide-again": ARMS["tide"]})) == 4
    tide, dense_again, tide_again = report(project)["comparisons"]
    assert tide["p_adjusted"] == tide["p"] == tide_again["p_adjusted"]
    assert (dense_again["diff"], dense_again["verdict"]) == (0, "inconclusive")


def test_arms_scored_on_different_text_are_not_compared(project, sweep):
    sweep({"a": {}, "b": {"set": {"data.batch_size": 10}}}, set={"trainer.limit_test_batches": 1})
    (comparison,) = report(project)["comparisons"]
    assert comparison["ci"] is None and "different parts" in comparison["reason"]


def test_the_launcher_waits_out_a_store_that_is_down(project, sweep, monkeypatch):
    from lit_tidegsa.study.sweep import Sweep

    for name in ("_start", "_enter_in_journal"):
        real, failures = getattr(Sweep, name), [StoreError("down")]

        def flaky(*arguments, real=real, failures=failures):
            if failures:
                raise failures.pop()
            return real(*arguments)

        monkeypatch.setattr(Sweep, name, flaky)
    assert sweep({"dense": {}}) == ["dense seed 0", "dense seed 1"]


def test_a_crash_is_tried_again_from_its_checkpoint_and_a_divergence_is_a_result(project, sweep, monkeypatch):
    get = TrainingBatches.get

    def fail_on_seed_1(batches, step, *place):
        if batches.seed == 1 and step == 6:
            raise RuntimeError("out of memory")
        return get(batches, step, *place)

    arms = {"dense": {}, "wild": {"set": {LR: 1e30}}}
    with monkeypatch.context() as patch:
        patch.setattr(TrainingBatches, "get", fail_on_seed_1)
        assert len(sweep(arms, code=1)) == 4
    assert status(project) == "1 done, 0 running, 3 failed, 0 left"
    assert "dense seed 1: crashed: RuntimeError: out of memory" in project("status", "study.yaml").out
    assert [arm["failed"] for arm in report(project)["arms"].values()] == [[1], [0, 1]]

    assert sweep(arms) == ["dense seed 1"]
    found = report(project)
    assert found["arms"]["dense"]["values"]["1"] == project.fit("--seed_everything=1").metrics["test/loss"]
    assert (found["comparisons"][0]["verdict"], found["arms"]["wild"]["mean"]) == ("inconclusive", None)
    assert "failed or diverged" in found["comparisons"][0]["reason"]


def test_each_arm_is_tuned_alike_on_validation_and_a_seed_of_its_own(project, sweep):
    tune = {"trials": 3, "space": {LR: {"choices": [1e-4, 1e-2, 1e30]}}}
    assert len(sweep(tune=tune)) == 10
    runs = project.runs("trial")
    for arm in ARMS:
        trials = [run for run in runs if (run.tags["role"], run.tags["arm"]) == ("tuning", arm)]
        assert [run.ending for run in trials] == ["completed", "completed", "diverged"]
        assert {run.params["seed_everything"] for run in trials} == {"1000003"}
        assert not any("test/loss" in run.metrics for run in trials)
        best = min(trials[:2], key=lambda run: run.metrics["val/loss"]).params[LR]
        assert {run.params[LR] for run in runs if (run.tags["role"], run.tags["arm"]) == ("final", arm)} == {best}
        (study,) = (study for name, study in journal().items() if f"/tune/{arm}/" in name)
        assert (len(study.trials), study.best_params) == (3, {LR: best})
    assert status(project) == "10 done, 0 running, 0 failed, 0 left"
    assert sweep(tune=tune) == []

    # A new space is tuned afresh. Its winner is the old one, whose final runs stand.
    tune["space"][LR]["choices"] = [1e-3, 1e-2]
    assert sweep(tune=tune) == ["dense trial 0", "tide trial 0", "dense trial 1", "tide trial 1"]
    assert "upper edge" in report(project)["cautions"][0]


def test_an_arm_whose_every_trial_diverges_fails_alone(project, sweep):
    assert sweep({"dense": {}}, tune={"space": {LR: {"choices": [1e30]}}}) == ["dense trial 0"]
    assert report(project)["arms"]["dense"]["failed"] == [0, 1]
    assert status(project) == "1 done, 0 running, 2 failed, 0 left"


def test_tuning_does_not_depend_on_the_workers(project, sweep):
    tune = {"trials": 4, "prune": True, "space": {LR: {"low": 1e-4, "high": 0.3, "log": True}}}
    tried = []
    for name, count in [("one", 1), ("three", 3)]:
        sweep({"dense": {}}, name=name, seeds=[0], tune=tune, flags=["--workers", count])
        tried.append([(run.params[LR], run.ending) for run in project.runs(name) if LR in run.params])
    assert tried[0] == tried[1] and len(tried[0]) == 5


def test_runs_that_differ_in_data_or_precision_are_flagged(project, sweep):
    sweep(
        {
            "dense": {},
            "bpe": {"set": {"data.tokenizer": "bpe:300"}},
            "half": {"set": {"trainer.precision": "bf16-mixed"}},
        },
        seeds=[0],
    )
    found = report(project)
    assert [one["differs_in"] for one in found["comparisons"]] == [("data", "tokenizer"), ("precision",)]
    assert len(found["cautions"]) == 3 and "one seed" in found["comparisons"][0]["reason"]


def test_sizes_keep_their_own_results(project, sweep):
    sizes = {"short": {"trainer.max_steps": 2}, "long": {"trainer.max_steps": 4}}
    assert sweep({"dense": {}}, seeds=[0], sizes=sizes) == ["dense seed 0 (short)"]
    assert report(project, size="long") is None
    assert sweep({"dense": {}}, seeds=[0], sizes=sizes, flags=["--size", "short", "--size", "long"]) == [
        "dense seed 0 (long)"
    ]
    assert report(project, size="long")["arms"]["dense"]["mean"] < report(project)["arms"]["dense"]["mean"]


def test_extending_a_studys_checkpoint_by_hand_leaves_its_result(project, sweep):
    sweep({"dense": {}}, seeds=[0])
    before = report(project)
    run = project.store.run(before["arms"]["dense"]["run_ids"]["0"])
    assert project("fit", "--ckpt_path", project.checkpoint(run), "--trainer.max_steps=12").code == 0
    assert project.runs("trial")[-1].tags["tidegsa.checkpoint_run"] == run.id
    assert report(project) == before


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"data.source": "absent.txt"}, "absent.txt"),
        ({"data.text_column": "body"}, "corpus.jsonl, line 1"),
        ({"trainer.callbacks": [{"class_path": "Absent"}]}, "Absent"),
        ({"trainer.accelerator": "gpu"}, "GPUs"),
    ],
)
def test_a_mistake_in_the_last_arm_stops_the_sweep_before_any_training(project, setting, words):
    project.write("study.yaml", yaml.safe_dump({"base": "tiny.yaml", "arms": {"a": {}, "b": {"set": setting}}}))
    assert words in project.refused("sweep", "study.yaml")


def test_workers_get_equal_shares_of_the_cores_and_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "9,8,7,6,5,4,3,2")
    monkeypatch.setenv("MASTER_PORT", "1234")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    config = RunConfig.from_dict({"trainer.devices": 2})
    environments = [share.environment(config) for share in workers.share_out(4, [config], workers.visible_gpus())]
    assert [one["CUDA_VISIBLE_DEVICES"] for one in environments] == ["9,8", "7,6", "5,4", "3,2"]
    assert all(one["OMP_NUM_THREADS"] == "4" and "MASTER_PORT" not in one for one in environments)
    with pytest.raises(UserError, match="5 workers with 2 GPUs each"):
        workers.share_out(5, [config], workers.visible_gpus())
