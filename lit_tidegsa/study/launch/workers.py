"""The processes that do one job: starting its ranks, watching them, and saying why they failed."""

import contextlib
import dataclasses
import json
import re
import signal
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from lit_tidegsa.config.identity import expectation, settings_key
from lit_tidegsa.study.jobs import Job
from lit_tidegsa.study.launch.children import Child, Children
from lit_tidegsa.study.launch.claims import STORAGE_VARIABLE
from lit_tidegsa.study.launch.forkserver import SERVER_PID, STACK_SIGNAL
from lit_tidegsa.study.launch.machine import Share
from lit_tidegsa.study.measure.plan import Measurement
from lit_tidegsa.tracking.store import last_checkpoint, run_folder
from lit_tidegsa.util.exits import FAILURE_VARIABLE, Failure
from lit_tidegsa.util.processes import EXPECTED_VARIABLE, PARENT_VARIABLE, RUN_VARIABLE
from lit_tidegsa.util.redaction import redacted, without_secrets
from lit_tidegsa.util.yaml_io import dump_yaml

_GRACE_SECONDS = 30.0
"""How long the other ranks may go on after one has failed, or after rank 0 has ended."""
_STACK_SECONDS = 1.0
_TAIL_BYTES = 8000


class Worker:
    """The training of one MLflow run, or one measurement on it, with a process for each rank."""

    def __init__(self, job: Job, run_id: str, share: Share, children: Children) -> None:
        self.job, self.run_id, self.share, self._children = job, run_id, share, children
        self.folder = run_folder(run_id)
        self.ranks: list[Child] = []
        self.measurement: Measurement | None = None
        self.was_stopped = False
        self._log_starts: dict[Path, int] = {}
        self._failures: dict[Child, Failure | None] = {}
        self._killed: list[Child] = []
        self._oom_kills = _oom_kills()
        self._written: object = None
        self._written_at = time.monotonic()
        self._hung_minutes: float | None = None
        self._private: tempfile.TemporaryDirectory[str] | None = None

    def _start(self, command: list[str], log_name: str, ranks: int, variables: Mapping[str, str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for rank in range(ranks):
            path = self.folder / (f"{log_name}.rank{rank}.log" if rank else f"{log_name}.log")
            path.touch()
            self._log_starts[path] = path.stat().st_size
            Failure.reserve(_failure_note(path))
            environment = self.share.environment(rank, ranks) | dict(variables) | {PARENT_VARIABLE: SERVER_PID}
            environment[FAILURE_VARIABLE] = str(_failure_note(path).absolute())
            environment.pop(STORAGE_VARIABLE, None)
            self.ranks.append(self._children.start(command, environment, path))
        self._written_at = time.monotonic()

    def train(self, fingerprint: str | None) -> None:
        """Start `lightning fit` on the job's resolved config, from its checkpoint if it has one."""
        config, path = self.job.config, self.folder / "config.yaml"
        self.folder.mkdir(parents=True, exist_ok=True)
        path.write_text(dump_yaml(shown := redacted(config.to_dict())), encoding="utf-8")
        if shown != config.to_dict():  # People copy and share `mlruns`, so a config with secrets stays outside it.
            self._private = tempfile.TemporaryDirectory(prefix="tidegsa-")
            (path := Path(self._private.name, path.name)).write_text(dump_yaml(config.to_dict()), encoding="utf-8")
        arguments = ["lit_tidegsa", "fit", "--config", str(path)]
        if last_checkpoint(self.run_id).exists():
            arguments += ["--ckpt_path", str(last_checkpoint(self.run_id))]
        variables = {
            RUN_VARIABLE: self.run_id,
            EXPECTED_VARIABLE: expectation(settings_key(config, self.job.arm.code), fingerprint),
        }
        self._start(arguments, "output", self.share.ranks, variables)

    def measure(self, measurement: Measurement, key: str) -> None:
        """Start the process that takes a measurement on the finished run."""
        self.measurement = measurement
        command = ["lit_tidegsa.study.measure.worker", self.run_id, json.dumps(dataclasses.asdict(measurement)), key]
        # The study file itself names these mixers, so the user trusts their code.
        trust_code = bool(self.job.arm.config.model.arch.imported_parts)
        self._start([*command, json.dumps(trust_code)], "measure", 1, {})

    @property
    def ended(self) -> bool:
        return all(rank.code is not None for rank in self.ranks)

    @property
    def code(self) -> int | None:
        return self.ranks[0].code

    @property
    def filled_the_disk(self) -> bool:
        failure = self._failure(self.ranks[0])
        return failure is not None and failure.kind == "full disk"

    def clean_up(self) -> None:
        """Remove the files that only the processes needed. `cause` and `filled_the_disk` stay as they are."""
        for rank in self.ranks:
            self._failure(rank)
            with contextlib.suppress(OSError):
                _failure_note(rank.log_path).unlink()
        if self._private is not None:
            self._private.cleanup()

    def stop(self) -> None:
        """Ask rank 0 to stop. It tells the other ranks, and saves a checkpoint."""
        self.was_stopped = True
        self._children.signal(self.ranks[0], signal.SIGTERM)

    def watch(self, hang_minutes: float | None) -> None:
        """Kill ranks that wait for one that is gone, and all of them once they have written nothing for too long.

        A measurement may write nothing until it ends, so it has no such limit.
        """
        now, first = time.monotonic(), self.ranks[0]
        gone = [rank for rank in self.ranks if _failed(rank) or (rank is first and rank.code is not None)]
        if _failed(first) or any(now - rank.ended_at > _GRACE_SECONDS for rank in gone):
            self._kill()
        if (written := self._files()) != self._written:
            self._written, self._written_at = written, now
        elif hang_minutes and not self.measurement and now - self._written_at > 60 * hang_minutes and not self.ended:
            self._hung_minutes = hang_minutes
            for rank in self.ranks:  # Each writes its stack to its log.
                self._children.signal(rank, STACK_SIGNAL)
            time.sleep(_STACK_SECONDS)
            self._kill()

    @property
    def culprit(self) -> Child:
        """The rank that failed first. The others then fail too, in a collective."""
        failed = [rank for rank in self.ranks if _failed(rank) and rank not in self._killed]
        return min(failed, key=lambda rank: ((rank.code or 0) > 0, rank.ended_at), default=self.ranks[0])

    @property
    def knows_better(self) -> bool:
        """Whether `cause` says more than rank 0 could record itself."""
        return self._hung_minutes is not None or self.culprit is not self.ranks[0]

    @property
    def cause(self) -> str:
        """A sentence that says why the job failed."""
        if self._hung_minutes is not None:
            return f"hung: it wrote nothing for {self._hung_minutes:g} minutes (hang_minutes), and was killed"
        rank = self.culprit
        code, who = rank.code or 0, f"rank {self.ranks.index(rank)}: " if len(self.ranks) > 1 else ""
        if code == -signal.SIGKILL and _oom_kills() > self._oom_kills:
            return f"{who}out of memory: killed by SIGKILL, as the kernel was killing processes to free memory"
        if code < 0:
            return f"{who}killed by signal {-code}"
        failure = self._failure(rank)
        if failure and failure.kind != "crashed":
            return who + failure.message
        return f"{who}exit code {code}: {failure.message if failure else self._last_output(rank)}"

    def _failure(self, rank: Child) -> Failure | None:
        """Returns the error that a rank noted as it ended, if it has ended and noted one."""
        if rank.code is not None and rank not in self._failures:
            self._failures[rank] = Failure.read(_failure_note(rank.log_path))
        return self._failures.get(rank)

    def _last_output(self, rank: Child) -> str:
        """Returns a rank's last line, to quote when it could leave no note, as after an exit in native code."""
        with rank.log_path.open("rb") as file:
            file.seek(max(self._log_starts[rank.log_path], rank.log_path.stat().st_size - _TAIL_BYTES))
            return without_secrets(file.read().decode(errors="replace").strip()).rpartition("\n")[2]

    def _kill(self) -> None:
        for rank in self.ranks:
            if rank.code is None:
                self._killed.append(rank)
                self._children.signal(rank, signal.SIGKILL)

    def _files(self) -> object:
        """Returns a snapshot of the run's folder. A live run changes its metrics, checkpoint or output."""
        with contextlib.suppress(OSError):
            return {path.name: (status := path.stat()).st_mtime_ns + status.st_size for path in self.folder.iterdir()}
        return None


def _failure_note(log_path: Path) -> Path:
    return log_path.with_suffix(".failure.json")


def _failed(rank: Child) -> bool:
    """Whether a rank was killed or ended in an error. Ranks that stop or diverge have other exit codes."""
    return rank.code is not None and (rank.code < 0 or rank.code in (1, 2))


def _oom_kills() -> int:
    """How many processes Linux has killed for want of memory, on the machine or in a control group."""
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
