"""Finds the runs that another study or a plain `fit` has already trained, and copies them into a study's experiment.

A copy has the run's params, metrics and files, and a link to its checkpoint. So the study's reports and MLflow views
need nothing outside its own experiment, and neither study can delete what the other keeps.
"""

import functools
import json
import shutil
from typing import Any

from lit_tidegsa.config.provenance import code_digest
from lit_tidegsa.study.jobs import Job, Jobs
from lit_tidegsa.study.metrics import is_timed
from lit_tidegsa.study.plan import Arm
from lit_tidegsa.study.stored import versions
from lit_tidegsa.study.stored.design import ROLE, Design, stored_designs
from lit_tidegsa.tracking.store import Ending, Run, Store, last_checkpoint
from lit_tidegsa.tracking.tags import (
    ARM_TAG,
    CAUSE_TAG,
    DECLARED_TAG,
    ORIGIN_TAG,
    RETRIED_TAG,
    REUSED_TAG,
    ROLE_TAG,
    SEEDS_TAG,
    SETTINGS_TAG,
    STUDY_KEY_TAG,
    TUNED_TAG,
    UNJUDGED_TAG,
)
from lit_tidegsa.train.resume.last_run import CHANGED_AT
from lit_tidegsa.util.files import digest

_REPEATABLE = (Ending.COMPLETED, Ending.DIVERGED, Ending.PRUNED)
"""The endings that the same computation would reach again. A limit on time depends on the machine."""
_LABELS = ("arm", "size", "seed")
_MOST_DECLARED = 150
"""The most declared tests that fit in one MLflow tag."""


class Reuse:
    def __init__(self, store: Store, experiment_id: str, own_runs: list[Run]) -> None:
        self._store, self._experiment = store, experiment_id
        self._plain = [run for run in own_runs if SETTINGS_TAG in run.tags]
        self._alike = functools.cache(self._search)
        self._designs = functools.cache(self._designs_in)

    def forget(self) -> None:
        """Makes the next search ask the store again, since other studies may be running."""
        self._alike.cache_clear()

    def find(self, jobs: Jobs, job: Job) -> Run | None:
        """Returns the oldest run outside the study that the job would only repeat, if there is one.

        A study of speed takes none, because a timing depends on what else the machine was doing.
        """
        if any(map(is_timed, jobs.spec.goal_metrics.values())) or jobs.retries(job.arm):
            return None
        alike = self._alike(str(jobs.fingerprint(job.arm)), _params(job.arm)) + self._plain
        if any(run.tags.get(RETRIED_TAG) == job.key for run in alike):  # Reusing only its retry would favour the arm.
            return None
        as_plain = digest([job.arm.key(job.tuned), job.seed, jobs.fingerprint(job.arm), []])
        for run in alike:
            is_plain = job.trial is None and run.tags.get(SETTINGS_TAG) == as_plain
            if (is_plain or run.tags.get(STUDY_KEY_TAG) == job.key) and _can_stand_in(run, jobs, job):
                return run
        return None

    def copy(self, run: Run, name: str, labels: dict[str, str], study_tags: dict[str, str]) -> None:
        """Copies a run. It gets the study's tags last, so that a copy cut short is never taken for a result."""
        store = self._store
        run_id = store.new_run(self._experiment, name, {ROLE_TAG: "copying", REUSED_TAG: run.id})
        store.copy_record(run, run_id)
        if (checkpoint := last_checkpoint(run.id)).exists():
            last_checkpoint(run_id).parent.mkdir(parents=True, exist_ok=True)
            try:
                last_checkpoint(run_id).hardlink_to(checkpoint)
            except OSError:  # Some network file systems have no hard links.
                shutil.copyfile(checkpoint, last_checkpoint(run_id))
        assert run.ending is not None
        store.end(run_id, run.ending, run.tags.get(CAUSE_TAG, ""))
        params: dict[str, Any] = {key: value for key, value in run.params.items() if key not in _LABELS}
        store.log(run_id, params | labels)
        tags = {key: value for key, value in run.tags.items() if _is_copied(key)}
        store.log(run_id, tags=tags | {DECLARED_TAG: json.dumps(self._declared(run))})
        store.log(run_id, tags=study_tags)

    def _search(self, fingerprint: str, params: str) -> list[Run]:
        return self._store.runs_elsewhere(self._experiment, {"data.fingerprint": fingerprint, "cost.params": params})

    def _designs_in(self, experiment_id: str) -> list[Design]:
        return stored_designs(self._store.runs(experiment_id, ROLE, ROLE_TAG))

    def _declared(self, run: Run) -> dict[str, int]:
        """Returns the tests of the run's arm that its own study declared in time, as the last such design had them."""
        found: dict[str, int] = {}
        for design in self._designs(run.experiment_id) if run.tags.get(ROLE_TAG) == "final" else ():
            found |= design.declared_for(run.tags.get(ARM_TAG, ""))
        return dict(list(found.items())[-_MOST_DECLARED:])


def _params(arm: Arm) -> str:
    return json.dumps(arm.costs["params"])


def _can_stand_in(run: Run, jobs: Jobs, job: Job) -> bool:
    """Whether today's code made the run in one piece, and it has or can still be given the study's measurements."""
    if run.ending not in _REPEATABLE or run.tags.get(UNJUDGED_TAG) == "true" or CHANGED_AT in run.params:
        return False
    if {REUSED_TAG, ORIGIN_TAG} & run.tags.keys() or versions.version_of(run) != code_digest():
        return False
    if versions.is_unverified(run) or versions.stale_measurements(jobs, run):
        return False
    return last_checkpoint(run.id).exists() or not jobs.lacking(job, run)


def _is_copied(tag: str) -> bool:
    """Whether a tag describes the computation, and not the run's place in its own experiment."""
    own = (*_LABELS, ROLE_TAG, SETTINGS_TAG, STUDY_KEY_TAG, TUNED_TAG, SEEDS_TAG)
    return tag not in own and (not tag.startswith("mlflow.") or tag == "mlflow.source.git.commit")
