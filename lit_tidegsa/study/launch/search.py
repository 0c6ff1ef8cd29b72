"""The one module that talks to Optuna: what to try next, what to prune, and the journal of every trial.

Proposals and pruning are functions of the earlier results alone. So they do not depend on the number of workers, on
the order in which runs finish, or on restarts.
"""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState, create_trial
from sqlalchemy.exc import SQLAlchemyError

from lit_tidegsa.study.jobs import Job
from lit_tidegsa.study.launch.claims import Claims, database_error, database_url
from lit_tidegsa.study.metrics import Direction
from lit_tidegsa.study.spec import Study, TuneSpec
from lit_tidegsa.study.tuning import Trial, is_whole, reachable_choices
from lit_tidegsa.tracking.store import Ending, Run, named_lock, param_text, runs_folder
from lit_tidegsa.util.console import log
from lit_tidegsa.util.files import digest

FORMAT = 1
_ATTEMPTS = 60
_LONGEST_NAME = 512
"""The most characters that Optuna's database allows in a study's name."""

optuna.logging.set_verbosity(optuna.logging.WARNING)

TrialCurve = Mapping[int, float]
"""The tuning metric by step."""


def propose(
    tune: TuneSpec, direction: Direction, number: int, earlier: list[tuple[Trial, TrialCurve]]
) -> dict[str, Any]:
    """Returns the settings that TPE picks for trial `number`, which comes after the opening trials."""
    # One seed for all trials would propose the same point again whenever the results leave TPE's model unchanged.
    seed = int(digest([tune.seed, number]), 16) % 2**32
    # From a few results, the best of TPE's usual 24 candidates is mostly just the one farthest from the worst result.
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=0, n_ei_candidates=min(24, tune.trials))
    study = _replay(tune, direction, earlier, sampler=sampler)
    for attempt in range(_ATTEMPTS):
        if attempt == _ATTEMPTS // 2:  # TPE keeps proposing points that were tried.
            study.sampler = optuna.samplers.RandomSampler(seed)
        asked = study.ask(_distributions(tune))
        study.tell(asked, state=TrialState.FAIL)  # A failed trial has no effect on the next attempt.
        tuned = _decoded(tune, asked.params)
        if not any(_is_near(tune, tuned, trial.tuned) for trial, _ in earlier):
            break
    return tuned


def _is_near(tune: TuneSpec, one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two trials are nearly the same. With few trials TPE often proposes such a pair."""
    return all(
        one[key] == other[key]
        if dimension.choices
        else abs(dimension.place(one[key]) - dimension.place(other[key])) < 0.5 / tune.trials
        for key, dimension in tune.space.items()
    )


def pruning_step(
    tune: TuneSpec, direction: Direction, earlier: list[tuple[Trial, TrialCurve]], curve: TrialCurve, max_steps: int
) -> int | None:
    """Returns the first step, after a third of the run and before its end, where `curve` trails the earlier median."""
    pruner = optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=math.ceil(max_steps / 3))
    trial = _replay(tune, direction, earlier, pruner=pruner).ask()
    for step, value in curve.items():
        trial.report(value, step)
        if step < max_steps and trial.should_prune():
            return step
    return None


class Journal:
    """One Optuna study for each arm's tuning, and one for a size's final runs, in PostgreSQL or in `./mlruns`."""

    def __init__(self, study: Study, claims: Claims, measured_by: str | None) -> None:
        """`measured_by` is the key of the measurement that gives the study's metric, if one does."""
        self._measured_by = f"/{measured_by}" if measured_by else ""
        self.spec, self.title, self._claims, self._url = study.spec, study.title, claims, database_url()
        self._studies: dict[str, optuna.Study] = {}
        self._storage: BaseStorage
        # Optuna's own lock is a file that a killed process leaves behind. The system releases this one.
        self._file_lock = named_lock("journal")
        self._path, self._whole_bytes = runs_folder() / "optuna.journal", 0
        with self._alone():  # Launchers that make the tables at the same time would collide.
            if self._url:
                url = self._url.replace("postgresql", "postgresql+psycopg", 1)
                self._storage = RDBStorage(url, {"pool_pre_ping": True, "connect_args": {"connect_timeout": 10}})
            else:
                backend = JournalFileBackend(str(self._path), self._file_lock)  # type: ignore[arg-type]
                self._storage = JournalStorage(backend)

    def finished_runs(self, jobs: Iterable[Job]) -> set[str]:
        """The MLflow runs whose result is in the studies of these jobs."""
        with self._alone():
            names = set(map(self._name, jobs)) & set(optuna.get_all_study_names(self._storage))
            studies = [optuna.load_study(study_name=name, storage=self._storage) for name in names]
            states = TrialState.COMPLETE, TrialState.PRUNED
            return {trial.user_attrs.get("run_id", "") for one in studies for trial in one.get_trials(False, states)}

    def start(self, job: Job, run_id: str) -> None:
        """Adds the job's trial, unless a dead worker left it running."""
        with self._opened(job, run_id):
            pass

    def finish(self, job: Job, run: Run, curve: TrialCurve) -> None:
        """Records how the run ended, unless its trial is already finished."""
        with self._opened(job, run.id, again=False) as (study, trial):
            if trial.state.is_finished():
                return
            metric, direction = self._goal(job)
            for step, value in curve.items():
                self._storage.set_trial_intermediate_value(trial._trial_id, step, value)
            if run.ending == Ending.COMPLETED and metric in run.metrics:
                study.tell(trial.number, run.metrics[metric])
            elif run.ending == Ending.DIVERGED:
                study.tell(trial.number, _worst(direction))
            else:
                study.tell(trial.number, state=TrialState.PRUNED if run.ending == Ending.PRUNED else TrialState.FAIL)

    def _goal(self, job: Job) -> tuple[str, Direction]:
        if job.trial is not None:
            return self.spec.tuning_goal
        return self.spec.metric, self.spec.direction_of(self.spec.metric) or "minimize"

    def _name(self, job: Job) -> str:
        metric, direction = self._goal(job)
        part = f"final/{direction} {metric}" if job.trial is None else f"tune/{job.arm.name}/{job.group}"
        if job.trial is not None and (tune := job.search) and tune.widen and tune.has_ordered_choices:
            part += f"/widen {tune.widen}"  # Optuna's database refuses a change to a study's choices.
        name = f"{self.title}/{part}{self._measured_by if job.trial is None else ''}"
        return f"{name[: _LONGEST_NAME - 17]}/{digest(name)}" if self._url and len(name) > _LONGEST_NAME else name

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        try:
            with self._claims.locked("journal") if self._url else self._file_lock:
                if not self._url:  # Each time, since another launcher may have been killed while it held the lock.
                    self._whole_bytes = _repair(self._path, self._whole_bytes)
                yield
        except (SQLAlchemyError, StorageInternalError) as error:
            raise database_error(self._url or "", error) from None

    def _study(self, job: Job) -> optuna.Study:
        name = self._name(job)
        if name not in self._studies:
            if name in optuna.get_all_study_names(self._storage):
                study = optuna.load_study(study_name=name, storage=self._storage)
            else:
                study = optuna.create_study(storage=self._storage, study_name=name, direction=self._goal(job)[1])
            if "format" not in study.user_attrs:
                study.set_user_attr("format", FORMAT)
            self._studies[name] = study
        return self._studies[name]

    @contextlib.contextmanager
    def _opened(self, job: Job, run_id: str, again: bool = True) -> Iterator[tuple[optuna.Study, FrozenTrial]]:
        params: dict[str, Any] = {"seed": job.seed}
        distributions: dict[str, BaseDistribution] = {"seed": IntDistribution(0, 2**32 - 1)}
        if job.search:
            params, distributions = _encoded(job.search, job.tuned), _widened(job.search, job.tuned)
        with self._alone():
            study = self._study(job)
            own = [trial for trial in study.get_trials(deepcopy=False) if trial.user_attrs.get("run_id") == run_id]
            if not own or (again and own[-1].state.is_finished()):
                about = {"arm": job.arm.name, "key": job.key, "run_id": run_id}
                study.add_trial(
                    create_trial(state=TrialState.RUNNING, params=params, distributions=distributions, user_attrs=about)
                )
                own = study.get_trials(deepcopy=False)
            yield study, own[-1]


def _repair(journal: Path, start: int) -> int:
    """Cuts the journal off at its first broken line from byte `start` on, and returns its size.

    A kill or a full disk leaves half a line, and Optuna would join its next one to that. Later lines go too, since
    trials are numbered by their order. They are kept in a file beside the journal.
    """
    with contextlib.suppress(FileNotFoundError), journal.open("r+b") as file:
        file.seek(start)
        for line in file:
            if not _is_complete(line):
                removed = journal.with_name(f"{journal.name}.removed")
                with removed.open("ab") as aside:
                    aside.write(line + file.read() + b"\n")
                file.truncate(start)
                log.warning(f"{journal} had a broken line, so its end was moved to {removed.name}. No result is lost")
                break
            start += len(line)
    return start


def _is_complete(line: bytes) -> bool:
    try:
        return line.endswith(b"\n") and isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _replay(
    tune: TuneSpec, direction: Direction, earlier: list[tuple[Trial, TrialCurve]], **options: Any
) -> optuna.Study:
    study = optuna.create_study(direction=direction, **options)
    for trial, curve in earlier:
        pruned = trial.run.ending == Ending.PRUNED
        study.add_trial(
            create_trial(
                state=TrialState.PRUNED if pruned else TrialState.COMPLETE,
                value=None if pruned else _worst(direction) if trial.value is None else trial.value,
                params=_encoded(tune, trial.tuned),
                distributions=_distributions(tune),
                intermediate_values=dict(curve),
            )
        )
    return study


def _worst(direction: Direction) -> float:
    """Returns the value that a diverged trial is given. Marked as failed, it would teach the sampler nothing."""
    return math.inf if direction == "minimize" else -math.inf


def _distributions(tune: TuneSpec) -> dict[str, BaseDistribution]:
    found: dict[str, BaseDistribution] = {}
    for key, one in tune.space.items():
        if one.choices:
            found[key] = CategoricalDistribution([param_text(choice) for choice in one.choices])
        else:
            low, high = one.extremes
            found[key] = (IntDistribution if is_whole(key, one) else FloatDistribution)(low, high, log=one.log)
    return found


def _widened(tune: TuneSpec, tuned: Mapping[str, Any]) -> dict[str, BaseDistribution]:
    """Distributions that hold a trial's settings, also where the search has stepped out of its space."""
    space = {
        key: dataclasses.replace(one, choices=tuple(reachable_choices(tune, key)))
        if one.choices
        else dataclasses.replace(one, low=min(*one.extremes, tuned[key]), high=max(*one.extremes, tuned[key]))
        for key, one in tune.space.items()
    }
    return _distributions(dataclasses.replace(tune, space=space))


def _encoded(tune: TuneSpec, tuned: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings as Optuna's params. Optuna takes no list as a choice, so choices become text."""
    return {key: param_text(tuned[key]) if one.choices else tuned[key] for key, one in tune.space.items()}


def _decoded(tune: TuneSpec, params: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: next(choice for choice in one.choices if param_text(choice) == params[key]) if one.choices else params[key]
        for key, one in tune.space.items()
    }
