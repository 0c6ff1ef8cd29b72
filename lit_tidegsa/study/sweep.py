"""The launcher: it does the runs that a plan lacks, a few at a time."""

import contextlib
import dataclasses
import json
import re
import time

import filelock
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from lit_tidegsa.console import log, stderr
from lit_tidegsa.data.batches import check_supply
from lit_tidegsa.data.cache import corpus_key, prepare
from lit_tidegsa.data.corpus import Corpus
from lit_tidegsa.errors import SettingError, StoreError, UserError
from lit_tidegsa.study import search
from lit_tidegsa.study.jobs import GROUP_TAG, RESULTS, ROLE_TAG, SEEDS_TAG, TUNED_TAG, Job, Jobs, Trial, data_tag
from lit_tidegsa.study.plan import Plan
from lit_tidegsa.study.workers import Share, Worker, claim, share_out, visible_gpus
from lit_tidegsa.train.processes import StopRequest
from lit_tidegsa.train.tracking import CAUSE_TAG, PARENT_TAG, STUDY_KEY_TAG, Ending, Run, Store, named_lock

_PRUNED_AT_TAG = "tidegsa.pruned_at"
_POLL_SECONDS = 0.1
_LOOK_SECONDS = 1.0
"""How often to ask the store about running trials, and about jobs that another sweep holds."""
_OUTAGE_SECONDS = 600
"""How long to wait for the store once no run is training."""


class Sweep:
    def __init__(self, plan: Plan, workers: int) -> None:
        """Tokenises every arm's data first, so that a mistake in any of it stops the sweep before any training."""
        self.plan, self.spec = plan, plan.study.spec
        self.free = share_out(workers, [arm.config for arm in plan.arms.values()], visible_gpus())
        notes = _prepare_data(plan)
        _check_objects(plan)
        self.store = Store()
        self.experiment = self.store.experiment(self.spec.name)
        for tag, note in notes.items():
            self.store.tag_experiment(self.experiment, tag, json.dumps(note))
        fingerprints = {tag: str(note["fingerprint"]) for tag, note in notes.items()}
        self.jobs = Jobs(plan, fingerprints, self.store.runs(self.experiment))
        self.journal = search.Journal(plan.study)
        self.running: dict[str, Worker] = {}
        self.failed: set[str] = set()
        self._idle_since: float | None = None

    def run(self) -> int:
        """Returns the exit code. A run that diverged is a result; one that crashed is tried again by the next sweep."""
        for job in filter(self.jobs.has_result, self.jobs.known()):  # A killed sweep may not have entered these.
            self._enter_in_journal(job)
        done = self._done()
        log.info(f"{self.plan.study.title}: {done} of {self.plan.runs} runs are done")
        stop = StopRequest()
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        display = Progress(
            *columns,
            TextColumn("{task.description}", markup=False),
            console=stderr,
            transient=True,
            disable=not stderr.is_terminal,
            speed_estimate_period=1e9,
        )
        task = display.add_task("", total=self.plan.runs, completed=done)
        try:
            with stop.listening(), display:
                while not stop.signal and self._turn(stop):
                    names = ", ".join(worker.job.name for worker in self.running.values())
                    display.update(task, completed=self._done(), description=names)
                if self.running:
                    log.info("Stopping: each run saves a checkpoint. Run the same command to go on")
                self._stop_all()
        except Exception:
            self._stop_all()
            raise
        finally:
            for worker in self.running.values():
                worker.process.kill()
        return 128 + stop.signal if stop.signal else int(bool(self.failed))

    def _done(self) -> int:
        return sum(map(self.jobs.has_result, self.jobs.known()))

    def _turn(self, stop: StopRequest) -> bool:
        """False when the sweep is over. While the store is down the runs go on, and the turn is taken again."""
        try:
            if self.running:
                self._wait(stop)
            more = not stop.signal and self._fill()
        except StoreError as error:
            if self._idle_since is None:
                log.warning(f"{error}. Waiting for it")
            if self._idle_since is None or any(worker.process.poll() is None for worker in self.running.values()):
                self._idle_since = time.monotonic()
            elif time.monotonic() - self._idle_since > _OUTAGE_SECONDS:
                raise
            time.sleep(_LOOK_SECONDS)
            return True
        self._idle_since = None
        if more and not self.running:  # Another sweep holds all that is ready.
            time.sleep(_LOOK_SECONDS)
        return more

    def _fill(self) -> bool:
        """Start what can be started. False when nothing is left to do or to wait for."""
        ready = [job for job in self.jobs.ready() if job.key not in self.failed and job.key not in self.running]
        for job in ready:
            if self.free and (lock := claim(job, self.experiment)):
                try:
                    self.jobs.update(self.store.runs(self.experiment, job.key))
                    if not self.jobs.has_result(job):  # Another sweep may have done it.
                        self.running[job.key] = self._start(job, self.free[-1], lock)
                        self.free.pop()
                finally:
                    if job.key not in self.running:
                        lock.release()
        return bool(ready or self.running)

    def _wait(self, stop: StopRequest) -> None:
        deadline = time.monotonic() + _LOOK_SECONDS
        while time.monotonic() < deadline and not stop.signal:
            if any(worker.process.poll() is not None for worker in self.running.values()):
                break
            time.sleep(_POLL_SECONDS)
        for worker in list(self.running.values()):
            ended = worker.process.poll() is not None
            if worker.pruned_at is None:
                worker.pruned_at = self._pruning_step(worker)
                if worker.pruned_at is not None:
                    worker.process.terminate()
            if ended:
                self._finish(worker)

    def _stop_all(self) -> None:
        for worker in self.running.values():
            worker.process.terminate()
        for worker in list(self.running.values()):
            worker.process.wait()
            with contextlib.suppress(StoreError):  # The next sweep finds the run unfinished.
                self._finish(worker, stopping=True)

    def _start(self, job: Job, share: Share, lock: filelock.BaseFileLock) -> Worker:
        run = self.jobs.run(job)
        if run is not None:
            job = dataclasses.replace(job, tuned=json.loads(run.tags[TUNED_TAG]))
        elif job.trial is not None and self.spec.tune:
            tuned = search.propose(self.spec.tune, self.spec.tuning_goal[1], job.trial, self._earlier(job))
            job = dataclasses.replace(job, tuned=tuned)
        run_id = run.id if run else self._new_run(job)
        self.store.begin(run_id)
        self.journal.start(job, run_id)
        return Worker(job, run_id, self.jobs.fingerprint(job.arm), share, lock)

    def _new_run(self, job: Job) -> str:
        labels = {"arm": job.arm.name} | ({"size": self.plan.study.size} if self.plan.study.size else {})
        suffix = f" ({labels['size']})" if "size" in labels else ""
        with named_lock("parents"):
            parents = self.store.runs(self.experiment, job.group)
            tags = labels | {ROLE_TAG: "arm", STUDY_KEY_TAG: job.group}
            parent = (
                parents[0].id if parents else self.store.new_folder_run(self.experiment, job.arm.name + suffix, tags)
            )
        tags = labels | {
            ROLE_TAG: "final" if job.trial is None else "tuning",
            "seed": str(job.seed),
            STUDY_KEY_TAG: job.key,
            GROUP_TAG: job.group,
            PARENT_TAG: parent,
            TUNED_TAG: json.dumps(job.tuned),
            SEEDS_TAG: json.dumps(sorted(self.spec.seeds)),
        }
        run_id = self.store.new_run(self.experiment, job.name + suffix, tags)
        self.store.log(run_id, params=labels | {"seed": job.seed})
        return run_id

    def _finish(self, worker: Worker, stopping: bool = False) -> None:
        job, code = worker.job, worker.process.returncode
        run = self.store.run(worker.run_id)
        if worker.pruned_at is not None:
            self.store.log(worker.run_id, tags={_PRUNED_AT_TAG: str(worker.pruned_at)})
            self.store.end(
                worker.run_id, Ending.PRUNED, f"behind the median of earlier trials at step {worker.pruned_at}"
            )
        elif run is not None and run.ending is None:
            how = f"killed by signal {-code}" if code < 0 else f"exit code {code}: {worker.last_words()}"
            self.store.end(worker.run_id, Ending.STOPPED if stopping else Ending.CRASHED, how)
        self.jobs.update(self.store.runs(self.experiment, job.key))
        self._enter_in_journal(job)
        del self.running[job.key]
        self.free.append(worker.share)
        worker.lock.release()
        if stopping:
            return
        if code == 2:
            raise UserError(f"{job.name}: {re.sub('(?s).*^error: ', '', worker.last_words(20), flags=re.MULTILINE)}")
        self._announce(worker, self.jobs.run(job) if run else None)

    def _announce(self, worker: Worker, run: Run | None) -> None:
        job = worker.job
        count = f"[{self._done()}/{self.plan.runs}] {job.name}"
        settings = "".join(f"  {key.rpartition('.')[2]}={_short(value)}" for key, value in job.tuned.items())
        metric = self.spec.metric if job.trial is None else self.spec.tuning_goal[0]
        if run is None or run.ending not in RESULTS:
            self.failed.add(job.key)
            cause = f"{run.ending}: {run.tags.get(CAUSE_TAG)}" if run else "its MLflow run was deleted"
            log.error(f"{count}: {cause}. See {worker.log_path}")
        elif run.ending == Ending.COMPLETED:
            log.info(f"{count}{settings}  {metric} {_short(run.metrics.get(metric), 5)}")
        else:
            log.info(f"{count}{settings}  {run.ending}: {run.tags.get(CAUSE_TAG)}")

    def _enter_in_journal(self, job: Job) -> None:
        run = self.jobs.run(job)
        if run is not None and run.ending in (*RESULTS, Ending.CRASHED):
            self.journal.finish(job, run, {} if job.trial is None else self._curve(run))

    def _curve(self, run: Run) -> dict[int, float]:
        """A pruned trial goes on until the signal reaches it. How far it got is luck, and is left out."""
        curve = self.store.history(run.id, self.spec.tuning_goal[0])
        return {step: value for step, value in curve.items() if step <= int(run.tags.get(_PRUNED_AT_TAG, step))}

    def _earlier(self, job: Job) -> list[tuple[Trial, search.Curve]]:
        trials = [trial for trial in self.jobs.trials(job.arm) if trial.number < (job.trial or 0)]
        return [(trial, self._curve(trial.run)) for trial in trials]

    def _pruning_step(self, worker: Worker) -> int | None:
        tune, job = self.spec.tune, worker.job
        if tune is None or not tune.prune or job.trial is None or job.trial < tune.opening_trials:
            return None
        metric, direction = self.spec.tuning_goal
        curve = self.store.history(worker.run_id, metric)
        return search.pruning_step(tune, direction, self._earlier(job), curve, job.arm.config.trainer.max_steps)


def _prepare_data(plan: Plan) -> dict[str, dict[str, object]]:
    """What `jobs.noted_data` reads back, by tag."""
    notes, checked = {}, set()
    corpora: dict[str, Corpus] = {}
    for arm in plan.distinct_arms:
        config, data, tag = arm.config, arm.config.data, data_tag(arm.config.data)
        try:
            if tag not in corpora:
                corpora[tag] = new = prepare(data)
                notes[tag] = {
                    "fingerprint": new.fingerprint,
                    "vocab_size": new.vocab_size,
                    "corpus_key": corpus_key(data),
                }
            corpus = corpora[tag]
            config.resolved(corpus.vocab_size)
            if (supply := (tag, data.seq_len, config.tokens)) not in checked:
                check_supply(corpus, data, config.trainer.max_steps)
                checked.add(supply)
        except SettingError as error:
            raise UserError(f"{plan.study.path}, arm {arm.name}: {error}") from None
    return notes


def _check_objects(plan: Plan) -> None:
    """Only Lightning can check the classes that a config names, so it is imported only if there are any."""
    for arm in plan.distinct_arms:
        if arm.config.trainer.names_classes:
            from lit_tidegsa.train.lightning_cli import Cli

            try:
                Cli("fit", arm.config, [])
            except UserError as error:
                raise UserError(f"{plan.study.path}, arm {arm.name}: {error}") from None


def _short(value: object, digits: int = 3) -> str:
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)
