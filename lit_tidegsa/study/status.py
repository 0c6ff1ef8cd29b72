"""How far a study has got."""

import contextlib
from collections import Counter

from lit_tidegsa.console import printable
from lit_tidegsa.data.cache import corpus_key, is_cached, prepare
from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.errors import UserError
from lit_tidegsa.study.claims import Claims, open_claims
from lit_tidegsa.study.jobs import Job, Jobs, claim_name, stored_jobs
from lit_tidegsa.study.measures import Measurement
from lit_tidegsa.study.spec import Study
from lit_tidegsa.train.tracking import CAUSE_TAG, Ending, Store, store_exists

STATES = ("done", "running", "failed", "left")


def count_runs(study: Study) -> tuple[dict[str, Counter[str]], list[str]]:
    """Each arm's runs by state, tuning trials included, and a line for each that failed."""
    jobs, experiment_id = stored_jobs(study, Store() if store_exists() else None, _fingerprint_now, _key_now)
    with contextlib.closing(open_claims()) as claims:
        return _count(jobs, experiment_id, claims)


def _count(jobs: Jobs, experiment_id: str, claims: Claims) -> tuple[dict[str, Counter[str]], list[str]]:
    plan = jobs.plan
    counts: dict[str, Counter[str]] = {}
    failures = []
    for arm in plan.distinct_arms:
        counts[arm.name] = Counter()
        for job in (*jobs.tuning(arm), *jobs.final(arm)):
            state = _state(jobs, job, experiment_id, claims)
            counts[arm.name][state] += 1
            if state == "failed" and (run := jobs.run(job)):
                causes = jobs.failed_measurements(job) or [f"{run.ending}: {run.tags[CAUSE_TAG]}"]
                failures += [printable(f"{job.name}: {cause}") for cause in causes]
        hopeless = jobs.is_tuned(arm) and not jobs.final(arm)
        counts[arm.name]["failed" if hopeless else "left"] += plan.runs_per_arm - counts[arm.name].total()
    return counts, failures


def _fingerprint_now(data: DataConfig, noted: dict[str, str]) -> str | None:
    """The fingerprint that a sweep would find, without tokenising. Data that are out of reach count as unchanged."""
    try:
        if corpus_key(data) != noted.get("corpus_key"):
            return prepare(data).fingerprint if is_cached(data) else None
    except (UserError, OSError):
        return noted.get("fingerprint")
    return noted["fingerprint"]


def _key_now(measurement: Measurement, noted: str | None) -> str | None:
    try:
        return measurement.key()
    except UserError:
        return noted


def _state(jobs: Jobs, job: Job, experiment_id: str, claims: Claims) -> str:
    run = jobs.run(job)
    if run is None:
        return "left"
    if jobs.is_done(job):
        return "done" if run.ending == Ending.COMPLETED or job.trial is not None else "failed"
    if claims.is_taken(claim_name(job, experiment_id)):
        return "running"
    return "failed" if run.ending == Ending.CRASHED or jobs.failed_measurements(job) else "left"
