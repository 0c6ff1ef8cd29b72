"""The fork server."""

import json
import os
import platform
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from lit_tidegsa.study.launch import forkserver
from lit_tidegsa.study.launch.children import Children

FACTS = """
import atexit, json, os, sys
torch = sys.modules.get("torch")
ours = sorted(name for name in sys.modules if name.startswith("lit_tidegsa.") and "study" not in name)
facts = [sys.argv[1:], os.environ.get("MINE"), "OPENBLAS_NUM_THREADS" in os.environ, os.getcwd(), ours]
atexit.register(print, json.dumps([facts, torch and torch.get_num_threads()]))
sys.exit(7)
"""
SLEEPER = """
import subprocess, sys, time
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid, flush=True)
time.sleep(600)
"""


def finish(children, child):
    while child.code is None:
        children.wait(1)
    return child.code, child.log_path.read_text()


@pytest.fixture
def fresh(monkeypatch):
    monkeypatch.setenv("TIDEGSA_FORK", "0")
    with Children() as children:
        yield children


@pytest.mark.parametrize("kind", ["server", "fresh"])
def test_a_child_has_its_own_arguments_environment_folder_log_and_code(request, project, kind):
    children = request.getfixturevalue(kind)
    project.write("facts.py", FACTS)
    environment = {key: value for key, value in os.environ.items() if key != "OPENBLAS_NUM_THREADS"}
    child = children.start(
        ["facts", "a b", "$x"], environment | {"MINE": "é", "OMP_NUM_THREADS": "2"}, project.folder / "log"
    )
    code, output = finish(children, child)
    threads = 2 if kind == "server" and sys.platform == "linux" else None
    assert (code, json.loads(output)) == (7, [[["a b", "$x"], "é", False, str(project.folder), []], threads])

    project.write("facts.py", "raise ValueError('edited')")
    code, output = finish(children, children.start(["facts"], environment, project.folder / "log-2"))
    assert code == 1 and output.endswith("ValueError: edited\n")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_a_forked_run_keeps_the_memory_that_it_frees(project, server):
    """Without the settings, glibc hands so large a block back to the kernel at once."""
    script = """
import psutil
before = psutil.Process().memory_info().rss
blocks = [b"x" * (20_000_000 + number) for number in range(10)]
del blocks
print(psutil.Process().memory_info().rss - before)
"""
    project.write("freeing.py", script)
    code, kept = finish(server, server.start(["freeing"], dict(os.environ), project.folder / "log"))
    plain = subprocess.run([sys.executable, "freeing.py"], capture_output=True, check=True).stdout
    assert code == 0 and int(plain) < 50e6 and int(kept) > 150e6


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_a_forked_run_finds_its_libraries_imported(project, server):
    script = """
import sys
before = set(sys.modules)
from lit_tidegsa.cli import main
main(["fit", "--config", "tiny.yaml"])
print(*(name for name in set(sys.modules) - before if not name.startswith("lit_tidegsa")), file=open("new", "w"))
"""
    project.write("counting.py", script)
    assert finish(server, server.start(["counting"], dict(os.environ), project.folder / "log"))[0] == 0
    new = (project.folder / "new").read_text().split()
    assert len(new) < 100, sorted(new)  # Of over 5,000.


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_a_thread_or_cuda_rules_out_a_fork(monkeypatch):
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    found = forkserver.hazard()
    done.set()
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    assert "thread" in found and "CUDA" in forkserver.hazard()


def test_a_child_starts_whatever_the_path_of_the_temporary_folder(project, fresh, monkeypatch):
    """A socket's path holds about 100 bytes, and a cluster's scratch folder can be longer."""
    (scratch := project.folder / ("x" * 120)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    project.write("hello.py", "print('hello')")
    assert finish(fresh, fresh.start(["hello"], dict(os.environ), project.folder / "log")) == (0, "hello\n")


@pytest.mark.parametrize("victim", ["child", "server", "launcher"])
def test_what_a_child_started_goes_with_it(project, fresh, victim):
    project.write("sleeper.py", SLEEPER)
    child = fresh.start(["sleeper"], dict(os.environ), project.folder / "log")
    while not (line := child.log_path.read_text() if child.log_path.exists() else ""):
        fresh.wait(0.05)
    grandchild = psutil.Process(int(line))
    if victim == "child":
        fresh.signal(child, signal.SIGKILL)
    elif victim == "server":
        psutil.Process(child.pid).parent().kill()
    else:
        fresh.close()
    assert finish(fresh, child)[0] == -signal.SIGKILL
    psutil.wait_procs([grandchild], timeout=2)
    assert not grandchild.is_running() or grandchild.status() == psutil.STATUS_ZOMBIE

    again = fresh.start(["sleeper"], dict(os.environ), project.folder / "log")
    fresh.signal(again, signal.SIGTERM)
    assert finish(fresh, again)[0] == -signal.SIGTERM
