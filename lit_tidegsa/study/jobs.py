"""The runs that a plan calls for, and how far each has got. MLflow is the one record of that.

A run is found by a key made from its seed, data and settings, so an edited study never mixes with old results.
"""

import dataclasses
import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.study.measure.outcome import Outcome, as_listed, outcome
from lit_tidegsa.study.measure.plan import Measurement, source_of
from lit_tidegsa.study.plan import Arm, Plan
from lit_tidegsa.study.spec import TuneSpec
from lit_tidegsa.study.tuning import Trial, best_trial, moved_by, next_step, opening_trials
from lit_tidegsa.tracking.store import Ending, Run
from lit_tidegsa.tracking.tags import (
    ARM_TAG,
    ATTEMPTS_TAG,
    FORMER_KEY_TAG,
    FORMER_ROLE_TAG,
    GROUP_TAG,
    RETRIED_TAG,
    ROLE_TAG,
    SEEDS_TAG,
    STUDY_KEY_TAG,
    TUNED_TAG,
    UNJUDGED_TAG,
)
from lit_tidegsa.util.files import digest

RESULTS = (Ending.COMPLETED, Ending.EARLY, Ending.DIVERGED, Ending.PRUNED)
"""Endings that running again would only repeat."""


def data_tag(data: DataConfig) -> str:
    """Returns the experiment tag under which a sweep records facts about the corpus that these settings give."""
    return f"tidegsa.data.{digest(data.corpus_settings())}"


def noted_data(experiment_tags: Mapping[str, str], data: DataConfig) -> dict[str, Any]:
    """Returns what the last sweep recorded about these data, or an empty dict. See `launch.preflight.prepare_data`."""
    return json.loads(experiment_tags.get(data_tag(data), "{}"))


def source_tag(arm: Arm) -> str:
    """The experiment tag under which a sweep notes the held-out text that an arm's pretrained start has seen."""
    return f"{data_tag(arm.config.data)}.{arm.config.model.start.fingerprint}"


def noted_for(experiment_tags: Mapping[str, str], arm: Arm) -> dict[str, Any]:
    return noted_data(experiment_tags, arm.config.data) | json.loads(experiment_tags.get(source_tag(arm), "{}"))


@dataclass(frozen=True)
class Job:
    """One run: a final one on a seed, or a tuning trial."""

    arm: Arm
    key: str
    group: str
    """A key that all the runs of an arm share, both tuning and final."""
    seed: int
    trial: int | None = None
    tuned: dict[str, Any] = field(default_factory=dict)
    """The tuned settings. A trial has them only once it is proposed."""
    search: TuneSpec | None = None
    """The search that a trial belongs to."""

    @property
    def name(self) -> str:
        return f"{self.arm.name} seed {self.seed}" if self.trial is None else f"{self.arm.name} trial {self.trial}"

    @property
    def config(self) -> RunConfig:
        unscored = {} if self.trial is None else {"trainer.limit_test_batches": 0}
        return self.arm.config.tuned(self.tuned | unscored | {"seed_everything": self.seed})


def claim_name(job: Job, experiment_id: str) -> str:
    return f"{experiment_id}-{job.key}"


def attempts(run: Run | None) -> int:
    return int(run.tags.get(ATTEMPTS_TAG, 0)) if run else 0


class Jobs:
    def __init__(self, plan: Plan, fingerprints: Mapping[str, str | None], runs: list[Run]) -> None:
        """Matches the plan's jobs with the stored runs.

        `fingerprints` holds each corpus's fingerprint under its `data_tag`, and each measurement's key under its `tag`.
        A None matches no stored run.
        """
        self.plan, self.spec = plan, plan.study.spec
        self._data = {name: fingerprints[data_tag(arm.config.data)] for name, arm in plan.arms.items()}
        self._measured = [(one, fingerprints.get(one.tag)) for one in plan.measurements]
        self.stopping: Callable[[Jobs], dict[str, int]] | None = None
        """For a study with looks, gives the number of seeds that each arm needs on the results so far."""
        self._seed_counts: dict[str, int] | None = None
        self._searches: dict[str, TuneSpec] = {}
        self._keys: dict[str, str] = {}
        self._runs: dict[str, Run] = {}
        self._retried: dict[str, set[str]] = {}
        self._groups: dict[str, str] = {}
        self._tuning: dict[str, list[Job]] = {}
        self._final: dict[str, list[Job]] = {}
        self.update(runs)

    def update(self, runs: list[Run]) -> None:
        """Adds runs, given oldest first. Where two have the same key, the first with a result is kept."""
        self._seed_counts = None
        for run in runs:
            key = run.tags.get(STUDY_KEY_TAG, "")
            known = self._runs.get(key)
            if RETRIED_TAG in run.tags:
                self._retried.setdefault(run.tags[RETRIED_TAG], set()).add(run.id)
            if known is None or known.id == run.id or known.ending not in RESULTS:
                self._runs[key] = as_listed(run, self._measured) if self._measured else run
        if any(run.tags.get(ROLE_TAG) == "tuning" for run in runs):
            self._tuning, self._final = {}, {}

    def replace(self, job: Job, runs: list[Run]) -> None:
        """Forgets the job's known run and adds `runs`, which must be all the runs that the job has now."""
        self._runs.pop(job.key, None)
        if job.trial is not None:
            self._tuning, self._final = {}, {}
        self.update(runs)

    def start_from(self, experiment_tags: Mapping[str, str]) -> None:
        """Centres each arm's default search on the learning rate that a sweep noted from the next smaller size."""
        if (tune := self.spec.tune) and self.has_default_search:
            noted = {name: experiment_tags.get(self.start_tag(arm)) for name, arm in self.plan.arms.items()}
            self._searches = {name: moved_by(tune, float(factor)) for name, factor in noted.items() if factor}
            self._groups, self._tuning, self._final, self._seed_counts = {}, {}, {}, None

    def start_tag(self, arm: Arm) -> str:
        """Returns the experiment tag that holds where an arm's search starts, relative to its base learning rate."""
        return f"tidegsa.start.{self.arm_id(arm)}"

    @property
    def has_default_search(self) -> bool:
        written = self.plan.written.spec.tune
        return self.spec.tune is not None and written is not None and not written.space

    def search(self, arm: Arm) -> TuneSpec | None:
        return self._searches.get(arm.name, self.spec.tune)

    def run(self, job: Job) -> Run | None:
        return self._runs.get(job.key)

    def as_started(self, job: Job) -> Job:
        """Returns the job with the tuned settings of its run, which another launcher may have proposed."""
        run = self.run(job) if self.is_proposed(job.trial) else None
        return dataclasses.replace(job, tuned=json.loads(run.tags[TUNED_TAG])) if run else job

    def attempts(self) -> dict[str, int]:
        """Returns the number of attempts that each run has had, by run id."""
        return {run.id: attempts(run) for run in self._runs.values()}

    def is_trained(self, job: Job) -> bool:
        run = self.run(job)
        return run is not None and run.ending in RESULTS and run.tags.get(UNJUDGED_TAG) != "true"

    def has_result(self, job: Job) -> bool:
        """Whether the job has its final value of the metric that it is judged by."""
        return self.is_trained(job) and (not self._measured or self.goal_measurement(job) not in self.due(job))

    def has_ended(self, job: Job) -> bool:
        """Whether the job has a result, or has failed in a way that only another sweep can fix."""
        run = self.run(job)
        return self.has_result(job) or bool(run and (run.ending == Ending.CRASHED or self.failed_measurements(job)))

    def is_done(self, job: Job) -> bool:
        return self.is_trained(job) and not self.due(job)

    def due(self, job: Job) -> list[Measurement]:
        """The measurements that a completed run lacks, failed ones too. A trial needs only the one that scores it."""
        return self.lacking(job, run) if (run := self.run(job)) else []

    def lacking(self, job: Job, run: Run) -> list[Measurement]:
        """Returns what would be `due` if this were the job's run."""
        if not self._measured or run.ending != Ending.COMPLETED:
            return []
        wanted = [one for one, _ in self._measured if job.trial is None or one is self.goal_measurement(job)]
        return [one for one in wanted if (found := self.outcome(run, one)) is None or found.state == "failed"]

    def goal_measurement(self, job: Job) -> Measurement | None:
        return self.measurement_of(self.spec.metric if job.trial is None else self.spec.tuning_goal[0])

    def measurement_of(self, metric: str) -> Measurement | None:
        source = source_of(metric, self.plan.measurements)
        return source[0] if source else None

    def key_of(self, measurement: Measurement | None) -> str | None:
        return next((key for one, key in self._measured if one is measurement), None)

    def outcome(self, run: Run, measurement: Measurement) -> Outcome | None:
        return outcome(run.tags, self.key_of(measurement))

    def failed_measurements(self, job: Job) -> list[str]:
        run = self.run(job)
        outcomes = [(one, self.outcome(run, one)) for one in self.due(job)] if run else []
        return [f"{one.name} failed: {found.cause}" for one, found in outcomes if found]

    def retries(self, arm: Arm) -> int:
        """How many of the arm's final runs diverged and were set aside."""
        return sum(len(self._retried.get(job.key, ())) for job in self.final(arm))

    def group(self, arm: Arm) -> str:
        """Returns a key for an arm's settings, data and search, which together decide the trials that TPE proposes."""
        if arm.name not in self._groups:
            search: list[Any] | None = None
            if tune := self.search(arm):
                block = {key: value for key, value in tune.to_dict().items() if key != "widen"}
                search = [block, list(tune.space), self.spec.tuning_goal, *self._scorer()]
                search += [arm.config.trainer.validation_steps] if tune.prune else []
            self._groups[arm.name] = digest([*self._settings_and_data(arm, {}), search])
        return self._groups[arm.name]

    def arm_id(self, arm: Arm) -> str:
        """Returns a key for an arm's settings and data. It does not depend on the arm's name or how it is tuned."""
        return digest(self._settings_and_data(arm, {}))

    def arm_ids(self, arm: Arm) -> set[str]:
        """Returns the arm's id, and the ids under which its final runs were trained.

        They differ if, for example, the only edit since then was to a setting that tuning replaces.
        """
        runs = list(filter(None, map(self.run, self.final(arm))))
        unmigrated = {run.tags[GROUP_TAG] for run in runs if run.format == 1}  # See `format1.presumed_design`.
        return {self.arm_id(arm), *unmigrated, *(run.tags[ARM_TAG] for run in runs if ARM_TAG in run.tags)}

    def final_key(self, arm: Arm, tuned: dict[str, Any], seed: int) -> str:
        return digest([*self._settings_and_data(arm, tuned), seed])

    def trial_key(self, arm: Arm, number: int, tuned: dict[str, Any]) -> str:
        """Returns the key of a tuning trial.

        The key comes from the trial's own settings, so a wider search space reuses the trial. A trial that TPE proposes
        is keyed by its number instead, because its settings are not known beforehand.
        """
        assert self.spec.tune is not None
        if self.is_proposed(number):
            return digest([self.group(arm), number])
        return digest(["trial", *self._settings_and_data(arm, tuned), self.spec.tune.seed, *self._scorer()])

    def is_proposed(self, number: int | None) -> bool:
        """Whether TPE chooses the settings of the trial with this number."""
        tune = self.spec.tune
        return tune is not None and number is not None and tune.opening_trials <= number < tune.budget

    def fingerprint(self, arm: Arm) -> str | None:
        return self._data[arm.name]

    def arms_runs(self) -> list[Run]:
        """Every run that one of the plan's jobs has now, or may come to have once the tuning is over."""
        ids, keys = set(map(self.arm_id, self.plan.arms.values())), {job.key for job in self.possible()}
        own = [run for key, run in self._runs.items() if key in keys or run.tags.get(ARM_TAG) in ids]
        return [run for run in own if run.tags.get(ROLE_TAG) in ("final", "tuning")]

    def final_results(self) -> list[Run]:
        return [self._runs[job.key] for job in self.possible() if job.trial is None and self.is_trained(job)]

    def seen(self) -> list[str]:
        """Returns the `marks` of every final run in the experiment that has had a result, even if it was set aside."""
        found = {_original_key(run) for run in self._finished()}
        return sorted(found | {f"{arm}/{seed}" for arm, seeds in self.finished_keys().items() for seed in seeds})

    def marks(self, arm: Arm) -> set[str]:
        """Returns the entries of `seen` that show that the arm has a result on one of the study's seeds.

        It makes no difference how the arm was tuned at the time.
        """
        by_seed = {f"{one}/{seed}" for one in self.arm_ids(arm) for seed in self.spec.seeds}
        return by_seed | {job.key for job in self.final(arm)}

    def finished_keys(self) -> dict[str, dict[int, set[str]]]:
        """Returns the keys of the finished final runs, by `arm_id` and seed, for every arm the experiment has had.

        Each tuned variant has a key of its own.
        """
        found: dict[str, dict[int, set[str]]] = {}
        for run in self._finished():
            if ARM_TAG in run.tags:
                found.setdefault(run.tags[ARM_TAG], {}).setdefault(int(run.tags["seed"]), set()).add(_original_key(run))
        return found

    def tuning(self, arm: Arm) -> list[Job]:
        """Returns the arm's tuning jobs so far: those of the budget, then each step past an edge of the space."""
        if (tune := self.search(arm)) is None:
            return []
        if arm.name not in self._tuning:
            jobs = self._tuning[arm.name] = []

            def add(tuned: dict[str, Any]) -> None:
                key = self.trial_key(arm, len(jobs), tuned)
                jobs.append(self.as_started(Job(arm, key, self.group(arm), tune.seed, len(jobs), tuned, tune)))

            for tuned in (opening := opening_trials(tune)) + [{}] * (tune.budget - len(opening)):
                add(tuned)
            while self.is_tuned(arm) and (step := next_step(tune, self.trials(arm), self.spec.tuning_goal[1])):
                add(step)
        return self._tuning[arm.name]

    def trials(self, arm: Arm) -> list[Trial]:
        """The arm's tuning trials that have a result."""
        trials = []
        for number, job in enumerate(self.tuning(arm)):
            if self.has_result(job):
                run = self._runs[job.key]
                value = run.metrics.get(self.spec.tuning_goal[0]) if run.ending == Ending.COMPLETED else None
                trials.append(Trial(number, job.tuned, value, run))
        return trials

    def is_tuned(self, arm: Arm) -> bool:
        return all(map(self.has_result, self.tuning(arm)))

    def final(self, arm: Arm) -> list[Job]:
        """Returns the arm's final jobs, one per seed. There are none until tuning ends, or if no trial gave a value."""
        if arm.name not in self._final:
            self._final[arm.name] = self._final_jobs(arm)
        return self._final[arm.name]

    def seed_count(self, arm: Arm) -> int:
        """Returns how many of the seeds the arm is to run: all of them, or those up to the look that it has reached."""
        if self.stopping is None:
            return len(self.spec.seeds)
        if self._seed_counts is None:
            self._seed_counts = self.stopping(self)
        return self._seed_counts[arm.name]

    def wanted(self, arm: Arm) -> list[Job]:
        """Returns the arm's final jobs up to the look that it has reached."""
        return self.final(arm)[: self.seed_count(arm)]

    def total(self) -> int:
        """Returns how many runs the study needs, as far as is known. It grows with a wider search or another look."""
        return len(self.known()) + sum(self.seed_count(arm) for arm in self.plan.distinct_arms if not self.final(arm))

    def _final_jobs(self, arm: Arm) -> list[Job]:
        tuned = {}
        if self.spec.tune:
            best = best_trial(self.trials(arm), self.spec.tuning_goal[1])
            if best is None or not self.is_tuned(arm):
                return []
            tuned = best.tuned
        group = self.group(arm)
        return [Job(arm, self.final_key(arm, tuned, seed), group, seed, tuned=tuned) for seed in self.spec.seeds]

    def known(self) -> list[Job]:
        """Returns each job that is known to be needed so far, once.

        The trials come first. The final jobs follow seed by seed, so that paired runs finish together.
        """
        return self._in_order(self.wanted)

    def possible(self) -> list[Job]:
        """Returns the known jobs, and those of the later looks."""
        return self._in_order(self.final)

    def _in_order(self, finals_of: Callable[[Arm], list[Job]]) -> list[Job]:
        arms = self.plan.distinct_arms
        trials = sorted((job for arm in arms for job in self.tuning(arm)), key=lambda job: job.trial or 0)
        final = [job for same_seed in itertools.zip_longest(*map(finals_of, arms)) for job in same_seed if job]
        first: dict[str, Job] = {}
        for job in (*trials, *final):
            first.setdefault(job.key, job)
        return list(first.values())

    def ready(self) -> list[Job]:
        """The jobs that need work and wait on no other."""
        return [job for job in self.known() if not self.is_done(job) and not self._waits(job)]

    def has_jobs_to_come(self) -> bool:
        """Whether jobs that are not ready yet may become so."""
        arms = self.plan.distinct_arms
        return not all(map(self.is_tuned, arms)) or self.has_looks_to_come()

    def has_looks_to_come(self) -> bool:
        """Whether a look is under way that is not the last."""
        arms = self.plan.distinct_arms
        is_last = max(map(self.seed_count, arms)) == len(self.spec.seeds)
        return not is_last and not all(
            self.is_tuned(arm) and all(map(self.has_ended, self.wanted(arm))) for arm in arms
        )

    def _waits(self, job: Job) -> bool:
        return self.is_proposed(job.trial) and not all(map(self.has_result, self.tuning(job.arm)[: job.trial]))

    def _finished(self) -> list[Run]:
        runs = [run for run in self._runs.values() if SEEDS_TAG in run.tags and run.ending in RESULTS]
        return [run for run in runs if run.tags.get(FORMER_ROLE_TAG, run.tags[ROLE_TAG]) != "tuning"]

    def _scorer(self) -> list[str | None]:
        """Returns a list with the key of the measurement that scores the trials, or an empty list if none does.

        It is part of a trial's key, because a measurement on other items would give other scores.
        """
        scorer = self.measurement_of(self.spec.tuning_goal[0])
        return [self.key_of(scorer)] if scorer else []

    def _settings_and_data(self, arm: Arm, tuned: dict[str, Any]) -> list[str]:
        name = json.dumps([arm.name, tuned])
        if name not in self._keys:
            self._keys[name] = arm.key(tuned)
        return [self._keys[name], self._data[arm.name] or arm.identity]


def _original_key(run: Run) -> str:
    return run.tags.get(FORMER_KEY_TAG, run.tags[STUDY_KEY_TAG])
