"""The runs that a plan calls for, and how far each has got. MLflow is the one record of that.

A run is found by a key made from its seed, data and settings, so an edited study never mixes with old results.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.files import digest
from lit_tidegsa.study.measures import Measurement, source_of
from lit_tidegsa.study.outcomes import Outcome, as_listed, outcome
from lit_tidegsa.study.plan import Arm, Plan, make_plan
from lit_tidegsa.study.spec import Direction, Study, TuneSpec
from lit_tidegsa.train.config import RunConfig
from lit_tidegsa.train.identity import settings_key
from lit_tidegsa.train.tracking import STUDY_KEY_TAG, Ending, Run, Store

ROLE_TAG = "role"
"""`final`, `tuning`, `retried` (a final run that was set aside), `arm` (a parent) or `report`."""
GROUP_TAG = "tidegsa.group"
TUNED_TAG = "tidegsa.tuned"
SEEDS_TAG = "tidegsa.seeds"
"""The study's seeds when the run was started."""
ATTEMPTS_TAG = "tidegsa.attempts"
"""How many times a launcher has started work on the run."""
HOST_TAG = "tidegsa.host"
"""The machine that trained it last, and so has its checkpoint."""
UNJUDGED_TAG = "tidegsa.unjudged"
"""`true` until its launcher has seen a trial's whole curve. Till then, even one that completed may be pruned."""
RETRIED_TAG = "tidegsa.retried"
"""The key that a run had before it was set aside."""

RESULTS = (Ending.COMPLETED, Ending.EARLY, Ending.DIVERGED, Ending.PRUNED)
"""Endings that running again would only repeat."""


def data_tag(data: DataConfig) -> str:
    """The experiment tag under which a sweep notes what these data settings led to."""
    return f"tidegsa.data.{digest(data.corpus_settings())}"


def noted_data(experiment_tags: Mapping[str, str], data: DataConfig) -> dict[str, Any]:
    """`fingerprint`, `vocab_size` and `corpus_key` as of the last sweep, or nothing."""
    return json.loads(experiment_tags.get(data_tag(data), "{}"))


@dataclass(frozen=True)
class Job:
    """One run: a final one on a seed, or a tuning trial."""

    arm: Arm
    key: str
    group: str
    """The same for all the runs of an arm, tuning and final."""
    seed: int
    trial: int | None = None
    tuned: dict[str, Any] = field(default_factory=dict)
    """The tuned settings. A trial has them only once it is proposed."""

    @property
    def name(self) -> str:
        return f"{self.arm.name} seed {self.seed}" if self.trial is None else f"{self.arm.name} trial {self.trial}"

    @property
    def config(self) -> RunConfig:
        unscored = {} if self.trial is None else {"trainer.limit_test_batches": 0}
        return self.arm.config.updated(self.tuned | unscored | {"seed_everything": self.seed})


def claim_name(job: Job, experiment_id: str) -> str:
    return f"{experiment_id}-{job.key}"


def attempts(run: Run | None) -> int:
    return int(run.tags.get(ATTEMPTS_TAG, 0)) if run else 0


@dataclass(frozen=True)
class Trial:
    """A tuning trial that has its result."""

    number: int
    tuned: dict[str, Any]
    value: float | None
    """None if it diverged or was pruned."""
    run: Run


class Jobs:
    def __init__(self, plan: Plan, fingerprints: Mapping[str, str | None], runs: list[Run]) -> None:
        """`fingerprints` is by `data_tag`, with each measurement's key by its `tag`. Nothing matches a None."""
        self.plan, self.spec = plan, plan.study.spec
        self._data = {name: fingerprints[data_tag(arm.config.data)] for name, arm in plan.arms.items()}
        self._measured = [(one, fingerprints.get(one.tag)) for one in plan.measurements]
        self._keys: dict[str, str] = {}
        self._runs: dict[str, Run] = {}
        self._retried: dict[str, set[str]] = {}
        self._groups: dict[str, str] = {}
        self._tuning: dict[str, list[Job]] = {}
        self._final: dict[str, list[Job]] = {}
        self.update(runs)

    def update(self, runs: list[Run]) -> None:
        """Take in runs, oldest first. Where two have one key, the first with a result stands."""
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
        """These are all the runs that the job has now."""
        self._runs.pop(job.key, None)
        self.update(runs)

    def run(self, job: Job) -> Run | None:
        return self._runs.get(job.key)

    def as_started(self, job: Job) -> Job:
        """With the tuned settings of its run, which another launcher may have proposed."""
        run = self.run(job)
        return dataclasses.replace(job, tuned=json.loads(run.tags[TUNED_TAG])) if run else job

    def attempts(self) -> dict[str, int]:
        """By run id."""
        return {run.id: attempts(run) for run in self._runs.values()}

    def is_trained(self, job: Job) -> bool:
        run = self.run(job)
        return run is not None and run.ending in RESULTS and run.tags.get(UNJUDGED_TAG) != "true"

    def has_result(self, job: Job) -> bool:
        """Whether the metric that it is judged by is final."""
        return self.is_trained(job) and (not self._measured or self.goal_measurement(job) not in self.due(job))

    def is_done(self, job: Job) -> bool:
        return self.is_trained(job) and not self.due(job)

    def due(self, job: Job) -> list[Measurement]:
        """The measurements that a completed run lacks, failed ones too. A trial needs only the one that scores it."""
        if not self._measured or (run := self.run(job)) is None or run.ending != Ending.COMPLETED:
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
        if arm.name not in self._groups:
            tune = self.spec.tune
            tuning: list[Any] | None = [tune.to_dict(), list(tune.space), self.spec.tuning_goal] if tune else None
            if tuning and (scorer := self.measurement_of(self.spec.tuning_goal[0])):
                tuning.append(self.key_of(scorer))  # Scores on other items would have led to other proposals.
            self._groups[arm.name] = digest([self._settings_key(arm, {}), self._data[arm.name] or arm.identity, tuning])
        return self._groups[arm.name]

    def seed_lists(self) -> set[tuple[int, ...]]:
        """The study's `seeds` at each time that a final run of these arms, on any seed, was started."""
        groups = {self.group(arm) for arm in self.plan.arms.values()}
        own = [run for run in self._runs.values() if run.tags.get(GROUP_TAG) in groups and run.ending in RESULTS]
        return {tuple(json.loads(run.tags[SEEDS_TAG])) for run in own if run.tags[ROLE_TAG] == "final"}

    def fingerprint(self, arm: Arm) -> str | None:
        return self._data[arm.name]

    def tuning(self, arm: Arm) -> list[Job]:
        if self.spec.tune is None:
            return []
        if arm.name not in self._tuning:
            group, jobs = self.group(arm), self._tuning.setdefault(arm.name, [])
            for number in range(self.spec.tune.budget):
                key = digest([group, number])
                tuned = json.loads(self._runs[key].tags[TUNED_TAG]) if key in self._runs else {}
                jobs.append(Job(arm, key, group, self.spec.tune.seed, number, tuned))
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
        """One job a seed; none until the tuning is over, nor if every trial diverged."""
        if arm.name not in self._final:
            self._final[arm.name] = self._final_jobs(arm)
        return self._final[arm.name]

    def _final_jobs(self, arm: Arm) -> list[Job]:
        tuned = {}
        if self.spec.tune:
            best = best_trial(self.trials(arm), self.spec.tuning_goal[1])
            if best is None or not self.is_tuned(arm):
                return []
            tuned = best.tuned
        settings, group = [self._settings_key(arm, tuned), self._data[arm.name] or arm.identity], self.group(arm)
        return [Job(arm, digest([*settings, seed]), group, seed, tuned=tuned) for seed in self.spec.seeds]

    def known(self) -> list[Job]:
        """Every job that can be named so far, once: the trials, then seed by seed, so that pairs finish together."""
        arms = self.plan.distinct_arms
        trials = sorted((job for arm in arms for job in self.tuning(arm)), key=lambda job: job.trial or 0)
        final = [job for same_seed in zip(*filter(None, map(self.final, arms)), strict=True) for job in same_seed]
        first: dict[str, Job] = {}
        for job in (*trials, *final):
            first.setdefault(job.key, job)
        return list(first.values())

    def ready(self) -> list[Job]:
        """The jobs that need work and wait on no other."""
        return [job for job in self.known() if not self.is_done(job) and not self._waits(job)]

    def has_jobs_to_come(self) -> bool:
        """Whether jobs that are not ready yet may become so."""
        return not all(map(self.is_tuned, self.plan.distinct_arms))

    def _waits(self, job: Job) -> bool:
        if self.spec.tune is None or job.trial is None or job.trial < self.spec.tune.opening_trials:
            return False
        return not all(map(self.has_result, self.tuning(job.arm)[: job.trial]))

    def _settings_key(self, arm: Arm, tuned: dict[str, Any]) -> str:
        name = json.dumps([arm.name, tuned])
        if name not in self._keys:
            self._keys[name] = settings_key(arm.config.updated(tuned))
        return self._keys[name]


def stored_jobs(
    study: Study,
    store: Store | None,
    fingerprint: Callable[[DataConfig, dict[str, Any]], str | None],
    measurement_key: Callable[[Measurement, str | None], str | None] = lambda _, noted: noted,
) -> tuple[Jobs, str]:
    """A study's jobs as a store has them, and its experiment's id. The callables get what the last sweep noted."""
    experiment_id, tags = (store.find_experiment(study.spec.name) if store else None) or ("", {})
    plan = make_plan(study, lambda data: noted_data(tags, data).get("vocab_size"))
    sources = {data_tag(arm.config.data): arm.config.data for arm in plan.arms.values()}
    fingerprints = {tag: fingerprint(data, noted_data(tags, data)) if tags else None for tag, data in sources.items()}
    fingerprints |= {one.tag: measurement_key(one, tags.get(one.tag)) for one in plan.measurements if tags}
    return Jobs(plan, fingerprints, store.runs(experiment_id) if store and experiment_id else []), experiment_id


def best_trial(trials: list[Trial], direction: Direction) -> Trial | None:
    sign = 1 if direction == "minimize" else -1
    scored = [(sign * trial.value, trial.number, trial) for trial in trials if trial.value is not None]
    return min(scored)[2] if scored else None


def edges(tune: TuneSpec, trials: list[Trial], best: Trial) -> list[str]:
    """A phrase for each tuned number whose best value may lie beyond what was tried."""
    found = []
    for key, dimension in tune.space.items():
        value, ends = best.tuned[key], dimension.extremes
        if len(ends) < 2 or not all(type(end) in (int, float) for end in ends):
            continue
        place, tried = dimension.place(value), [trial.tuned[key] for trial in trials]
        near = 0.0 if dimension.choices else 0.1
        if place <= near or place >= 1 - near:
            found.append(f"{key} = {value:.3g} is at the {'lower' if place < 0.5 else 'upper'} edge of the space")
        elif len(tried) > 1 and value in (min(tried), max(tried)):
            found.append(
                f"{key} = {value:.3g} is at the {'lower' if value == min(tried) else 'upper'} edge of the trials"
            )
    return found
