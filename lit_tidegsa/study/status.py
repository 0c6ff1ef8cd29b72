"""How far a study has got."""

import contextlib
from collections import Counter

from lit_tidegsa.study.collect import stored_for
from lit_tidegsa.study.jobs import Job, Jobs, claim_name
from lit_tidegsa.study.launch.claims import Claims, open_claims
from lit_tidegsa.study.spec import Study
from lit_tidegsa.tracking.store import Ending
from lit_tidegsa.tracking.tags import CAUSE_TAG
from lit_tidegsa.util.console import printable

STATES = ("done", "running", "failed", "left")


def count_runs(study: Study) -> tuple[dict[str, Counter[str]], list[str]]:
    """Returns each arm's runs by state, tuning trials included, and a line for each failure and any look to come."""
    experiment = stored_for(study)
    jobs = experiment.jobs_as_meant(study, experiment.plan, as_now=True)
    with contextlib.closing(open_claims()) as claims:
        return _count(jobs, experiment.id, claims)


def _count(jobs: Jobs, experiment_id: str, claims: Claims) -> tuple[dict[str, Counter[str]], list[str]]:
    plan = jobs.plan
    counts: dict[str, Counter[str]] = {}
    remarks = []
    for arm in plan.distinct_arms:
        counts[arm.name] = Counter()
        for job in {job.key: job for job in (*jobs.tuning(arm), *jobs.wanted(arm))}.values():
            state = _state(jobs, job, experiment_id, claims)
            counts[arm.name][state] += 1
            if state == "failed" and (run := jobs.run(job)):
                causes = jobs.failed_measurements(job) or [f"{run.ending}: {run.tags[CAUSE_TAG]}"]
                remarks += [printable(f"{job.name}: {cause}") for cause in causes]
        if not jobs.final(arm):
            counts[arm.name]["failed" if jobs.is_tuned(arm) else "left"] += jobs.seed_count(arm)
    if jobs.has_looks_to_come():
        reached = max(map(jobs.seed_count, plan.distinct_arms))
        remarks.append(f"These are the runs for the look at {reached} seeds. Arms that it leaves undecided run more.")
    return counts, remarks


def _state(jobs: Jobs, job: Job, experiment_id: str, claims: Claims) -> str:
    run = jobs.run(job)
    if run is None:
        return "left"
    if jobs.is_done(job):
        return "done" if run.ending == Ending.COMPLETED or job.trial is not None else "failed"
    if claims.is_taken(claim_name(job, experiment_id)):
        return "running"
    return "failed" if run.ending == Ending.CRASHED or jobs.failed_measurements(job) else "left"
