"""The launcher's end of the fork server: starting child processes, signalling them, and hearing how they ended."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

from lit_tidegsa.study.launch import forkserver
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import UserError


@dataclass(eq=False)
class Child:
    pid: int
    log_path: Path
    code: int | None = None
    """As in `subprocess`: None while it runs, and negative for a signal."""
    ended_at: float = 0.0


class Children:
    """Runs commands as children of a fork server. No child outlives `close`, or this process.

    The server is started when it is first needed, and again if it dies.
    """

    def __init__(self) -> None:
        self._server: Connection | None = None
        self._running: dict[int, Child] = {}
        self._told = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, command: list[str], environment: dict[str, str], log_path: Path) -> Child:
        """Starts `python -m COMMAND` in this folder, and in a session of its own so that Ctrl-C does not reach it."""
        for _ in range(3):
            if self._server is None:
                self._server, self._reap = self._start_server()
            try:
                self._server.send(("start", command, environment, str(Path.cwd()), str(log_path)))
                while (message := self._server.recv())[0] == "ended":
                    self._note_end(*message[1:])
            except (EOFError, ConnectionError):
                self.close()
                continue
            _, pid, unsafe = message
            if unsafe and not self._told:
                log.info(f"Each run imports the libraries anew, because {unsafe}")
                self._told = True
            self._running[pid] = Child(pid, log_path)
            return self._running[pid]
        raise UserError(f"the process that starts the runs keeps dying; try {forkserver.FORK_VARIABLE}=0")

    def signal(self, child: Child, number: int) -> None:
        if child.code is None and self._server is not None:
            with contextlib.suppress(ConnectionError):  # `wait` will find that the server is gone.
                self._server.send(("signal", child.pid, number))

    def wait(self, seconds: float) -> None:
        """Waits until a child ends or `seconds` pass. A child's `code` is only set here, in `start` and in `close`."""
        if self._server is None:
            time.sleep(seconds)
            return
        try:
            while self._server.poll(seconds):
                self._note_end(*self._server.recv()[1:])
                seconds = 0
        except (EOFError, ConnectionError):
            self.close()

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
            self._server = None
            self._reap()
        for pid in list(self._running):
            forkserver.kill_group(pid)  # In case the server was killed, and so could not.
            self._note_end(pid, -signal.SIGKILL)

    def _note_end(self, pid: int, code: int) -> None:
        child = self._running.pop(pid)
        child.code, child.ended_at = code, time.monotonic()

    def _start_server(self) -> tuple[Connection, Callable[[], object]]:
        """Returns the connection to a new server, and a function that waits for the server to end."""
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", forkserver.__name__, str(theirs.fileno())],
                env={"GLIBC_TUNABLES": forkserver.ALLOCATOR, **os.environ, **forkserver.IMPORT_ENVIRONMENT},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return ours, process.wait
