"""`tidegsa sweep`."""

import argparse
from pathlib import Path

from lit_tidegsa.cli.arguments import add_study, positive, read_sizes
from lit_tidegsa.util.processes import die_with_parent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_study(parser)
    parser.add_argument(
        "--workers",
        type=positive,
        metavar="N",
        help="how many runs train at once, sharing the cores or GPUs; by default one small run per GPU, or 1 on a CPU",
    )
    parser.add_argument(
        "--slurm", type=Path, metavar="CLUSTER.yaml", help="submit the sweep to SLURM, with the resources in this file"
    )
    parser.add_argument(
        "--retry-diverged", action="store_true", help="retrain the final runs that diverged; the report notes this"
    )
    old_runs = parser.add_mutually_exclusive_group()
    for flag, choice, meaning in (
        ("--retrain", "retrain", "retrain stored runs from another version of the code or of the defaults"),
        ("--keep-old-runs", "keep", "accept stored runs from another version of the code; the report notes this"),
    ):
        old_runs.add_argument(flag, dest="old_runs", action="store_const", const=choice, help=meaning)


def run(options: argparse.Namespace) -> int:
    die_with_parent()

    from lit_tidegsa.study.launch.start import SweepOptions, submit_sweep, sweep_here

    sizes, how = read_sizes(options), SweepOptions(options.workers, options.retry_diverged, options.old_runs)
    if not options.slurm:
        return sweep_here(sizes, how)
    for job in submit_sweep(sizes, how, options.slurm):
        print(job)
    return 0
