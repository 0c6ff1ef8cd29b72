"""Compares the costs that a part states with the work that it is counted to do."""

from dataclasses import dataclass

from torch import Tensor

from lit_tidegsa.nn.cache import Cache
from lit_tidegsa.nn.costs import layer_flops
from lit_tidegsa.nn.parts.checks.counter import FlopCounter
from lit_tidegsa.nn.parts.checks.decoding import decoded, state_size
from lit_tidegsa.nn.parts.checks.parts import CannotRunError
from lit_tidegsa.nn.parts.checks.specimen import Specimen

_SHORTFALL = 0.1
"""The share of a part's FLOPs that may go unstated."""
_CHUNKWISE = 4
"""How many times the work of its recurrent form a chunkwise form may do."""
_EXCESS = 1.75
"""The factor by which a stated cost may exceed the highest count."""
_TAIL = 8
"""How many of its latest inputs a cache may hold unstated, as it holds convolution tails."""


@dataclass(frozen=True)
class Audit:
    """One layer's costs. FLOPs are those of the forward pass, per token."""

    stated_flops: float
    counted_flops: float
    stated_state: int
    counted_state: int | None
    """The numbers that the cache holds per sequence. It is None if the cache is faulty or was not checked."""
    problem: str | None
    """Why the part may not be trained, or None if it may."""
    unmatchable: dict[str, str]
    """The quantities that are too inexact to match arms on, each with the reason.

    They follow the documented conventions, or may do, so they do not stop training.
    """


def audit(specimen: Specimen, length: int, cache_works: bool) -> Audit:
    next(specimen.draws(length))
    costs = specimen.costs(length)
    stated, layers = costs["flops_per_token"] / 3, float(layer_flops(specimen.module, length))
    x = specimen.inputs(2, length)
    specimen.reset()
    forms = [_counted(specimen, x, None)]
    if cache_works and length > 1:
        # A step in the middle does the mean work of the recurrent form, with no chunks and nothing masked.
        decoded(specimen, x[:, : length // 2], [], cache := Cache())
        forms.append(_counted(specimen, x[:, length // 2 :][:, :1].clone(), cache))
    counted = min(form.certain + form.likely for form in forms)
    most, complete = max(form.most for form in forms), all(form.complete for form in forms)
    idle = max(0, layers - forms[0].certain)

    problem, unmatchable = None, {}
    said = f"is stated to take {stated:,.0f} forward FLOPs per token at a length of {length:,}"
    if stated < (1 - _SHORTFALL) * counted and all(stated < one.certain + one.likely / _CHUNKWISE for one in forms):
        problem = (
            f"{said}, but PyTorch counts about {counted:,.0f}. In own_cost, state all work but one use of each Linear "
            "and Conv1d, at 2 FLOPs per multiply-add"
        )
        if not cache_works and forms[0].likely:
            problem += ". If it states a cheaper recurrent form, let it decode from the cache in that form"
    elif complete and stated - idle > _EXCESS * most:
        problem = (
            f"{said}, but PyTorch counts at most {most:,.0f}. In own_cost, state the forward pass of one token in one "
            "layer, and leave out each Linear and Conv1d, which are counted for you"
        )
    elif complete and stated > (1 + _SHORTFALL) * most and idle > _SHORTFALL * stated:
        unmatchable["flops_per_token"] = unmatchable["train_flops"] = (
            f"{said}, but PyTorch counts at most {most:,.0f}, because not every Linear and Conv1d runs on every "
            "token. State the share that runs in own_cost, as Cost(active={CHILD: SHARE})"
        )

    state, held = int(costs["state_size"]), state_size(specimen, length) if cache_works else None
    if held is not None and not state / _EXCESS <= held <= _EXCESS * state + _tails(specimen):
        unmatchable["state_size"] = (
            f"states a state of {state:,} numbers at a length of {length:,}, but its cache holds {held:,} per "
            "sequence. State those in own_cost"
        )
    return Audit(stated, counted, state, held, problem, unmatchable)


@dataclass(frozen=True)
class _Count:
    """A `FlopCounter`'s figures, per token."""

    certain: float
    likely: float
    most: float
    complete: bool


def _counted(specimen: Specimen, x: Tensor, cache: Cache | None) -> _Count:
    try:
        with FlopCounter(x) as counter:
            specimen(x, training=cache is None, cache=cache)
    except CannotRunError:  # It has run without the counter, so it uses an operator that cannot be watched.
        return _Count(0, 0, 0, complete=False)
    tokens = x.shape[0] * x.shape[1]
    return _Count(counter.certain / tokens, counter.likely / tokens, counter.most / tokens, counter.complete)


def _tails(specimen: Specimen) -> int:
    """Returns the most numbers that a cache may hold unstated. A convolution's weight is [out, in, width]."""
    kernels = [weight for weight in specimen.module.parameters() if weight.ndim == 3]
    return _TAIL * specimen.part.arch.d_model + sum(max(one.shape[:2]) * one.shape[2] for one in kernels)
