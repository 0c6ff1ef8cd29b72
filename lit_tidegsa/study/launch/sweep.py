"""The launcher: it does the runs that a plan lacks, a few at a time."""

import contextlib
import time
from collections.abc import Iterator

from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.formats.checkpoint import load_safely
from lit_tidegsa.study.jobs import Job, attempts, claim_name
from lit_tidegsa.study.launch.children import Children
from lit_tidegsa.study.launch.claims import FileClaims, open_claims
from lit_tidegsa.study.launch.ledger import Ledger
from lit_tidegsa.study.launch.machine import Machine, visible_gpus
from lit_tidegsa.study.launch.preflight import check_data_unchanged
from lit_tidegsa.study.launch.progress import SweepProgress
from lit_tidegsa.study.launch.workers import Worker
from lit_tidegsa.study.metrics import is_timed
from lit_tidegsa.study.plan import Plan
from lit_tidegsa.study.report.notation import counted
from lit_tidegsa.study.stored.versions import OldRuns
from lit_tidegsa.tracking.outage import OUTAGE_SECONDS
from lit_tidegsa.tracking.store import Ending, Run, last_checkpoint
from lit_tidegsa.tracking.tags import HOST_TAG
from lit_tidegsa.util.console import log, printable
from lit_tidegsa.util.errors import DiskFullError, StoreError, StoreRefusal, UserError
from lit_tidegsa.util.files import naming_a_full_disk
from lit_tidegsa.util.processes import StopRequest

_POLL_SECONDS = 1.0
"""How often to ask the store about running trials, and about jobs that another sweep holds."""


class Sweep:
    def __init__(
        self,
        plan: Plan,
        workers: int | None,
        retry_diverged: bool = False,
        old_runs: OldRuns | None = None,
        stays: bool = True,
    ) -> None:
        """Tokenises and checks every arm. If `stays` is false, the sweep ends once others hold all the jobs left."""
        self.plan, self.spec, self.stays = plan, plan.study.spec, stays
        timed = is_timed(self.spec.metric)
        self.machine = Machine(workers, [arm.config for arm in plan.arms.values()], visible_gpus(), alone=timed)
        if timed and (workers or self.machine.room) > 1:
            log.info(f"Runs go one at a time, because they would slow each other and {self.spec.metric} is timed")
        elif workers and self.machine.room < workers:
            log.info(f"The GPUs have room for --workers {self.machine.room}")
        self.claims = open_claims()
        self.ledger = Ledger(plan, self.claims, old_runs)
        if retry_diverged:
            self.ledger.set_aside_diverged()
        self.jobs = self.ledger.jobs
        self.progress = SweepProgress(self.jobs)
        self.children = Children()
        self.running: dict[str, Worker] = {}
        self.failed: set[str] = set()
        self.left_early = False
        self._attempts_before = self.jobs.attempts()
        self._freed = 0
        self._idle_since: float | None = None

    def run(self) -> int:
        """Does the jobs and returns the exit code. A diverged run is a result; the next sweep retries a crashed one."""
        stop = StopRequest()
        with contextlib.closing(self.claims), self.children:
            self.ledger.start_size()
            self._catch_up()
            try:
                with stop.listening(), self.progress:
                    while not stop.signal and self._turn(stop):
                        self.progress.update(worker.job for worker in self.running.values())
                    if self.running:
                        log.info("Stopping: each run saves a checkpoint. Run the same command to resume")
                    self._stop_all()
            except Exception:
                self._stop_all()
                raise
            # Tuning and looks add jobs as the sweep goes, and those may have had their runs already.
            if not stop.signal and (self.spec.tune or self.spec.looks):
                self._catch_up()
        if self.ledger.reused:
            log.info(f"Reused {counted(self.ledger.reused, 'run')} that another study or `lightning fit` had trained")
        if self._freed:
            log.info(f"Deleted {self._freed / 1e6:,.1f} MB of checkpoints; `keep_checkpoints: all` would keep them")
        return 128 + stop.signal if stop.signal else int(bool(self.failed))

    def _catch_up(self) -> None:
        """Enters finished jobs in the journal and prunes their checkpoints, which a killed launcher may not have."""
        entered = self.ledger.journal.finished_runs(self.jobs.known())
        for job in filter(self.jobs.has_result, self.jobs.known()):
            run = self.jobs.run(job)
            assert run is not None
            if run.id not in entered and run.format > 1:  # Those of format 1 are in studies of other names.
                self.ledger.enter_in_journal(job)
            self._prune_checkpoint(job)

    def _turn(self, stop: StopRequest) -> bool:
        """Collects the runs that have ended and starts more. Returns False when the sweep is over.

        While a store is down the runs go on, and the turn is taken again.
        """
        try:
            if self.running:
                self._wait(stop)
            more = not stop.signal and self._fill(stop)
        except StoreError as error:
            if self._idle_since is None:
                log.warning(f"{error}. Waiting for it")
            if self._idle_since is None or not all(worker.ended for worker in self.running.values()):
                self._idle_since = time.monotonic()
            elif time.monotonic() - self._idle_since > OUTAGE_SECONDS:
                raise
            self.children.wait(_POLL_SECONDS)
            return True
        self._idle_since = None
        if more and not self.running:  # Another sweep holds all that is ready.
            time.sleep(_POLL_SECONDS)
        return more

    def _fill(self, stop: StopRequest) -> bool:
        """Starts the ready jobs that there is room for. Returns False when nothing is left to do or to wait for."""
        for job in self._ready():
            if stop.signal or not self.machine.has_room(job.arm.config):
                break  # Smaller jobs do not jump the queue, or one that needs many GPUs might never start.
            if self.claims.take(self._claim(job)):
                self._go_on(job)
        ready = self._ready()
        if ready and not (self.running or self.stays or self.jobs.has_jobs_to_come()):
            self.left_early = True
            return False
        return bool(ready or self.running)

    def _ready(self) -> list[Job]:
        return [job for job in self.jobs.ready() if job.key not in self.failed and job.key not in self.running]

    def _go_on(self, job: Job) -> None:
        """Starts a claimed job's training or its next measurement, or else gives up the claim.

        A job that has failed since this launcher began, here or in another launcher, is left for the next sweep.
        """
        try:
            run = self.ledger.refresh(job) or self.ledger.reuse(job)
            job = self.jobs.as_started(job)
            if run and self.jobs.is_trained(job):
                self._measure(job, run)
            elif run and run.ending == Ending.CRASHED and self._is_recent(run, attempts(run)):
                self.failed.add(job.key)
                self.progress.announce(job, "Another launcher ran it")
            elif not (run and FileClaims().is_taken(run.id)):  # A dead launcher's process may still have the run.
                job, run_id = self.ledger.begin(job)
                with self._starting(job, run_id, job.arm.config) as worker:
                    worker.train(self.jobs.fingerprint(job.arm))
        finally:
            if job.key not in self.running:
                self.claims.release(self._claim(job))

    def _measure(self, job: Job, run: Run) -> None:
        outcomes = [(one, self.jobs.outcome(run, one)) for one in self.jobs.due(job)]
        left = [one for one, failure in outcomes if not (failure and self._is_recent(run, failure.attempt))]
        if left and _has_final_checkpoint(job, run):
            self.ledger.begin_measuring(run)
            with self._starting(job, run.id, job.arm.config.updated({"trainer.devices": 1})) as worker:
                worker.measure(left[0], str(self.jobs.key_of(left[0])))
            return
        self.ledger.enter_in_journal(job)
        self._prune_checkpoint(job)
        if outcomes:
            self.failed.add(job.key)
        if left:
            log.error(
                f"{printable(job.name)}: cannot measure {left[0].name} without its final checkpoint in "
                f"{last_checkpoint(run.id)}. Sweep on the machine that has it ({run.tags.get(HOST_TAG, 'unknown')}), "
                "or delete the run in MLflow to redo it"
            )

    def _is_recent(self, run: Run, attempt: int) -> bool:
        """Whether this attempt at the run began after this launcher did."""
        return attempt > self._attempts_before.get(run.id, 0)

    @contextlib.contextmanager
    def _starting(self, job: Job, run_id: str, config: RunConfig) -> Iterator[Worker]:
        worker = Worker(job, run_id, self.machine.take(config), self.children)
        try:
            with naming_a_full_disk(worker.folder):
                yield worker
        except OSError as error:
            raise UserError(f"cannot start {job.name} in {worker.folder}: {error.strerror}") from None
        self.running[job.key] = worker

    def _wait(self, stop: StopRequest) -> None:
        if not any(worker.ended for worker in self.running.values()):
            self.children.wait(_POLL_SECONDS)
        if not self.claims.intact():
            log.warning("The connection to Optuna's database broke, so the runs stop until they are claimed again")
            self._stop_all()
        for worker in self.running.values():
            worker.watch(self.spec.hang_minutes)
        for worker in [] if stop.signal else list(self.running.values()):
            if worker.ended:
                self._finish(worker)
            elif self.ledger.pruning_step(worker.job, worker.run_id) is not None:
                worker.stop()

    def _stop_all(self) -> None:
        for worker in self.running.values():
            worker.stop()
        while not all(worker.ended for worker in self.running.values()):
            self.children.wait(_POLL_SECONDS)
            for worker in self.running.values():
                worker.watch(self.spec.hang_minutes)
        for worker in list(self.running.values()):
            with contextlib.suppress(StoreError, StoreRefusal, DiskFullError):  # The next sweep takes up the run.
                if self.claims.intact():  # If not, the run may be another launcher's by now.
                    self._record(worker)
            self._let_go(worker)
            self.claims.release(self._claim(worker.job))

    def _finish(self, worker: Worker) -> None:
        job = worker.job
        self._record(worker)
        self._let_go(worker)
        if worker.filled_the_disk:  # Every other run would train until its first checkpoint, and then fail too.
            raise DiskFullError(worker.folder, "the disk is full")
        self.progress.announce(job, f"See {worker.culprit.log_path}", worker.measurement)
        if self.jobs.is_trained(job):
            self._go_on(job)  # It keeps the claim, since no other machine may have the checkpoint to measure.
            return
        self.failed.add(job.key)
        self.claims.release(self._claim(job))
        if worker.code == 2:
            check_data_unchanged(job, self.jobs.fingerprint(job.arm))

    def _record(self, worker: Worker) -> None:
        self.ledger.end(worker)
        self.ledger.refresh(worker.job)
        self.ledger.enter_in_journal(worker.job)

    def _let_go(self, worker: Worker) -> None:
        del self.running[worker.job.key]
        worker.clean_up()
        self.machine.give_back(worker.share)

    def _prune_checkpoint(self, job: Job) -> None:
        if (run := self.jobs.run(job)) and self.jobs.is_done(job):
            self._freed += self.ledger.retention.prune(job, run)

    def _claim(self, job: Job) -> str:
        return claim_name(job, self.ledger.experiment)


def _has_final_checkpoint(job: Job, run: Run) -> bool:
    """Whether the run's checkpoint here is from its last step. Another machine may have finished the run."""
    try:
        return load_safely(last_checkpoint(run.id))["global_step"] == job.config.trainer.max_steps
    except UserError:
        return False
