"""The result of each check on one part. Each is worked out once in a process."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from lit_tidegsa.nn.parts.building import stuck_parameters
from lit_tidegsa.nn.parts.checks.decoding import CacheFault, find_cache_fault
from lit_tidegsa.nn.parts.checks.leaks import find_leak
from lit_tidegsa.nn.parts.checks.parts import CannotRunError, CheckedPart
from lit_tidegsa.nn.parts.checks.specimen import Compute, Specimen
from lit_tidegsa.nn.parts.checks.stated import Audit, audit

T = TypeVar("T")


@functools.cache
def require_causal(part: CheckedPart, compute: Compute, length: int) -> None:
    """Raises `PartError` if the part leaks.

    A part that computes in 16 bits is checked twice: in its own dtype, where it may take another code path, and in
    fp32, where rounding hides less.
    """

    def check(specimen: Specimen) -> None:
        if leak := find_leak(specimen, length):
            raise part.error(leak)

    check(Specimen(part, compute))
    if compute.products.itemsize < 4:
        _in_fp32(check, part, compute)


@functools.cache
def require_free_to_learn(part: CheckedPart) -> None:
    """Raises `PartError` if the part's output projection and a gate both start at zero, and so get no gradient."""
    if part.arch.init == "fan_in" and (stuck := stuck_parameters(part, part.arch, part.backend)):
        raise part.error(
            f"could never learn {', '.join(stuck)}: they start at zero and multiply each other, so none gets a "
            "gradient. With model.arch.init: fan_in, an output projection starts at zero, so start its gate at 1"
        )


@functools.cache
def cache_fault(part: CheckedPart, compute: Compute, length: int) -> CacheFault | None:
    return _in_fp32(lambda specimen: find_cache_fault(specimen, length), part, compute)


@functools.cache
def audited(part: CheckedPart, compute: Compute, length: int, with_cache: bool) -> Audit:
    """Compares the part's stated costs with counted ones.

    With `with_cache`, it also measures the state and counts a decoding step, which may be a cheaper form of the work.
    That count can clear the stated FLOPs, but never fault them.
    """
    works = with_cache and ((fault := cache_fault(part, compute, length)) is None or fault.only_padded)
    return _in_fp32(lambda specimen: audit(specimen, length, works), part, compute)


def _in_fp32(check: Callable[[Specimen], T], part: CheckedPart, compute: Compute) -> T:
    """Runs a check in fp32, or in the given types if the part runs only in those."""
    try:
        return check(Specimen(part, Compute(compute.device)))
    except CannotRunError:
        if compute.products == torch.float32:
            raise
        return check(Specimen(part, compute))
