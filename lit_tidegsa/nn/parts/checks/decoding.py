"""Whether a part gives the same outputs from its cache as from a full pass."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_tidegsa.nn.cache import Cache
from lit_tidegsa.nn.parts.checks.parts import CannotRunError, CheckedPart
from lit_tidegsa.nn.parts.checks.specimen import Specimen, gap
from lit_tidegsa.ops.choice import TOLERANCES

_SHORT = 40
"""A text of this length is decoded a token at a time from its start."""


@dataclass(frozen=True)
class CacheFault:
    part: CheckedPart
    problem: str
    only_padded: bool = False
    """The cache is right as long as no row of the batch has filler."""


def find_cache_fault(specimen: Specimen, length: int) -> CacheFault | None:
    """Compares cached decoding with a full pass, and returns the fault that it finds, if any.

    It raises `CannotRunError` if the part cannot run a full pass at this length.
    """
    short, power = min(length, _SHORT), 1 << max((length - 3).bit_length() - 1, 0)
    # Long and short pieces follow each other, and single steps cross the edge of a chunk.
    stops = (5, 6, 8, length // 3, power - 1, power, power + 1, length - 2, length - 1)
    padded = None
    for index, _ in enumerate(specimen.draws(length)):
        trials: list[tuple[int, Sequence[int]]] = [(length, stops)]
        if not index:
            trials += [(short, range(short)), (short, range(short // 2, short))]
        for size, pieces in trials:
            if problem := _difference(specimen, size, pieces, 0):
                return CacheFault(specimen.part, problem)
        for size, filler in [(short, short // 2 - 1)] + [(length, length - short // 2)] * (not index):
            if 0 < filler < size and not padded:
                padded = _difference(specimen, size, (size // 3, size - 2, size - 1), filler)
    return CacheFault(specimen.part, padded, only_padded=True) if padded else None


def decoded(specimen: Specimen, x: Tensor, stops: Sequence[int], cache: Cache) -> Tensor:
    """Returns the outputs for `x`, given in pieces as the decoder gives them."""
    specimen.reset()
    outputs = []
    for start, stop in itertools.pairwise(sorted({0, x.shape[1], *(at for at in stops if 0 < at < x.shape[1])})):
        outputs.append(specimen(cache.without_filler(x[:, start:stop]), cache=cache))
        cache.length = stop
    return torch.cat(outputs, 1)


def state_size(specimen: Specimen, length: int) -> int:
    """Returns how many numbers the cache holds per sequence after `length` tokens."""
    sizes = []
    for rows in (1, 2):
        decoded(specimen, specimen.inputs(rows, length), [length - 1], cache := Cache())
        sizes.append(sum(x.numel() * (1 + x.is_complex()) for x in cache.tensors()))
    return sizes[1] - sizes[0]


def _difference(specimen: Specimen, length: int, stops: Sequence[int], filler: int) -> str | None:
    """Decodes two rows in pieces, and returns a sentence on where they differ from a full pass, if they do.

    With `filler`, the second row starts with that much padding, and it alone is compared with a full pass of its text.
    """
    x, compute = specimen.inputs(2, length), specimen.compute
    text = x[1:, filler:] if filler else x
    try:
        cache = Cache(torch.tensor([0, filler], device=x.device) if filler else None)
        found = decoded(specimen, x, stops, cache)[-len(text) :, filler:]
        expected = specimen.afresh(text)
    except CannotRunError as error:
        return f"{error.problem}, while its cache was checked"
    # A GPU's kernels round even fp32 operands to 11 bits.
    share = 1e-4 if x.is_cpu and compute.products.itemsize > 2 else TOLERANCES[compute.products]
    moved, limit = gap(found, expected), share * expected.abs().amax(-1).cummax(1).values
    if (moved > limit).any() and compute.products.itemsize > 2:
        limit = limit.maximum(16 * specimen.rounding(text, expected, training=False))
    if not (wrong := (moved > limit).any(0)).any():
        return None
    after = f", after {filler} tokens of left padding" if filler else ""
    position = int(wrong.int().argmax())
    return (
        f"{specimen.part.name} gives different outputs from its cache and in a full pass, at position {position}{after}"
    )
