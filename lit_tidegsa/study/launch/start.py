"""Starting a study's sweep, on this machine or through SLURM: the work of `tidegsa sweep`."""

import contextlib
import functools
import os
from dataclasses import dataclass
from pathlib import Path

from lit_tidegsa.study.checked_plan import checked_plans
from lit_tidegsa.study.launch import slurm
from lit_tidegsa.study.launch.claims import open_claims
from lit_tidegsa.study.launch.ledger import Ledger
from lit_tidegsa.study.launch.machine import Machine
from lit_tidegsa.study.launch.preflight import warn_of_unlike_sizes
from lit_tidegsa.study.launch.sweep import Sweep
from lit_tidegsa.study.plan_view import PlanView
from lit_tidegsa.study.report import publish
from lit_tidegsa.study.spec import Study, is_ladder
from lit_tidegsa.study.stored.versions import OldRuns
from lit_tidegsa.tracking.outage import patiently
from lit_tidegsa.tracking.store import Store, uses_server
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import UserError


@dataclass(frozen=True)
class SweepOptions:
    workers: int | None = None
    """Runs at a time. With None, as many as the GPUs have room for, and one on a CPU."""
    retry_diverged: bool = False
    old_runs: OldRuns | None = None
    """What to do with stored runs that other code made. With None, they are refused."""


def sweep_here(sizes: list[Study], options: SweepOptions) -> int:
    """Do the runs that each size of a study lacks, and report on it. Returns the exit code."""
    plans = checked_plans(sizes)
    for warning in (warning for plan in plans for warning in PlanView(plan).warnings):
        log.warning(warning)
    if uses_server():
        patiently(lambda: Store().find_experiment(plans[0].study.spec.name), first_contact=True)
    stays = slurm.JOB_VARIABLE not in os.environ
    # Every size is checked and tokenised before the first is trained.
    sweeps = [Sweep(plan, options.workers, options.retry_diverged, options.old_runs, stays) for plan in plans]
    if is_ladder(sizes):
        warn_of_unlike_sizes(plans, sweeps[0].ledger.store)
    worst = 0
    for sweep in sweeps:
        code = sweep.run()
        if code > 1:
            return code
        worst = max(worst, code)
        if sweep.left_early:
            log.info("Other launchers have all the runs that are left, and the last of them will report")
        elif not is_ladder(sizes):
            patiently(functools.partial(publish.publish, [sweep.plan.written]))
    if is_ladder(sizes) and not sweeps[-1].left_early:
        patiently(functools.partial(publish.publish, sizes))
    if worst:
        log.error("some runs failed; run the same command to try those again")
    return worst


def submit_sweep(sizes: list[Study], options: SweepOptions, cluster_file: Path) -> list[str]:
    """Submit SLURM jobs that each run the sweep, unless every run is done. Returns the jobs' ids.

    The study is checked and tokenised here, so that a mistake does not wait in the queue, nor a GPU for a tokenizer.
    """
    plans = checked_plans(sizes)
    cluster, left = slurm.read_cluster(cluster_file), 0
    configs = [arm.config for plan in plans for arm in plan.arms.values()]
    with_gpus = "gres" in cluster.sbatch or any(key.startswith("gpus") for key in cluster.sbatch)
    if not with_gpus:  # Otherwise only SLURM knows how many a job gets.
        try:
            Machine(options.workers, configs, list(map(str, range(cluster.gpus))))
        except UserError as error:
            raise UserError(f"{cluster_file}, with gpus: {cluster.gpus}: {error}") from None
    with contextlib.closing(open_claims()) as claims:
        for plan in plans:
            ledger = Ledger(plan, claims, options.old_runs)
            if options.retry_diverged:  # Once, and not again at each requeue.
                ledger.set_aside_diverged()
            left += len(ledger.jobs.ready())
    if not left:
        log.info("Every run is done, so nothing was submitted. `tidegsa report` compares them")
        return []
    flags = [f"--workers={options.workers}"] if options.workers else []
    flags += [f"--size={study.size}" for study in sizes if study.size]
    return slurm.submit(cluster, plans[0].study.spec.name, ["sweep", str(sizes[0].path.absolute()), *flags])
