"""Solving for the whole-number settings that bring quantities nearest to their targets. It knows nothing of models."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Values = tuple[int, ...]
Measure = Callable[[Values], Sequence[float] | None]
"""Each goal's quantity at these values of the settings, or None where they make no valid model."""

_LARGEST = 2**40
_LONGEST_GAP = 256
"""How far to look for a valid value, where most are not: a number of heads must divide the width."""


@dataclass(frozen=True)
class Goal:
    target: float
    start: int
    """The setting's value before matching."""
    multiple_of: int = 1

    def residual(self, quantity: float) -> float:
        return residual(quantity, self.target)


def residual(quantity: float, target: float) -> float:
    """By what share a quantity is over its target."""
    return (quantity - target) / (target or 1)


def solve(goals: Sequence[Goal], measure: Measure) -> Values | None:
    """The values that come nearest, or None if none is valid.

    The later settings are solved anew for each value tried for an earlier one, so the settings may interact.
    """
    measure = functools.cache(measure)

    @functools.cache
    def complete(chosen: Values) -> Values | None:
        if len(chosen) == len(goals):
            return chosen if measure(chosen) is not None else None
        goal = goals[len(chosen)]

        def residuals(value: int) -> list[float] | None:
            values = complete((*chosen, value))
            quantities = None if values is None else measure(values)
            return None if quantities is None else list(map(Goal.residual, goals, quantities))[len(chosen) :]

        def own_residual(units: int) -> float | None:
            found = residuals(units * goal.multiple_of)
            return None if found is None else found[0]

        start = max(1, round(goal.start / goal.multiple_of))
        tried = [units * goal.multiple_of for units in _explore(own_residual, start)]
        if not tried:
            return None
        best = min(tried, key=lambda value: (max(map(abs, residuals(value) or ())), abs(value - goal.start)))
        return complete((*chosen, best))

    return complete(())


def neighbours(goals: Sequence[Goal], measure: Measure, values: Values, index: int) -> dict[int, float]:
    """One goal's quantity at the solution, and at the valid values of its setting on either side."""
    step, found = goals[index].multiple_of, {}
    for side in (range(-1, -_LONGEST_GAP, -1), [0], range(1, _LONGEST_GAP)):
        for value in (values[index] + offset * step for offset in side):
            if value > 0 and (quantities := measure((*values[:index], value, *values[index + 1 :]))) is not None:
                found[value] = quantities[index]
                break
    return found


def _explore(residual: Callable[[int], float | None], start: int) -> list[int]:
    """The valid values tried while looking for where `residual` changes sign; the nearest is among them.

    It assumes a monotone quantity on each side of `start`, but not at it: a bank as wide as the model needs no
    projection, and so is smaller than a bank one narrower.
    """
    tried: dict[int, float] = {}

    def first_valid(candidates: range) -> int | None:
        for value in candidates[:_LONGEST_GAP]:
            if (found := residual(value)) is not None:
                tried[value] = found
                return value
        return None

    def narrow(low: int | None, high: int | None) -> bool:
        if low is None or high is None or tried[low] * tried[high] > 0:
            return False
        for turn in range(200):
            if not tried[low] or not tried[high]:
                break
            # Most quantities are nearly linear, so interpolate; halving now and then bounds the worst case.
            share = 0.5 if turn % 3 == 2 else tried[low] / (tried[low] - tried[high])
            guess = min(max(low + round(share * (high - low)), low + 1), high - 1)
            middle = first_valid(range(guess, high)) or first_valid(range(guess, low, -1)) if guess > low else None
            if middle is None:
                break
            low, high = (middle, high) if tried[middle] * tried[low] > 0 else (low, middle)
        return True

    first_valid(range(start, start + 1))
    narrow(first_valid(range(1, start)), first_valid(range(start - 1, 0, -1)))
    low = first_valid(range(start + 1, _LARGEST))
    stride = start
    while low is not None and stride:
        high = first_valid(range(low + stride, _LARGEST))
        if high is None:  # Past a limit on the setting. The answer may still be below it.
            stride //= 2
        elif (
            narrow(low, high) or abs(tried[high]) > abs(tried[low]) or (tried[high] == tried[low] and high > 64 * start)
        ):
            break
        else:
            low, stride = high, 2 * stride
    return list(tried)
