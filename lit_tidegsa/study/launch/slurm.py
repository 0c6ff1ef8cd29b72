"""`tidegsa sweep --slurm`: a few SLURM jobs, each of them a launcher that takes runs until none is left.

All of a job's state is in MLflow and in checkpoints, so a requeued job just runs the same command again.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lit_tidegsa.study.launch.claims import STORAGE_VARIABLE, database_url
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import SettingError, UserError
from lit_tidegsa.util.processes import PARENT_VARIABLE
from lit_tidegsa.util.schema import Section, bounded
from lit_tidegsa.util.yaml_io import read_yaml

JOB_VARIABLE = "TIDEGSA_SLURM_JOB"
"""Set for a launcher that a job started."""

_OURS = (
    "array",
    "chdir",
    "error",
    "export",
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "output",
    "signal",
    "no-requeue",
    "requeue",
)
_STOPPED = (128 + signal.SIGTERM, -signal.SIGTERM)
_SECONDS_FOR_SLURM = 600
_SHARE_FOR_SAVING = 0.9
"""The share of `save_seconds` spent on saving. The rest is for requeueing, which must happen before the time limit."""
_USERS_VARIABLES = re.compile(r"SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT)|SBATCH_(?!CPU_BIND|MEM_BIND).*")
"""How `sbatch` finds the cluster, and the user's defaults for it. They do not describe an allocation."""
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


@dataclass(frozen=True)
class Cluster(Section):
    """The file that `--slurm` names. The resources are those of one job, which has one node."""

    minutes: int = bounded(1440, least=2)
    jobs: int = bounded(1, least=1, most=1000)
    gpus: int = bounded(0, least=0)
    cpus: int = bounded(4, least=1)
    memory_gb: int | None = bounded(None, least=1)
    partition: str | None = None
    account: str | None = None
    save_seconds: int = bounded(120, least=10)
    """How long before its time limit a job is told to save and to queue again."""
    requeues: int = bounded(100, least=0)
    """The most times that a job queues again at its time limit. Requeues after pre-emption are not counted."""
    setup: tuple[str, ...] = ()
    """Shell commands that the job runs first."""
    sbatch: dict[str, str | int | bool] = field(default_factory=dict)
    """Any other options of sbatch, by their long names."""

    def check(self) -> None:
        if 2 * self.save_seconds > 60 * self.minutes:
            raise SettingError("save_seconds", "must be at most half of `minutes`, or the job would do little else")
        for key in self.sbatch:
            if not re.fullmatch("[a-z][a-z_-]*", key) or key.replace("_", "-") in _OURS:
                raise SettingError(f"sbatch.{key}", f"expected a long option of sbatch, and none of {', '.join(_OURS)}")
            if key == "time":
                raise SettingError("sbatch.time", "set `minutes` instead")
        texts = {"partition": self.partition, "account": self.account}
        for key, value in (texts | {f"sbatch.{key}": value for key, value in self.sbatch.items()}).items():
            if not str(value).isprintable():  # What follows a line break would be a command.
                raise SettingError(key, "must be one line of text")


def read_cluster(path: Path) -> Cluster:
    try:
        return Cluster.from_dict(read_yaml(path) or {})
    except SettingError as error:
        raise UserError(f"{path}: {error}") from None


class Launcher:
    """What a job runs. Its arguments reach it in submitit's pickle, so no shell ever reads them."""

    def __init__(self, folder: Path, arguments: list[str], save_seconds: int) -> None:
        self.folder, self.arguments, self.save_seconds = folder, arguments, save_seconds
        self._process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> None:
        # SLURM warns every process of the job by SIGUSR2. All but this one inherit an order to ignore it.
        self._process = subprocess.Popen(
            [sys.executable, "-m", "lit_tidegsa", *self.arguments],
            cwd=self.folder,
            env=os.environ | {JOB_VARIABLE: "1", PARENT_VARIABLE: str(os.getpid())},
            preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN),
        )
        while (code := self._process.poll()) is None:  # `wait` would hold a lock that `checkpoint` needs.
            time.sleep(0.2)
        if code in _STOPPED:
            if not _is_over():  # A job that left in its grace time might count as failed, and not be requeued.
                time.sleep(_SECONDS_FOR_SLURM)
            sys.exit(_STOPPED[0])
        if code:
            raise RuntimeError(f"the sweep ended with exit code {code}")

    def checkpoint(self) -> Any:
        """submitit calls this on SIGUSR2, and then requeues the job."""
        from submitit.helpers import DelayedSubmission

        if self._process is not None:
            self._process.terminate()
            deadline = time.monotonic() + _SHARE_FOR_SAVING * self.save_seconds
            with contextlib.suppress(ChildProcessError):
                while not os.waitpid(self._process.pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                    time.sleep(0.2)
        return DelayedSubmission(Launcher(self.folder, self.arguments, self.save_seconds))


def _is_over() -> bool:
    """Whether SLURM has already ended or requeued this job, and only waits for its processes to free the node."""
    from submitit import JobEnvironment

    command = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={JobEnvironment().job_id}"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.strip() == "COMPLETING"
    except (OSError, subprocess.TimeoutExpired):
        return False


def submit(cluster: Cluster, name: str, arguments: list[str]) -> list[str]:
    """Queues jobs that each run `tidegsa ARGUMENTS` in this folder, and returns their ids."""
    from lit_tidegsa.tracking.store import runs_folder

    try:
        import submitit
    except ImportError:
        raise UserError("--slurm needs submitit: install this package's `slurm` extra") from None
    folder = runs_folder() / "slurm"
    _check_place(cluster, folder)
    if submitit.SlurmExecutor.affinity() < 0:
        raise UserError("--slurm: there is no srun on the PATH; run this on a login node of the cluster")
    executor = submitit.SlurmExecutor(folder, max_num_timeout=cluster.requeues)
    options = {key: value for key, value in cluster.sbatch.items() if value is not False}
    executor.update_parameters(
        job_name="tidegsa-" + re.sub(r"[^A-Za-z0-9.]+", "-", name)[:60],
        time=cluster.minutes,
        ntasks_per_node=1,
        cpus_per_task=cluster.cpus,
        srun_args=[f"--cpus-per-task={cluster.cpus}"],  # Some releases of srun do not inherit it.
        gres=f"gpu:{cluster.gpus}" if cluster.gpus else None,
        mem=cluster.memory_gb and f"{cluster.memory_gb}G",
        partition=cluster.partition,
        account=cluster.account,
        signal_delay_s=cluster.save_seconds,
        setup=list(cluster.setup),
        stderr_to_stdout=True,
        additional_parameters={"requeue": True, **options},
    )
    launchers = [Launcher(Path.cwd(), arguments, cluster.save_seconds) for _ in range(cluster.jobs)]
    try:
        with _outside_any_allocation():
            jobs = executor.submit_array(launchers)
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"SLURM refused the jobs: {str(error).strip()}") from None
    ids = [job.job_id for job in jobs]
    array = ids[0].partition("_")[0]
    log.info(f"Submitted. The logs go to {folder}. `tidegsa status` follows the runs, and `scancel {array}` stops them")
    return ids


@contextlib.contextmanager
def _outside_any_allocation() -> Iterator[None]:
    """Hides the variables of the allocation that this process may be in, which the new jobs would take as their own."""
    from submitit.helpers import clean_env

    kept = {name: value for name, value in os.environ.items() if _USERS_VARIABLES.fullmatch(name)}
    with clean_env(_GPU_VARIABLES if "SLURM_JOB_ID" in os.environ else ()):
        os.environ.update(kept)
        yield


def _check_place(cluster: Cluster, folder: Path) -> None:
    if not str(folder).isprintable() or re.search(r"\\|%[%\dA-Za-z]", str(folder)):
        raise UserError(f"SLURM would read {str(folder)!r} as a pattern for file names; work in another folder")
    from lit_tidegsa.tracking.store import uses_server

    if cluster.jobs > 1 and not (database_url() and uses_server()):
        raise UserError(
            f"jobs: {cluster.jobs} jobs may be on several nodes, which cannot safely share SQLite or lock files. Set "
            f"MLFLOW_TRACKING_URI to an MLflow server and {STORAGE_VARIABLE} to a PostgreSQL database, or use one job"
        )
