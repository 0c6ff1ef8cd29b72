"""What a launcher writes about its jobs, in MLflow and in Optuna."""

import dataclasses
import json
import signal
import socket

from lit_tidegsa.config.provenance import code_digest
from lit_tidegsa.study.jobs import Job, attempts, claim_name
from lit_tidegsa.study.launch import search
from lit_tidegsa.study.launch.claims import Claims
from lit_tidegsa.study.launch.preflight import check_arms, prepare_data
from lit_tidegsa.study.launch.retention import Retention
from lit_tidegsa.study.launch.reuse import Reuse
from lit_tidegsa.study.launch.workers import Worker
from lit_tidegsa.study.measure.outcome import Outcome
from lit_tidegsa.study.plan import Plan
from lit_tidegsa.study.spec import RATE
from lit_tidegsa.study.stored import versions
from lit_tidegsa.study.stored.defaults import keeping_lines
from lit_tidegsa.study.stored.experiment import Experiment
from lit_tidegsa.study.tuning import Trial
from lit_tidegsa.tracking.store import Ending, Run, Store, last_checkpoint
from lit_tidegsa.tracking.tags import (
    ACCEPTED_TAG,
    ARM_TAG,
    ATTEMPTS_TAG,
    FORMER_KEY_TAG,
    FORMER_ROLE_TAG,
    GROUP_TAG,
    HOST_TAG,
    KEPT_SCORES_TAG,
    MEASURED_TAG,
    PARENT_TAG,
    PRUNED_AT_TAG,
    RETRIED_TAG,
    REUSED_TAG,
    ROLE_TAG,
    SEEDS_TAG,
    STUDY_KEY_TAG,
    TUNED_TAG,
    UNJUDGED_TAG,
)
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import UserError


class Ledger:
    def __init__(self, plan: Plan, claims: Claims, old_runs: versions.OldRuns | None = None) -> None:
        """Checks the plan against the data and the stored runs, and stores its design."""
        self.plan, self.spec, self.claims = plan, plan.study.spec, claims
        check_arms(plan)
        notes = {tag: json.dumps(note) for tag, note in prepare_data(plan).items()}
        notes |= {measurement.tag: measurement.key() for measurement in plan.measurements}
        self.store = Store()
        self.experiment = self.store.experiment(self.spec.name)
        with claims.locked("design"):
            stored = Experiment.read(self.store, self.spec.name)
            stored.tags |= notes
            self.jobs = stored.jobs(plan)
            self._check_stored(stored, old_runs)
            for tag, note in notes.items():
                self.store.tag_experiment(self.experiment, tag, note)
            for run_id, tags in stored.migrations.items():
                self.store.log(run_id, tags=tags)
            self._reuse, self.reused = Reuse(self.store, self.experiment, stored.runs), 0
            self._start_above_lower_size(stored)
            # The design must know of the results that exist already, so it is stored after they are copied.
            if self._reuse_all():
                stored = Experiment.read(self.store, self.spec.name)
                self.jobs = stored.jobs(plan)
            history = stored.history(self.jobs)
            for place, design in list(enumerate(history, 1))[len(stored.designs) :]:
                design.store(self.store, self.experiment, place)
            if old_runs:
                self._settle(old_runs)
                self.jobs = Experiment.read(self.store, self.spec.name).jobs(plan)
        self.retention = Retention(plan, history)
        self.journal = search.Journal(plan.study, claims, self.jobs.key_of(self.jobs.measurement_of(self.spec.metric)))

    def _check_stored(self, stored: Experiment, old_runs: versions.OldRuns | None) -> None:
        study = self.plan.written
        path, last = study.path, stored.latest_design(study.size)
        if old_runs != "retrain" and (former := stored.with_former_defaults(study, self.jobs, stored.plan)):
            lines = ", and ".join(keeping_lines(former.plan.written))
            raise UserError(
                f"{path}: a default has changed since its {len(former.final_results())} final runs were trained, so a "
                f"sweep would not use them. To keep them, add {lines}. To take the new defaults, pass --retrain"
            )
        if last and last.is_tuned and self.spec.tune is None and not study.states("tune"):
            raise UserError(
                f"{path}: an arm now sets its own learning rate, which turns off the tuning that every arm had before. "
                "Remove that setting, or add `tune: false` to compare them all untuned"
            )
        if not old_runs and (objection := versions.objection(self.jobs)):
            raise UserError(f"{path}: {objection}")

    def start_size(self) -> None:
        """Starts each search from the learning rate that the next smaller size chose after this ledger was opened."""
        if self._lower_size():
            with self.claims.locked("design"):
                stored = Experiment.read(self.store, self.spec.name)
                self.jobs.update(stored.runs)
                self._start_above_lower_size(stored)

    def _lower_size(self) -> str | None:
        """Returns the size that this one's default search starts from, if it is on a ladder and has one."""
        below = dict(zip(self.spec.rungs[1:], self.spec.rungs, strict=False))
        return below.get(self.plan.study.size or "") if self.jobs.has_default_search else None

    def _start_above_lower_size(self, stored: Experiment) -> None:
        """Notes for each arm that its search starts at the best learning rate of the next smaller size.

        The note holds that learning rate as a multiple of the base one. It is made once, and never for an arm that has
        begun its search, so later sweeps find the same trials.
        """
        self.jobs.start_from(stored.tags)
        if (size := self._lower_size()) is None or stored.latest_design(size) is None:
            return
        lower = stored.swept_jobs(self.plan.written.at(size))
        for name, arm in self.plan.arms.items():
            tried = [run for job in self.jobs.tuning(arm) if (run := self.jobs.run(job)) and REUSED_TAG not in run.tags]
            tag, below = self.jobs.start_tag(arm), lower.plan.arms.get(name)
            if below and tag not in stored.tags and not tried and (final := lower.final(below)):
                base = below.config.model.optim.lr
                stored.tags[tag] = f"{final[0].tuned.get(RATE, base) / base if base else 1:.12g}"
                self.store.tag_experiment(self.experiment, tag, stored.tags[tag])
        self.jobs.start_from(stored.tags)

    def reuse(self, job: Job) -> Run | None:
        """Gives a claimed job that has no run a copy of the same run from elsewhere in the store, if there is one."""
        self._reuse.forget()
        return self._copy(job, found) if (found := self._reuse.find(self.jobs, job)) else None

    def _reuse_all(self) -> bool:
        """Copies every run that the study can reuse as things stand. Returns whether there were any."""
        tried: set[str] = set()
        while fresh := [job for job in self.jobs.ready() if job.key not in tried and not self.jobs.run(job)]:
            for job in fresh:
                tried.add(job.key)
                if (found := self._reuse.find(self.jobs, job)) and self.claims.take(claim_name(job, self.experiment)):
                    try:
                        if self.refresh(job) is None:
                            self._copy(job, found)
                    finally:
                        self.claims.release(claim_name(job, self.experiment))
        return self.reused > 0

    def _copy(self, job: Job, run: Run) -> Run | None:
        if self.jobs.is_proposed(job.trial):
            job = dataclasses.replace(job, tuned=json.loads(run.tags[TUNED_TAG]))
        self._reuse.copy(run, job.name + self._suffix, self._labels(job) | {"seed": str(job.seed)}, self._tags(job))
        self.reused += 1
        return self.refresh(job)

    def _settle(self, old_runs: versions.OldRuns) -> None:
        """Accepts, or sets aside, what another version of the code has trained or measured."""
        for run, key, tags in versions.measured_by_other_code(self.jobs):
            accepted = dict.fromkeys(tags, code_digest(measuring=True)) | {KEPT_SCORES_TAG: "true"}
            self.store.log(run.id, tags=accepted if old_runs == "keep" else {MEASURED_TAG + key: ""})
        for run in versions.trained_by_other_code(self.jobs):
            if old_runs == "keep":
                self.store.log(run.id, tags={ACCEPTED_TAG: code_digest()})
            else:
                self._set_aside(run, {ROLE_TAG: "replaced"})

    def _set_aside(self, run: Run, tags: dict[str, str]) -> None:
        """Detaches a run from its job, so that the job is trained again. The run stays in MLflow."""
        former = {FORMER_KEY_TAG: run.tags[STUDY_KEY_TAG], FORMER_ROLE_TAG: run.tags[ROLE_TAG]}
        self.store.log(run.id, tags=tags | former | {STUDY_KEY_TAG: run.id})

    def refresh(self, job: Job) -> Run | None:
        """Reads the job's run again, to see what other launchers and its own processes have recorded."""
        self.jobs.replace(job, self.store.runs(self.experiment, job.key))
        return self.jobs.run(job)

    def begin(self, job: Job) -> tuple[Job, str]:
        """Marks the job's run as started, or makes one. Returns the job with its tuned settings, and the run id."""
        run = self.jobs.run(job)
        if run is not None:
            job = self.jobs.as_started(job)
            if not last_checkpoint(run.id).exists() and run.tags.get(HOST_TAG) not in (None, socket.gethostname()):
                log.warning(f"{job.name} starts over: this machine sees no checkpoint from {run.tags[HOST_TAG]}")
        elif job.trial is not None and self.spec.tune and self.jobs.is_proposed(job.trial):
            tuned = search.propose(self.spec.tune, self.spec.tuning_goal[1], job.trial, self._earlier(job))
            job = dataclasses.replace(job, tuned=tuned)
        run_id = run.id if run else self.new_run(job)
        tags = {ATTEMPTS_TAG: str(attempts(run) + 1), HOST_TAG: socket.gethostname()}
        tags |= {UNJUDGED_TAG: "true"} if self._is_prunable(job) else {}
        params = {} if run and "seed" in run.params else self._labels(job) | {"seed": job.seed}
        self.store.begin(run_id)
        self.store.log(run_id, params, tags)
        self.journal.start(job, run_id)
        return job, run_id

    def new_run(self, job: Job) -> str:
        return self.store.new_run(self.experiment, job.name + self._suffix, self._tags(job))

    @property
    def _suffix(self) -> str:
        return f" ({self.plan.study.size})" if self.plan.study.size else ""

    def _tags(self, job: Job) -> dict[str, str]:
        """Returns the tags that make a run this job's. The arm's parent run is made if need be."""
        labels, suffix = self._labels(job), self._suffix
        with self.claims.locked("parents"):
            parents = self.store.runs(self.experiment, job.group)
            tags = labels | {ROLE_TAG: "arm", STUDY_KEY_TAG: job.group}
            parent = (
                parents[0].id if parents else self.store.new_folder_run(self.experiment, job.arm.name + suffix, tags)
            )
        return labels | {
            ROLE_TAG: "final" if job.trial is None else "tuning",
            "seed": str(job.seed),
            STUDY_KEY_TAG: job.key,
            GROUP_TAG: job.group,
            ARM_TAG: self.jobs.arm_id(job.arm),
            PARENT_TAG: parent,
            TUNED_TAG: json.dumps(job.tuned),
            SEEDS_TAG: json.dumps(sorted(self.spec.seeds)),
        }

    def begin_measuring(self, run: Run) -> None:
        self.store.log(run.id, tags={ATTEMPTS_TAG: str(attempts(run) + 1)})

    def end(self, worker: Worker) -> None:
        """Records how the training or measuring ended, where the process could not say so itself."""
        job, run = worker.job, self.store.run(worker.run_id)
        if run is None:
            return
        if worker.measurement is not None:
            found = self.jobs.outcome(run, worker.measurement)
            if (found is None or found.state == "failed") and not worker.was_stopped:
                failure = Outcome("failed", worker.cause, attempt=attempts(run))
                self.store.log(run.id, tags=failure.tag(str(self.jobs.key_of(worker.measurement))))
            return
        if (step := self.pruning_step(job, run.id)) is not None:
            self.store.log(run.id, tags={PRUNED_AT_TAG: str(step)})
            self.store.end(run.id, Ending.PRUNED, f"behind the median of earlier trials at step {step}")
        elif run.ending is None or (run.ending == Ending.CRASHED and worker.knows_better):
            stopped = worker.culprit.code in (-signal.SIGTERM, 128 + signal.SIGTERM)
            self.store.end(run.id, Ending.STOPPED if stopped else Ending.CRASHED, worker.cause)
        if self._is_prunable(job):
            self.store.log(run.id, tags={UNJUDGED_TAG: "false"})

    def set_aside_diverged(self) -> None:
        for job in self.jobs.known():
            if job.trial is None and (run := self.jobs.run(job)) and run.ending == Ending.DIVERGED:
                self._set_aside(run, {RETRIED_TAG: job.key, ROLE_TAG: "retried"})
                self.jobs.update(list(filter(None, [self.store.run(run.id)])))
                self.refresh(job)

    def enter_in_journal(self, job: Job) -> None:
        run = self.jobs.run(job)
        if run is not None and (self.jobs.has_result(job) or run.ending == Ending.CRASHED):
            self.journal.finish(job, run, {} if job.trial is None else self._curve(run))

    def pruning_step(self, job: Job, run_id: str) -> int | None:
        if self.spec.tune is None or not self._is_prunable(job):
            return None
        metric, direction = self.spec.tuning_goal
        curve, steps = self.store.history(run_id, metric), job.arm.config.trainer.max_steps
        return search.pruning_step(self.spec.tune, direction, self._earlier(job), curve, steps)

    def _is_prunable(self, job: Job) -> bool:
        tune = self.spec.tune
        return tune is not None and tune.prune and self.jobs.is_proposed(job.trial)

    def _labels(self, job: Job) -> dict[str, str]:
        return {"arm": job.arm.name} | ({"size": self.plan.study.size} if self.plan.study.size else {})

    def _curve(self, run: Run) -> dict[int, float]:
        """Returns the tuning metric by step, up to the step of any pruning. How far a trial got after that is luck."""
        curve = self.store.history(run.id, self.spec.tuning_goal[0])
        return {step: value for step, value in curve.items() if step <= int(run.tags.get(PRUNED_AT_TAG, step))}

    def _earlier(self, job: Job) -> list[tuple[Trial, search.TrialCurve]]:
        trials = [trial for trial in self.jobs.trials(job.arm) if trial.number < (job.trial or 0)]
        return [(trial, self._curve(trial.run)) for trial in trials]
