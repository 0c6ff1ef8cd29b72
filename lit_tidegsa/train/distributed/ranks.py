"""Checks that all ranks of a run train the same thing, and makes sure that they end with it."""

import subprocess
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from lightning import Callback, Trainer

from lit_tidegsa.train.lightning_private import keep_process_group_at_exit, take_processes
from lit_tidegsa.train.run_logger import RunLogger
from lit_tidegsa.util.errors import UserError


class Agreement(Callback):
    """Stops a run whose ranks differ in settings, data or code, as they may when each machine has its own files."""

    def __init__(self, facts: Mapping[str, object], backend: str, logger: RunLogger) -> None:
        self.facts, self.backend, self.logger = dict(facts), backend, logger

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.world_size == 1:
            return
        everyone = [(self.facts, self.backend)] * trainer.world_size
        dist.all_gather_object(everyone, (self.facts, self.backend))
        first = everyone[0][0]
        for rank, (facts, _backend) in enumerate(everyone):
            if differences := [key for key in first | facts if facts.get(key) != first.get(key)]:
                key = differences[0]
                raise UserError(
                    f"{key} is {facts.get(key)!r} on rank {rank} and {first.get(key)!r} on rank 0. "
                    "Give every machine the same config, data, checkpoint and release"
                )
        for other in sorted({backend for _facts, backend in everyone} - {self.backend}):
            self.logger.add_to_tag("backend", other)


class Ranks(Callback):
    """Waits for the ranks that Lightning started, or kills them, when rank 0 ends."""

    def __init__(self) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self.take_over(trainer)

    def take_over(self, trainer: Trainer) -> None:
        """Watches the ranks in Lightning's place, which would kill this one before it has logged why another failed."""
        self.processes += take_processes(trainer)

    def killed(self) -> str:
        """Names each rank that a signal killed. This rank sees only that a collective failed."""
        codes = enumerate((process.poll() or 0 for process in self.processes), 1)
        return "".join(f"rank {rank} was killed by signal {-code}; " for rank, code in codes if code < 0)

    def finish(self, trainer: Trainer, crashed: bool) -> None:
        """Leaves the process group, which on NCCL is a collective, and only then waits for the other ranks."""
        self.take_over(trainer)
        if crashed:
            keep_process_group_at_exit()
        elif dist.is_initialized():
            dist.destroy_process_group()
        for process in self.processes:
            try:
                process.wait(0 if crashed else 60)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
