"""The search for leaks: outputs that depend on a later token, on another row, or on an earlier call.

Each trial replaces every row's inputs from a cut on, and compares the outputs before that cut. It uses no gradients,
which `detach`, `argmax` and `topk` would stop.
"""

import contextlib
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lit_tidegsa.nn.parts.checks.parts import CannotRunError
from lit_tidegsa.nn.parts.checks.specimen import Specimen, gap
from lit_tidegsa.ops.choice import TOLERANCES
from lit_tidegsa.util.torch_private import TorchDispatchMode

_MARGIN = {2: 4, 4: 16, 8: 16}
"""How many times its rounding error an output must move to count as a leak, by the bytes of the compute type."""
_TIPPED = 0.1
"""The share of positions at which a GPU's unordered sums may flip a discrete choice between two equal calls."""
_SHORT, _SHORTEST = (67, 64), (19, 16, 64)
"""Lengths at which trials are cheap.

The first of each ends inside a chunk. The others are tried if the part cannot run at that length.
"""
_FEWEST_CUTS, _MOST_TOKENS, _MOST_FLOPS = 8, 2**14, 3 * 10**9
"""A search makes as many cuts as these limits on its work allow."""


def find_leak(specimen: Specimen, length: int) -> str | None:
    """Returns a sentence on the first leak that it finds, in training or in eval mode."""
    for index, _ in enumerate(specimen.draws(length)):
        for training in (True, False):
            if not index and (leak := _search(specimen, length, training)):
                return leak
            for short in (*(max(1, min(one, length - 1)) for one in (_SHORTEST if index else _SHORT)), length):
                with contextlib.suppress(CannotRunError):
                    if leak := _search(specimen, short, training):
                        return leak
                    break
        if not index and (leak := _loss_across_rows(specimen, length)):
            return leak
    return None


def _loss_across_rows(specimen: Specimen, length: int) -> str | None:
    """Returns a message if a row's auxiliary loss depends on another row, as it does when taken over the batch."""
    if specimen.loss is None:
        return None
    x, losses = specimen.inputs(3, length), []
    for rows in ([0, 1], [0, 2]):
        with _PlacedNoise(2, length):
            specimen.afresh(x[rows], training=True)
        losses.append(0.0 if specimen.loss is None else float(specimen.loss[0].mean()))
    if not abs(losses[0] - losses[1]) > 1000 * specimen.compute.eps * abs(losses[0]):
        return None
    return (
        "gives a row an auxiliary loss that changes with another row, so the run would change with "
        "data.micro_batch_size and with the number of devices. Take its statistics within each row"
    )


def _search(specimen: Specimen, length: int, training: bool) -> str | None:
    flops = max(1, int(specimen.costs(length)["flops_per_token"]))
    cuts = _cuts(specimen, length)[: max(_FEWEST_CUTS, min(_MOST_TOKENS, _MOST_FLOPS // flops) // length)]
    rows = max(2, min(len(cuts) // 4, 1024 // length))
    x, other = specimen.inputs(rows, length), specimen.inputs(rows, length)
    specimen.seed += 1
    if _Trials(specimen, x, other, training).leak(cuts) is None:
        return None
    with _PlacedNoise(rows, length):
        leak = _Trials(specimen, x, other, training).leak(cuts)
    return leak and leak.format(setting=f"in {'training' if training else 'eval'} mode, at a length of {length:,}")


def _cuts(specimen: Specimen, length: int) -> list[int]:
    """Returns every cut position, with the likeliest to show a leak first. Those include the edges of usual chunks."""
    arch, last = specimen.part.arch, length - 1
    power = 1 << max(last.bit_length() - 1, 0)
    stated = [size for size in getattr(arch, specimen.part.kind.options_key).values() if type(size) is int]
    edges = [last // size * size for size in (192, 100, 48, 60, 56)]
    first = [1, last, power, length // 2, length // 2 + 1, *edges[:2], *stated, *edges[2:], arch.window, power // 2]
    # Every size of chunk has an edge in the second half.
    rest = sorted(random.Random(0).sample(range(length), length), key=lambda cut: cut < length // 2)
    return [cut for cut in dict.fromkeys(first + rest) if 0 < cut < length]


class _Trials:
    """Compares the outputs for `x` with those for inputs that are partly replaced by `other`."""

    def __init__(self, specimen: Specimen, x: Tensor, other: Tensor, training: bool) -> None:
        self.specimen, self.x, self.other, self.training = specimen, x, other, training
        self.rows, self.length = x.shape[:2]
        self.y = specimen.afresh(x, training)

    def leak(self, cuts: Sequence[int]) -> str | None:
        if problem := self._across_calls():
            return problem
        whole = [[self.length * ((row + turn) % 2) for row in range(self.rows)] for turn in range(2)]
        groups = -(-len(cuts) // self.rows)
        spread = [list(itertools.islice(itertools.cycle(cuts[at::groups]), self.rows)) for at in range(groups)]
        for trial in whole + spread:
            if found := self._changed(trial):
                return self._described(trial, *found)
        return None

    def _described(self, cuts: list[int], row: int, position: int) -> str:
        if own := self._changed([cut if index == row else self.length for index, cut in enumerate(cuts)]):
            if own[0] == row:
                return (
                    f"is not causal: its output at position {own[1]} changes with the tokens from position "
                    f"{cuts[row]} on ({{setting}}), so its loss would mean nothing. Look for padding on the right, a "
                    "missing or shifted mask, or a statistic over the whole sequence or chunk"
                )
            row, position = own
        return (
            f"mixes the rows of a batch: its output at position {position} of row {row} changes with another row "
            "({setting}), so its loss would mean nothing. Look for BatchNorm, a reshape that joins rows, or a "
            "statistic or capacity over the whole batch"
        )

    def _across_calls(self) -> str | None:
        """Returns a message if the output depends on the previous call's input, or differs between equal calls.

        A part may count its calls, as for a schedule, without leaking. So both sides of the comparison make one call
        first, on different inputs.
        """
        specimen, training = self.specimen, self.training

        def after(earlier: Tensor, x: Tensor) -> Tensor:
            specimen.afresh(earlier, training)
            return specimen(x, training)

        def outputs(factor: Tensor | int) -> list[Tensor]:
            return [after(earlier, self.x * factor) for earlier in (self.x, self.other)]

        if torch.equal(self.y, after(self.other, self.x)):
            return None
        # Measured rounding errors would include a part's unseeded noise, and so hide its leaks.
        first, second = (after(self.x, self.x) for _ in range(2))
        unsteady = gap(first, second) > TOLERANCES[specimen.compute.products] * first.abs().amax(-1)
        if unsteady.float().mean() > _TIPPED:
            return (
                f"gives a different output at position {int(unsteady.any(0).int().argmax())} each time it gets the "
                "same input ({setting}), so a leak cannot be ruled out. Draw random numbers from PyTorch's generator, "
                "and keep state in cache.states[self]"
            )
        if found := self._differs(outputs, torch.ones_like(unsteady), []):
            return (
                f"carries state from one call to the next: its output at position {found[1]} depends on the batch "
                "before ({setting}). Keep state in cache.states[self], and start from nothing when cache is None"
            )
        return None

    def _changed(self, cuts: list[int]) -> tuple[int, int] | None:
        device = self.x.device
        kept = torch.arange(self.length, device=device) < torch.tensor(cuts, device=device)[:, None]
        mixed = torch.where(kept.view(*kept.shape, *[1] * (self.x.ndim - 2)), self.x, self.other)

        def outputs(factor: Tensor | int) -> list[Tensor]:
            first = self.specimen.afresh(self.x * factor, self.training) if isinstance(factor, Tensor) else self.y
            return [first, self.specimen.afresh(mixed * factor, self.training)]

        return self._differs(outputs, kept, [mixed])

    def _differs(
        self, outputs: Callable[[Tensor | int], list[Tensor]], kept: Tensor, others: list[Tensor]
    ) -> tuple[int, int] | None:
        """Returns the row and position, among those `kept`, at which two outputs differ by more than rounding."""
        specimen, (first, second) = self.specimen, outputs(1)
        moved = gap(first, second).where(kept, 0)
        # Most parts repeat every bit. An FFT does not, nor does a product whose size follows the routing.
        least = specimen.compute.eps * first.abs().amax(-1).cummax(1).values
        margin = _MARGIN[specimen.compute.products.itemsize]
        if not (moved > margin * least).any():
            return None
        floors = [specimen.rounding(x, specimen.afresh(x, self.training), self.training) for x in (self.x, *others)]
        limit = margin * torch.stack(floors).nan_to_num(0, 0).amax(0)
        if not (leaks := moved > limit).any():
            return None
        # A rounding error can tip a top-k. Unlike a leak, it does not tip the same one on slightly different inputs.
        leaks &= gap(*outputs(specimen.jitter(self.x, 1000))) > limit
        if not leaks.any():
            return None
        row, position = divmod(int(moved.where(leaks, 0).argmax()), self.length)
        return row, position


class _PlacedNoise(TorchDispatchMode):
    """Keeps only the random numbers that belong to a fixed position, and makes the others constant.

    Dropout on tokens that were sorted by expert gives a token another mask when a later one goes to another expert.
    That tells it nothing about the later token.
    """

    _CONSTANTS = (("bernoulli", 1.0), ("rand", 0.5), ("normal", 0.5), ("uniform", 0.5), ("exponential", 0.5))

    def __init__(self, rows: int, length: int) -> None:
        super().__init__()
        self.rows, self.length = rows, length

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        name, device = func.overloadpacket.__name__, next((x.device for x in args if isinstance(x, Tensor)), None)
        with torch.random.fork_rng([device] if device and device.type == "cuda" else []):
            out = func(*args, **kwargs)
        drawn = out[0] if isinstance(out, tuple) else out
        # An expert's dropout mask, [tokens, width], can be [rows, length] by chance.
        placed = drawn.shape[:1] == (self.rows,) and self.length in drawn.shape
        if drawn.shape in ((), (1,)) or (placed and (drawn.ndim > 2 or name not in ("bernoulli_", "native_dropout"))):
            return func(*args, **kwargs)
        if name == "native_dropout":
            return args[0].clone(), torch.ones_like(out[1])
        for prefix, value in self._CONSTANTS:
            if name.startswith(prefix) and drawn.is_floating_point():
                return out.fill_(value)
        return out
