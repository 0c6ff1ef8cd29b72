"""Runs that another version of this package made. They are compared with today's only if the user has said so."""

from typing import Literal

from lit_tidegsa.config.provenance import code_digest
from lit_tidegsa.study.jobs import Jobs
from lit_tidegsa.tracking.store import Run
from lit_tidegsa.tracking.tags import ACCEPTED_TAG, CODE_TAG, MEASURED_BY_TAG, UNVERIFIED_TAG

OldRuns = Literal["retrain", "keep"]

REMEDY = "`tidegsa sweep --retrain` redoes them, and `--keep-old-runs` accepts them as they are"


def version_of(run: Run) -> str | None:
    """Returns the code version that a run counts as trained by, or None if it has not started.

    A run that was resumed under other code has both versions, joined by ` + `.
    """
    return run.tags.get(ACCEPTED_TAG) or run.tags.get(CODE_TAG)


def are_mixed(runs: list[Run]) -> bool:
    return len({part for run in runs for part in (version_of(run) or "").split(" + ") if part}) > 1


def trained_by_other_code(jobs: Jobs) -> list[Run]:
    return [run for run in jobs.arms_runs() if version_of(run) not in (None, code_digest()) or is_unverified(run)]


def measured_by_other_code(jobs: Jobs) -> list[tuple[Run, str, list[str]]]:
    """Returns the run, the key and the version tags of each measurement that another version of the code took."""
    return [(run, *stale) for run in jobs.arms_runs() for stale in stale_measurements(jobs, run)]


def stale_measurements(jobs: Jobs, run: Run) -> list[tuple[str, list[str]]]:
    found = []
    for measurement in jobs.plan.measurements:
        outcome = jobs.outcome(run, measurement)
        tags = [MEASURED_BY_TAG + filed for filed in outcome.filed.values()] if outcome else []
        if any(run.tags.get(tag) != code_digest(measuring=True) for tag in tags):
            found.append((str(jobs.key_of(measurement)), tags))
    return found


def is_unverified(run: Run) -> bool:
    return UNVERIFIED_TAG in run.tags and ACCEPTED_TAG not in run.tags


def objection(jobs: Jobs) -> str | None:
    """Returns why a sweep must stop until the user chooses to retrain or keep the stored runs, if it must."""
    trained, measured = trained_by_other_code(jobs), measured_by_other_code(jobs)
    if unverified := list(filter(is_unverified, trained)):
        return (
            f"{len(unverified)} of its runs were stored without the source of the modules that their parts and "
            f"callbacks import, so an edit since then would go unseen. {REMEDY}"
        )
    left = jobs.ready()
    known = [run for job in jobs.known() if (run := jobs.run(job))]
    if trained and (are_mixed(known) or not all(map(jobs.is_trained, left))):
        return (
            f"{len(trained)} of its runs were trained by another version of lit_tidegsa's code, and a verdict "
            f"needs runs of one version. {REMEDY}"
        )
    # One measurement by two versions is the only mix that matters here: another measurement has other metrics.
    for measurement in jobs.plan.measurements:
        old = [run for run, key, _ in measured if key == jobs.key_of(measurement)]
        taken = [(run, found) for run in known if (found := jobs.outcome(run, measurement))]
        versions = {run.tags.get(MEASURED_BY_TAG + filed) for run, found in taken for filed in found.filed.values()}
        is_due = any(not jobs.is_trained(job) or measurement in jobs.due(job) for job in left)
        if old and (is_due or len(versions) > 1):
            return f"{measurement.name} was measured on {len(old)} runs by another version of the code. {REMEDY}"
    return None
