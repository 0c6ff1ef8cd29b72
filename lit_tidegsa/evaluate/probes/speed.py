"""Time and memory against length: in decoding, and in training (arXiv:2610.02816, figure 3)."""

import copy
import os
import statistics
from collections.abc import Iterable

import torch
from torch import Tensor

from lit_tidegsa.config.optim import OptimConfig
from lit_tidegsa.evaluate.finding import NotApplicable
from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.evaluate.probes.figures import Panel, figure
from lit_tidegsa.evaluate.probes.result import Result, Row
from lit_tidegsa.evaluate.probes.timing import hardware, now
from lit_tidegsa.nn.cache import Cache
from lit_tidegsa.nn.decoder import Decoder
from lit_tidegsa.nn.loss import objective
from lit_tidegsa.nn.parts.kinds import OPTIMISER
from lit_tidegsa.train.optim.optimiser import Optimiser

_DECODED, _ROUNDS = 32, 5
_COPIES_IN_TRAINING = 5
"""The model's own weights, and its copy's weights, gradients and two moments."""


def decoding(bench: Bench) -> Result:
    model, device, batch = bench.model, bench.subject.device, bench.batch
    caches = {length: Cache() for length in _lengths(bench, bench.length // 4)}
    bench.require_cache(max(caches) + _DECODED)
    token = _ids(bench, batch, 1)
    rows: list[Row] = []
    for length, cache in bench.tracked(caches.items()):
        prompt = _ids(bench, batch, length - 1)
        model.hidden(prompt, Cache())  # A warm-up, since a GPU compiles and tunes kernels for each new shape.
        start = now(device)
        model.hidden(prompt, cache)
        prefill = now(device) - start
        model(token, cache)  # Before this step, a window's keys may be a view of the whole prompt's.
        held = sum(_storages(cache.tensors()).values())
        rows.append({"length": length, "prefill_ms": prefill, "cache_bytes": held})
    times: dict[int, list[float]] = {length: [] for length in caches}
    for _ in bench.tracked(range(_DECODED)):
        for length, cache in caches.items():  # In turn, so that whatever slows the machine slows every length.
            start = now(device)
            model(token, cache)
            times[length].append(now(device) - start)
    for row in rows:
        row["ms"] = statistics.median(times[row["length"]])
        row["tokens_per_s"] = 1e3 * batch / row["ms"]
    caption = (
        f"`ms` is the median of {_DECODED} steps at batch size {batch}, after a prompt of random ids of each length."
    )
    return _result(bench, rows, {"ms": "ms per step", "cache_bytes": "bytes in the cache", "prefill_ms": None}, caption)


def throughput(bench: Bench) -> Result:
    device, config = bench.subject.device, bench.subject.config
    if bench.model.banks and bench.model.banks.tables and not bench.model.banks.plain_tables():
        raise NotApplicable("compressed tables cannot be trained")
    needed = _COPIES_IN_TRAINING * sum(weight.nbytes for weight in bench.model.parameters())
    if device.type == "cpu" and needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise NotApplicable(f"training a copy of the model takes {needed / 1e9:.0f} GB, more than this machine has")
    model = copy.deepcopy(bench.model).train().requires_grad_()
    optim = config.model.optim if config else None
    if optim is None or optim.name not in OPTIMISER.built_in:  # Opening a model does not import its optimiser.
        optim = OptimConfig().with_recipe("classic", model.arch.d_model)
    optimiser = Optimiser.of(model, optim)
    optimiser.set_rate(0.0)  # The work is the same, and random ids cannot drive the copy to overflow.
    tokens = bench.batch * bench.length * bench.reach
    batches = {length: _ids(bench, tokens // length, length + 1) for length in _lengths(bench, bench.length // 2)}
    times: dict[int, list[float]] = {length: [] for length in batches}
    with torch.enable_grad():
        saved = {length: _saved_bytes(model, ids) for length, ids in batches.items()}
        for _ in bench.tracked(range(1 + _ROUNDS)):
            for length, ids in batches.items():
                start = now(device)
                optimiser.zero_grad()
                (objective(model, ids[:, :-1], ids[:, 1:])[0] / ids[:, 1:].numel()).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimiser.step()
                times[length].append(now(device) - start)
    rows: list[Row] = [
        {"length": length, "sequences": len(ids), "activation_bytes": saved[length]}
        | {"tokens_per_s": 1e3 * len(ids) * length / statistics.median(times[length][1:])}
        for length, ids in batches.items()
    ]
    caption = (
        f"The median of {_ROUNDS} whole steps (forward, loss, backward, clipping, {optim.name}) of a copy of the "
        f"model, on as many whole sequences as fit in {tokens:,} random ids. Activations are what the layers save "
        "for the backward pass."
    )
    return _result(
        bench, rows, {"tokens_per_s": "tokens per second", "activation_bytes": "bytes of activations"}, caption
    )


def _result(bench: Bench, rows: list[Row], columns: dict[str, str | None], caption: str) -> Result:
    """Builds a speed probe's result. `columns` maps each metric to its axis label, or to None if it is not drawn."""
    metrics = {f"length_{row['length']}/{name}": float(row[name]) for row in rows for name in columns}
    panels = tuple(
        Panel(rows, "length", name, "length (tokens)", text, log="x", from_zero=True)
        for name, text in columns.items()
        if text
    )
    machine = hardware(bench.model.norm.weight)
    return Result(metrics, rows, figure(*panels), f"{caption} On {machine}.", [machine, bench.length], panels)


def _lengths(bench: Bench, shortest: int) -> list[int]:
    """Returns the lengths to time, which double from `shortest` up to `reach` times the training length."""
    length, reach = bench.length, bench.reach
    doubled = [length // 4, length // 2, *(length << power for power in range(reach.bit_length())), length * reach]
    return sorted({max(2, one) for one in doubled if one >= shortest})


def _ids(bench: Bench, rows: int, length: int) -> Tensor:
    ids = torch.randint(bench.vocab_size, (max(1, rows), length), generator=torch.Generator().manual_seed(0))
    return ids.to(bench.subject.device)


def _storages(tensors: Iterable[Tensor]) -> dict[int, int]:
    """Returns the size in bytes of each tensor's storage, by address. A view may cover only part of its storage."""
    return {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}


def _saved_bytes(model: Decoder, ids: Tensor) -> int:
    saved: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.hidden(ids[:, :-1])
    weights = _storages(model.parameters())
    return sum(size for address, size in _storages(saved).items() if address not in weights)
