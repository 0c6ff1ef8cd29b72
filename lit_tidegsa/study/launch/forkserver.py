"""A process that imports the large libraries once, and forks a child for each command that a launcher sends it.

It never imports this package's own modules. Each child does, so it runs the code that is on disk when it starts, which
is the code that its run records. When the launcher ends, however that happens, the server kills every child.

`multiprocessing`'s fork server does not fit. It stays for as long as any child does, and runs the launcher's main
script again in each. It also listens on a socket in the temporary folder, so no child can start if that folder has a
long path or is cleaned during a sweep.
"""

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import runpy
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

FORK_VARIABLE = "TIDEGSA_FORK"
"""0 starts every child as a fresh interpreter."""
SERVER_PID = "<server>"
"""A placeholder among the values of a child's environment, which the server replaces with its process id."""
IMPORT_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "MLFLOW_DISABLE_TELEMETRY": os.environ.get("MLFLOW_DISABLE_TELEMETRY", "true"),
}
"""These variables keep the imports from starting a thread or the CUDA driver. No child inherits them."""
ALLOCATOR = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=0x2000000:glibc.malloc.trim_threshold=0x20000000"
"""The server's `GLIBC_TUNABLES`, which hold in its forks: use huge pages, and keep up to 512 MB of freed memory.

Otherwise every step on a CPU has the kernel clear fresh pages for its tensors. No result depends on them.
"""

_LIBRARIES = (
    "torch._dynamo",
    "torch.profiler._memory_profiler",
    "torch.utils.serialization",
    "lightning.pytorch.cli",
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.store.model_registry.sqlalchemy_store",
    "alembic.config",
    "sqlalchemy.dialects.sqlite",
    "filelock",
    "pyarrow",
    "rich.progress",
    "tokenizers",
)
_POLL_SECONDS = 0.02
STACK_SIGNAL = signal.SIGURG
"""Makes a forked child write its Python stack to its log. Any other process ignores it."""
_WARNINGS = [one for one in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP) if signal.getsignal(one) != signal.SIG_IGN]
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, *_WARNINGS)
_PR_SET_PDEATHSIG = 1


def load_libraries() -> str:
    """Imports what a run needs. Returns the reason why a fork would then be unsafe, or an empty string."""
    if os.environ.get(FORK_VARIABLE) == "0":
        return f"{FORK_VARIABLE} is 0"
    if sys.platform != "linux":
        return "this is not Linux"
    gc.disable()  # Imports leave little garbage, and searching for it would take a fifth of their time.
    for name in _LIBRARIES:
        with contextlib.suppress(Exception):  # A child that needs it will import it, and show the error in its log.
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    return hazard()


def hazard() -> str:
    """Returns the reason why this process cannot safely fork, or an empty string.

    A fork copies only the calling thread, and CUDA does not work in the copy. The CUDA driver starts threads, so it is
    noticed even if torch did not load it.
    """
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return "an import started CUDA"
    return "an import started a thread" if len(list(Path("/proc/self/task").iterdir())) > 1 else ""


def serve(launcher: Connection, unsafe: str) -> None:
    """Starts and signals children until the launcher's connection closes, and then kills those that are left.

    It receives ("start", command, environment, folder, log) and ("signal", pid, number).
    It sends ("started", pid, unsafe) and ("ended", pid, exit code).
    """
    children: set[int] = set()
    try:
        while True:
            if launcher.poll(_POLL_SECONDS if children else None):
                match launcher.recv():
                    case ("start", *request):
                        children.add(pid := _fork(launcher, bool(unsafe), *request))
                        launcher.send(("started", pid, unsafe))
                    case ("signal", pid, number) if pid in children:
                        os.kill(pid, number)
            for pid in list(children):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    children.remove(pid)
                    kill_group(pid)
                    launcher.send(("ended", pid, os.waitstatus_to_exitcode(status)))
    except (EOFError, ConnectionError):
        pass
    finally:
        for pid in children:
            os.kill(pid, signal.SIGKILL)  # It may not have made its group yet.
            kill_group(pid)
            os.waitpid(pid, 0)


def kill_group(pid: int) -> None:
    """Kills a child and every process that it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _die_with_parent(on: bool) -> None:
    """Asks Linux to kill this process when its parent ends. That works even if this one is hung or suspended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL if on else 0))


def _fork(
    launcher: Connection, fresh: bool, command: list[str], environment: dict[str, str], folder: str, log: str
) -> int:
    """Starts a child and returns its process id. A `fresh` child replaces itself with a new interpreter."""
    server = os.getpid()
    # The signals are blocked until the child has stopped ignoring them, or a request to stop could be lost.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    if pid := os.fork():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        return pid
    try:
        launcher.close()
        os.setsid()
        _die_with_parent(True)
        if os.getppid() == server:
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            for stream in (1, 2):
                os.dup2(output, stream)
            os.chdir(folder)
            environment = {key: str(server) if value == SERVER_PID else value for key, value in environment.items()}
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
            if fresh:
                os.execve(sys.executable, [sys.executable, "-m", *command], environment)
            _become(command, environment)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _become(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Runs the command as `python -m COMMAND` would, but skips the seconds that unloading the libraries takes."""
    os.environ.clear()
    os.environ.update(environment)
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd())
    importlib.invalidate_caches()
    sys.argv = list(command)
    faulthandler.register(STACK_SIGNAL)
    if (torch := sys.modules.get("torch")) and environment.get("OMP_NUM_THREADS", "").isdecimal():
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    code = 0
    try:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    except SystemExit as exit:
        if isinstance(exit.code, str):
            print(exit.code, file=sys.stderr)
        code = exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except BaseException:
        traceback.print_exc()
        code = 1
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def main(launcher: Connection) -> None:
    """Imports the libraries, and serves the launcher until it ends."""
    # A scheduler signals every process of a job. The server must survive that, so that its children have time to save.
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # During the imports the server dies with the launcher. Later it must outlive it, to kill the children's groups.
    _die_with_parent(True)
    unsafe = load_libraries()
    _die_with_parent(False)
    serve(launcher, unsafe)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
    os._exit(0)
