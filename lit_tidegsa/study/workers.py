"""Running one job in its own process, with its share of the cores or GPUs."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import filelock
import torch

from lit_tidegsa.errors import UserError
from lit_tidegsa.study.jobs import Job
from lit_tidegsa.train.config import RunConfig
from lit_tidegsa.train.identity import settings_key
from lit_tidegsa.train.processes import EXPECTED_VARIABLE, PARENT_VARIABLE, RUN_VARIABLE
from lit_tidegsa.train.tracking import last_checkpoint, named_lock, run_folder
from lit_tidegsa.yaml_io import dump_yaml

_INHERITED_RANK = ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Share:
    """One worker's part of the machine."""

    cores: int
    gpus: tuple[str, ...]

    def environment(self, config: RunConfig) -> dict[str, str]:
        on_gpu = self.gpus and config.trainer.accelerator != "cpu"
        ranks = config.trainer.device_count or (len(self.gpus) if on_gpu else 1)
        asked = os.environ.get("OMP_NUM_THREADS", "")
        threads = str(max(1, min(self.cores // ranks, int(asked) if asked.isdecimal() else self.cores)))
        environment = {key: value for key, value in os.environ.items() if key not in _INHERITED_RANK}
        environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), threads)
        if self.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self.gpus)
        if "SLURM_NTASKS" in environment:  # Otherwise Lightning waits for srun to start the other ranks.
            environment["SLURM_JOB_NAME"] = "interactive"
        return environment


def visible_gpus() -> list[str]:
    count, chosen = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in chosen.split(",")][:count] if chosen else list(map(str, range(count)))


def share_out(workers: int, configs: list[RunConfig], gpus: list[str]) -> list[Share]:
    """Equal shares, each enough for any of `configs`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    each = len(gpus) // workers
    for trainer in (config.trainer for config in configs):
        on_gpu = trainer.accelerator in ("gpu", "cuda") or (trainer.accelerator == "auto" and gpus)
        if trainer.num_nodes > 1:
            raise UserError("trainer.num_nodes: a sweep runs on one machine; set it to 1")
        if isinstance(trainer.devices, tuple) or "," in str(trainer.devices):
            raise UserError("trainer.devices: in a sweep, give a count, and choose the GPUs by CUDA_VISIBLE_DEVICES")
        if on_gpu and each < (trainer.device_count or 1):
            raise UserError(
                f"{workers} workers with {trainer.device_count or 1} GPUs each need more than the {len(gpus)} here; "
                "lower --workers or trainer.devices, or set trainer.accelerator to cpu"
            )
    return [Share(max(1, cores // workers), tuple(gpus[index * each : (index + 1) * each])) for index in range(workers)]


def claim(job: Job, experiment_id: str) -> filelock.BaseFileLock | None:
    """The job's lock, or None if another sweep holds it."""
    lock = named_lock(f"{experiment_id}-{job.key}")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        return None
    return lock


class Worker:
    """`lightning fit` on a job's resolved config, from its checkpoint if it has one."""

    def __init__(
        self, job: Job, run_id: str, fingerprint: str | None, share: Share, lock: filelock.BaseFileLock
    ) -> None:
        self.job, self.run_id, self.share, self.lock = job, run_id, share, lock
        self.pruned_at: int | None = None
        folder, config = run_folder(run_id), job.config
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.yaml").write_text(dump_yaml(config.to_dict()), encoding="utf-8")
        command = [sys.executable, "-m", "lit_tidegsa", "fit", "--config", str(folder / "config.yaml")]
        if last_checkpoint(run_id).exists():
            command += ["--ckpt_path", str(last_checkpoint(run_id))]
        environment = share.environment(config) | {RUN_VARIABLE: run_id, PARENT_VARIABLE: str(os.getpid())}
        environment[EXPECTED_VARIABLE] = f"{settings_key(config)} {fingerprint}"
        with self.log_path.open("ab") as output:
            # In its own session, Ctrl-C reaches it only through the sweep.
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )

    @property
    def log_path(self) -> Path:
        return run_folder(self.run_id) / "output.log"

    def last_words(self, lines: int = 1) -> str:
        return "\n".join(self.log_path.read_text(errors="replace").strip().splitlines()[-lines:])
