"""`tidegsa init`."""

import argparse
from pathlib import Path

from lit_tidegsa.util.console import log
from lit_tidegsa.util.shipped import copy_shipped


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="the folder to write into; by default the current one",
    )


def run(options: argparse.Namespace) -> int:
    written = copy_shipped(options.folder)
    log.info(f"Wrote {written} files to {options.folder.absolute()}. There, try: tidegsa sweep sweeps/quickstart.yaml")
    return 0
