"""Sweeps with real processes."""

import signal

import psutil
import pytest

from lit_tidegsa.train.checkpoint import read_checkpoint


def trained(project):
    return [run for run in project.runs("study") if run.tags["role"] in ("final", "tuning")]


def test_two_launchers_share_a_study_from_an_empty_folder(project):
    (project.folder / "mlruns" / "mlflow.db").unlink()
    project.write("study.yaml", "{base: tiny.yaml, seeds: [0, 1, 2], arms: {dense: {}}}")
    launchers = [project.start("sweep", "study.yaml", "--workers", count) for count in (1, 2)]
    assert [launcher.wait(400) for launcher in launchers] == [0, 0], [one.log.read_text() for one in launchers]

    runs = trained(project)
    assert sorted(run.params["seed"] for run in runs) == ["0", "1", "2"]
    for run in runs:
        assert project.checkpoint(run).with_name("output.log").read_text().count("test/loss ") == 1
    values = project("report", "study.yaml", "--json").json["arms"]["dense"]["values"]
    assert values == {run.params["seed"]: run.metrics["test/loss"] for run in runs}


def test_a_sweep_that_is_stopped_and_then_killed_still_finishes_the_same_run(project):
    settings = "{trainer.max_steps: 400, trainer.val_check_interval: 20, trainer.log_every_n_steps: 20}"
    project.write("study.yaml", f"{{base: tiny.yaml, set: {settings}, seeds: [0], arms: {{dense: {{}}}}}}")

    def step():
        return max((read_checkpoint(path).step for path in project.folder.rglob("last.ckpt")), default=0)

    launcher = project.start("sweep", "study.yaml")
    project.wait_for(step, launcher)
    (trial,) = psutil.Process(launcher.pid).children()
    trial.suspend()
    assert "1 running" in project("status", "study.yaml").out
    launcher.send_signal(signal.SIGTERM)
    trial.resume()
    assert launcher.wait(120) == 143 and trained(project)[0].ending == "stopped"
    stopped_at = step()

    launcher = project.start("sweep", "study.yaml")
    project.wait_for(lambda: step() > stopped_at, launcher)
    (trial,) = psutil.Process(launcher.pid).children()
    launcher.kill()
    psutil.wait_procs([trial], timeout=5)
    assert not trial.is_running() or trial.status() == psutil.STATUS_ZOMBIE
    assert step() < 400 and "0 running, 0 failed, 1 left" in project("status", "study.yaml").out

    assert project("sweep", "study.yaml").code == 0
    (run,) = trained(project)
    whole = project.fit(
        "--trainer.max_steps=400", "--trainer.val_check_interval=400", "--trainer.log_every_n_steps=400"
    )
    assert run.metrics["test/loss"] == pytest.approx(whole.metrics["test/loss"], abs=1e-4)
    assert [row.step for row in project.client.get_metric_history(run.id, "val/loss")] == list(range(20, 401, 20))


def test_a_trial_on_two_ranks_is_pruned_by_step(project, monkeypatch):
    from lit_tidegsa.study.plan import make_plan
    from lit_tidegsa.study.spec import read_study
    from lit_tidegsa.study.sweep import Sweep

    settings = "{trainer: {devices: 2, max_steps: 900, val_check_interval: 300, log_every_n_steps: 300}}"
    tune = "{trials: 3, prune: true, space: {model.optim.lr: {low: 1.0e-3, high: 1.0e-2}}}"
    project.write(
        "study.yaml", f"{{base: tiny.yaml, set: {settings}, seeds: [0], tune: {tune}, arms: {{dense: {{}}}}}}"
    )
    sweep = Sweep(make_plan(read_study(project.folder / "study.yaml")), workers=1)

    # The opening trials are entered as unbeatable, and the final run is left out, so that one real run is made.
    from lit_tidegsa.train.tracking import Ending, Row

    for job in sweep.jobs.ready():
        job.tuned["model.optim.lr"] = 0.002 * (job.trial + 1)
        run_id = sweep._new_run(job)
        sweep.store.log_rows(run_id, [Row("val/loss", 0.1, 0, step) for step in (300, 600, 900)])
        sweep.store.end(run_id, Ending.COMPLETED)
    sweep.jobs.update(project.runs("study"))
    monkeypatch.setattr(sweep.jobs, "final", lambda arm: [])
    assert sweep.run() == 0

    run = trained(project)[-1]
    assert (run.ending, run.tags["hardware.ranks"], run.tags["tidegsa.pruned_at"]) == ("pruned", "2", "300")
    assert 300 <= read_checkpoint(project.checkpoint(run)).step < 900
    assert not psutil.Process().children(recursive=True)
