"""Estimates a run's memory per device and its time per step, before it starts."""

import time
from dataclasses import dataclass

import torch

from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.nn.backend import settle
from lit_tidegsa.nn.cache import Cache
from lit_tidegsa.nn.decoder import Block, Decoder
from lit_tidegsa.nn.init import initialise
from lit_tidegsa.nn.loss import objective
from lit_tidegsa.nn.mixers.attention import Attention
from lit_tidegsa.nn.mixers.mamba3 import Mamba3
from lit_tidegsa.ops import banks
from lit_tidegsa.ops.loss import rows_at_once
from lit_tidegsa.ops.precision import allowing_tf32
from lit_tidegsa.study.launch.machine import is_small
from lit_tidegsa.study.plan import Arm
from lit_tidegsa.train.accumulation import Accumulation
from lit_tidegsa.train.capacity import device_for, held, ranks
from lit_tidegsa.train.optim.optimiser import Optimiser
from lit_tidegsa.train.speed import keeps_layers_gathered, number_types, prepare_to_train, uses_tf32
from lit_tidegsa.util.console import log


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on one device."""

    weights: int
    gradients: int
    optimiser: int
    activations: int
    backend: str
    """The back ends that the activations were traced on, as a run's `backend` tag names them."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimiser + self.activations


def _backend_name(config: RunConfig, on_gpu: bool) -> str:
    """Returns the name that gives the meta device the back ends that the run would have."""
    on_gpu = on_gpu and config.trainer.accelerator != "cpu"
    return config.model.backend if on_gpu or config.model.backend == "reference" else "torch"


def memory(arm: Arm, on_gpu: bool = True) -> MemoryEstimate:
    """Estimates the memory that training an arm takes on one device, which is a GPU unless the arm asks for a CPU.

    Under DDP every rank holds all the weights, their gradients twice (once in DDP's buckets), and the optimiser's
    state. TIDE's tables are the exception: they have gradients for the rows of one batch, or for all rows if it has
    micro-batches, and share one dense buffer. `devices: auto` counts as DDP, because a plan is often made on another
    machine than the one that trains.

    Under FSDP a rank holds its shard and the head, and in use either two layers or the 16-bit weights of all.
    """
    config, arch = arm.config, arm.config.model.arch
    stored, computed = number_types(config.trainer.precision_name)
    params, vocab_size = int(arm.costs["params"]), arch.vocab_size or 1
    tables = arch.tide.banks if arch.tide.tables == "own" else 0
    weights, gradients, optimiser = held(config, params)
    tokens, wide = micro_batch(config) * config.data.seq_len, max(4, stored.itemsize)
    matrices, copies = int(arm.costs["matrix_params"]), computed != stored
    if config.trainer.strategy == "fsdp":
        head = vocab_size * arch.d_model
        in_use = head + 2 * (matrices - head) // arch.n_layers
        weights, gradients = (share + in_use * stored.itemsize for share in (weights, gradients))
        copies = keeps_layers_gathered(config)
    else:
        alone = config.trainer.device_count == config.trainer.num_nodes == 1
        buckets = 0 if alone else params - tables * vocab_size * arch.bank_size
        rows = vocab_size if micro_batch(config) < _rank_batch(config) else min(vocab_size, config.tokens_per_step)
        gradients += (buckets + tables * rows * arch.bank_size) * stored.itemsize

    with torch.device("meta"):
        model = Decoder(arch).to(computed)
    backend = settle(model, _backend_name(config, on_gpu), "meta", computed)
    activations = tokens * _layer_bytes(model, computed, config.model.checkpoint_activations)
    activations += matrices * computed.itemsize if copies else 0
    # TIDE's backward pass holds each layer's gradient twice, and a sum for each bank.
    activations += wide * (arch.tide.banks and arch.tide.banks + 2 * len(arch.tide_layers)) * tokens * arch.bank_size
    # The loss holds a piece of the logits, and forms the gradients of the head and of its input.
    logits = min(tokens, rows_at_once(vocab_size, torch.device("cuda"))) * vocab_size
    activations += wide * (2 * logits + (vocab_size + 3 * tokens) * arch.d_model)
    return MemoryEstimate(weights, gradients, optimiser, activations, backend)


def _layer_bytes(model: Decoder, dtype: torch.dtype, checkpointed: bool) -> int:
    """Returns the bytes per token that the layers save for the backward pass, traced on the meta device.

    One layer of each kind is traced, as written. A compiled one saves less.
    """
    kinds: dict[tuple[int, bool], int] = {}
    arch, kept, recomputed = model.arch, [], 0
    for index, layer in enumerate(model.layers):
        assert isinstance(layer, Block)
        kind = (index % len(arch.mixers), layer.tide is None)
        if kind not in kinds:
            # On the meta device attention saves its scores, which no real kernel does, so it gets few tokens.
            # A memory saves some states at any length, so it gets more.
            tokens = 16 if isinstance(layer.mixer, Attention) else 64
            h = torch.empty(1, tokens, arch.d_model, dtype=dtype, device="meta", requires_grad=True)
            rows = h.new_empty(tokens, arch.tide.banks, arch.bank_size)
            kinds[kind] = _saved_bytes(layer, h, rows, None) // tokens
            if isinstance(layer.mixer, Mamba3):  # Given a cache, it saves what it would otherwise compute again.
                recomputed = _saved_bytes(layer, h, rows, Cache()) // tokens - kinds[kind]
        kept.append(kinds[kind])
    inputs = len(kept) * arch.d_model * max(4, dtype.itemsize)
    return recomputed + (max(kept) + inputs if checkpointed else sum(kept))


def _saved_bytes(layer: Block, h: torch.Tensor, rows: torch.Tensor, cache: Cache | None) -> int:
    counted_elsewhere = [tensor.untyped_storage() for tensor in (rows, *layer.parameters())]
    saved: dict[int, torch.UntypedStorage] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        saved[id(storage)] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        try:
            layer(h, banks.Memory("rows", (rows,), rows.shape[1]), cache)
        except (NotImplementedError, RuntimeError) as error:
            log.warning(
                f"the memory estimate lacks part of {type(layer.mixer).__name__}, which needs real values: {error}"
            )
            layer.mlp(layer.mlp_norm(h))
    return sum(storage.nbytes() for key, storage in saved.items() if key not in map(id, counted_elsewhere))


def seconds_per_step(config: RunConfig, repeats: int = 3) -> float:
    """Times one rank's share of an optimiser step on this machine, with random tokens and without communication."""
    device, (stored, computed) = device_for(config), number_types(config.trainer.precision_name)
    model = initialise(Decoder(config.model.arch, config.model.backend), 0).to(device, stored)
    prepare_to_train(model, config.model)
    with allowing_tf32(uses_tf32(config, device)):
        settle(model, config.model.backend, device, computed)
    optimiser = Optimiser.of(model, config.model.optim, computed)
    ids = torch.randint(config.model.arch.vocab_size or 1, (micro_batch(config), config.data.seq_len), device=device)

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    times = []
    for _ in range(1 + repeats):
        accumulation = Accumulation(model, computed) if len(ids) < _rank_batch(config) else None
        with allowing_tf32(uses_tf32(config, device)):
            start = now()
            with torch.autocast(device.type, computed, enabled=computed != stored):
                loss, _ = objective(model, ids, ids)
            loss.backward()
            passed = now()
            optimiser.step()
        if accumulation is not None:
            accumulation.finish(None)
        optimiser.zero_grad()
        times.append((passed - start) * _rank_batch(config) / len(ids) + now() - passed)
    return sorted(times[1:])[repeats // 2]


def _ranks_in_a_sweep(config: RunConfig) -> int:
    return 1 if config.trainer.device_count is None and is_small([config]) else ranks(config)


def _rank_batch(config: RunConfig) -> int:
    return config.data.rank_batch(_ranks_in_a_sweep(config))


def micro_batch(config: RunConfig) -> int:
    return config.data.micro_batch(_ranks_in_a_sweep(config))
