"""The memory that a run holds whatever its batch, and the refusal of a model that this machine cannot hold."""

import contextlib
import os
import re
import resource
from pathlib import Path
from typing import NamedTuple

import torch

from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.nn.decoder import Decoder
from lit_tidegsa.nn.roles import roles_of
from lit_tidegsa.train.speed import number_types
from lit_tidegsa.util.errors import UserError


class Held(NamedTuple):
    """Bytes on one rank."""

    weights: int
    gradients: int
    optimiser: int


def device_for(config: RunConfig) -> torch.device:
    """The kind of device that the run would get on this machine."""
    return torch.device("cuda" if torch.cuda.is_available() and config.trainer.accelerator != "cpu" else "cpu")


def device_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return max(torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count()))
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def ranks(config: RunConfig) -> int:
    available = torch.cuda.device_count() if device_for(config).type == "cuda" else 1
    return (config.trainer.device_count or available) * config.trainer.num_nodes


def held(config: RunConfig, params: int) -> Held:
    """Returns a lower bound on the bytes held. Unless sharded, TIDE's tables share at most one dense gradient."""
    arch, size = config.model.arch, number_types(config.trainer.precision_name)[0].itemsize
    moments = _moments(config, params)
    if config.trainer.strategy == "fsdp":
        return Held(*(size * numbers // ranks(config) for numbers in (params, params, moments)))
    spared = arch.tide.banks - (config.model.optim.table_rows == "all") if arch.tide.tables == "own" else 0
    gradients = params - max(spared, 0) * (arch.vocab_size or 1) * arch.bank_size
    return Held(size * params, size * gradients, size * moments)


def _moments(config: RunConfig, params: int) -> int:
    """The numbers that the optimiser keeps: two per parameter in AdamW, and one in Muon. A user's may keep none."""
    optim = config.model.optim
    if optim.name == "adamw":
        return 2 * params
    if not optim.adamw_has_tables:
        return 0
    with torch.device("meta"):
        model = Decoder(config.model.arch)
    matrices = sum(model.get_parameter(name).numel() for name, role in roles_of(model).items() if role == "matrix")
    return 2 * (params - matrices) + (matrices if optim.name == "muon" else 0)


def check_fits(config: RunConfig, params: int, training: bool) -> None:
    """Refuses a model that cannot fit. Activations are not counted, so one that passes may still run out of memory."""
    device, parts = device_for(config), held(config, params)
    need, what = (sum(parts), "weights, gradients and optimiser state") if training else (parts.weights, "weights")
    if device.type == "cuda":
        room, where = device_bytes(device), "the GPU has"
    else:
        room, where = _host_bytes(ranks(config) // config.trainer.num_nodes), "this machine gives a process"
    if need > room:
        raise UserError(
            f"a model of {params:,} parameters needs {need / 1e9:,.1f} GB per process for its {what}, and {where} "
            f"{room / 1e9:,.1f} GB. Make model.arch smaller, or shard it over more devices with trainer.strategy: fsdp"
        )


def _host_bytes(processes: int) -> int:
    room = device_bytes(torch.device("cpu"))
    with contextlib.suppress(OSError, ValueError):  # In a container, this is its own limit.
        room = min(room, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with contextlib.suppress(OSError):
        if swap := re.search(r"SwapTotal:\s*(\d+)", Path("/proc/meminfo").read_text()):
            room += 1024 * int(swap[1])
    caps = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min([room // processes, *(cap for cap in caps if cap != resource.RLIM_INFINITY)])
