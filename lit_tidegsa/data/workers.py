"""Runs tasks in worker processes, and gives their results in the order of the tasks."""

import collections
import functools
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

import loky

from lit_tidegsa.util.console import log, show_messages
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.processes import PARENT_VARIABLE, die_with_parent

S = TypeVar("S")
T = TypeVar("T")
R = TypeVar("R")

WORKERS_VARIABLE = "TIDEGSA_WORKERS"
_QUEUED_PER_WORKER = 4
_shared: Any = None


class WorkerLostError(UserError):
    """A worker was killed. What the workers had finished is kept."""

    exit_code = 1


def worker_count(tasks: int) -> int:
    """How many processes to use: one per core unless the user chose a number, and at most one per task."""
    chosen = os.environ.get(WORKERS_VARIABLE, "").strip()
    if chosen and not (chosen.isdecimal() and int(chosen)):
        raise UserError(f"{WORKERS_VARIABLE} must be a whole number from 1 up, got {chosen!r}")
    if tasks <= 1 or multiprocessing.current_process().daemon:  # A daemon may start no process.
        return 1
    return min(tasks, int(chosen or loky.cpu_count()))


def in_order(
    function: Callable[[S, T], R], shared: S, tasks: Iterable[T], workers: int
) -> Generator[Callable[[], R], None, None]:
    """For each task, yields a call that waits for `function(shared, task)`. Closing the generator kills the workers.

    One worker is this process. Others come from loky, which unlike `multiprocessing` does not run the user's script
    again in each of them.
    """
    if workers == 1:
        yield from (functools.partial(function, shared, task) for task in tasks)
        return
    threads = os.environ.get("RAYON_NUM_THREADS") or str(-(-loky.cpu_count() // workers))
    environment = {PARENT_VARIABLE: str(os.getpid()), "RAYON_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1"}
    # loky replaces a worker whose memory has grown, which loses no task.
    warnings.filterwarnings("ignore", category=UserWarning, module="loky")
    pool = loky.ProcessPoolExecutor(
        workers, initializer=_start, initargs=(shared, log.getEffectiveLevel()), env=environment
    )
    queued: collections.deque[Callable[[], R]] = collections.deque()
    try:
        for task in tasks:
            queued.append(functools.partial(_unless_lost, _unless_lost(pool.submit, _run, function, task).result))
            if len(queued) >= _QUEUED_PER_WORKER * workers:
                yield queued.popleft()
        yield from queued
    finally:
        pool.shutdown(kill_workers=True)


def _unless_lost(call: Callable[..., R], *arguments: Any) -> R:
    try:
        return call(*arguments)
    except loky.process_executor.TerminatedWorkerError:
        raise WorkerLostError(
            "a worker process was killed, perhaps for lack of memory. Run the command again to resume, "
            f"with {WORKERS_VARIABLE} set to fewer processes"
        ) from None


def _start(shared: Any, log_level: int) -> None:
    global _shared
    _shared = shared
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends its workers.
    die_with_parent()
    show_messages(log_level)


def _run(function: Callable[[Any, T], R], task: T) -> R:
    return function(_shared, task)
