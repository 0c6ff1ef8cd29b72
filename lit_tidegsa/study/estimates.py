"""Rough needs of a run, before it starts: memory a device, and time."""

import math
import os
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from lit_tidegsa.console import log
from lit_tidegsa.nn.config import ArchConfig
from lit_tidegsa.nn.decoder import Block, Decoder
from lit_tidegsa.nn.init import initialise
from lit_tidegsa.study.plan import Arm
from lit_tidegsa.train.config import RunConfig
from lit_tidegsa.train.optimiser import adamw

_PROBE_TOKENS = 16
_WEIGHT_TYPES = {"bf16-true": torch.bfloat16, "64-true": torch.float64}
_AUTOCAST_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


@dataclass(frozen=True)
class Memory:
    """Bytes on one device."""

    weights: int
    gradients: int
    optimiser: int
    activations: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimiser + self.activations


def device_for(config: RunConfig) -> torch.device:
    """The kind of device that the run would get on this machine."""
    return torch.device("cuda" if torch.cuda.is_available() and config.trainer.accelerator != "cpu" else "cpu")


def device_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(0).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def ranks(config: RunConfig) -> int:
    available = torch.cuda.device_count() if device_for(config).type == "cuda" else 1
    return (config.trainer.device_count or available) * config.trainer.num_nodes


def memory(arm: Arm) -> Memory:
    """Under DDP every rank holds all the weights, their gradients twice (once in its buckets), and Adam's moments.

    `devices: auto` counts as DDP, because a plan is often made on another machine than the one that trains.
    """
    config, precision = arm.config, arm.config.trainer.precision_name
    stored = _WEIGHT_TYPES.get(precision, torch.float32)
    computed = _AUTOCAST_TYPES.get(precision, stored)
    weights = int(arm.costs["params"]) * stored.itemsize
    cast = int(arm.costs["matrix_params"]) * computed.itemsize if computed != stored else 0
    tokens = micro_batch(config) * config.data.seq_len
    activations = tokens * activation_bytes(config.model.arch, computed) + cast
    alone = config.trainer.device_count == config.trainer.num_nodes == 1
    return Memory(weights, weights * (1 if alone else 2), 2 * weights, activations)


def activation_bytes(arch: ArchConfig, dtype: torch.dtype) -> int:
    """What one token keeps for the backward pass: traced on a meta-device layer of each kind, plus the logits."""
    with torch.device("meta"):
        model = Decoder(arch).to(dtype)
        h = torch.empty(1, _PROBE_TOKENS, arch.d_model, dtype=dtype, requires_grad=True)
        banks = torch.empty(1, _PROBE_TOKENS, arch.tide.banks, arch.bank_size, dtype=dtype, requires_grad=True)
    kinds: dict[tuple[int, bool], int] = {}
    total = 0
    for index, layer in enumerate(model.layers):
        assert isinstance(layer, Block)
        kind = (index % len(arch.mixers), layer.tide is None)
        if kind not in kinds:
            kinds[kind] = _saved_bytes(layer, h, banks)
        total += kinds[kind]
    # At the peak the logits, their log-softmax and a gradient are all held; and each bank, its norm and the stack.
    wide = max(4, dtype.itemsize)
    return total // _PROBE_TOKENS + 3 * wide * ((arch.vocab_size or 0) + arch.tide.banks * arch.bank_size)


def _saved_bytes(layer: Block, h: torch.Tensor, banks: torch.Tensor) -> int:
    counted_elsewhere = [tensor.untyped_storage() for tensor in (banks, *layer.parameters())]
    saved: dict[int, torch.UntypedStorage] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        saved[id(storage)] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        try:
            layer(h, banks, None)
        except (NotImplementedError, RuntimeError) as error:
            log.warning(
                f"the memory estimate lacks part of {type(layer.mixer).__name__}, which needs real values: {error}"
            )
            layer.mlp(layer.mlp_norm(h))
    return sum(storage.nbytes() for key, storage in saved.items() if key not in map(id, counted_elsewhere))


def seconds_per_step(config: RunConfig, repeats: int = 3) -> float:
    """One rank's share of an optimiser step, timed here on random tokens. Communication is not in it."""
    device, precision = device_for(config), config.trainer.precision_name
    model = initialise(Decoder(config.model.arch, config.model.backend), 0).to(device, _WEIGHT_TYPES.get(precision))
    optimiser = adamw(model, config.model.optim, fused=True)
    ids = torch.randint(config.model.arch.vocab_size or 1, (micro_batch(config), config.data.seq_len), device=device)

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    times = []
    for _ in range(1 + repeats):
        start = now()
        with torch.autocast(device.type, _AUTOCAST_TYPES.get(precision), enabled=precision in _AUTOCAST_TYPES):
            loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        loss.backward()
        passed = now()
        optimiser.step()
        optimiser.zero_grad()
        times.append((passed - start) * _rank_batch(config) / len(ids) + now() - passed)
    return sorted(times[1:])[repeats // 2]


def _rank_batch(config: RunConfig) -> int:
    return math.ceil(config.data.batch_size / ranks(config))


def micro_batch(config: RunConfig) -> int:
    return min(config.data.micro_batch_size or config.data.batch_size, _rank_batch(config))
