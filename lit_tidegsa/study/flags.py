"""The flags of `tidegsa sweep` that choose where it runs and what it redoes. `--help` imports this, so it is light."""

import argparse
from pathlib import Path


def add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--slurm", type=Path, metavar="CLUSTER.yaml", help="submit the sweep to SLURM, with the resources in this file"
    )
    parser.add_argument(
        "--retry-diverged", action="store_true", help="train anew the final runs that diverged; the report says so"
    )
