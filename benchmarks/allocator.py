"""A training step on the CPU with the settings that a sweep gives glibc's allocator, against its defaults.

glibc reads its settings when a process starts, so each side is a process of its own, and the sides take turns.
"""

import contextlib
import functools
import os
import subprocess
import sys

from benchmarks.recipes import step_of
from benchmarks.timing import hardware, measure, report
from lit_tidegsa.study.launch.forkserver import ALLOCATOR

SETTINGS = {"default": "", "ours": ALLOCATOR}
CONFIGS = ("tiny.yaml", "tide/sotu-k4.yaml", "gsa2/sotu.yaml")


def serve() -> None:
    """Takes one step of the config that each line of input names."""
    steps = {name: step_of(name, "modern") for name in CONFIGS}
    for line in sys.stdin:
        steps[line.strip()]()
        print(flush=True)


def step_in(child: subprocess.Popen, name: str) -> None:
    print(name, file=child.stdin, flush=True)
    if not child.stdout.readline():
        raise SystemExit("A child has ended")


def main() -> None:
    print(hardware())
    command = [sys.executable, "-m", "benchmarks.allocator", "serve"]
    start = functools.partial(subprocess.Popen, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with contextlib.ExitStack() as stack:
        children = {
            side: stack.enter_context(start(env=os.environ | {"GLIBC_TUNABLES": setting}))
            for side, setting in SETTINGS.items()
        }
        for name in CONFIGS:
            times = measure({side: functools.partial(step_in, one, name) for side, one in children.items()}, rounds=21)
            report(f"A step of {name}", times, "default", "ours")


if __name__ == "__main__":
    serve() if sys.argv[1:] else main()
