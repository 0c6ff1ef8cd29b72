"""The compute multiplier and the trend of a gain along a ladder. Pure functions, on SciPy."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import interpolate, optimize

from lit_tidegsa.study.looks import Looks
from lit_tidegsa.study.stats import interval_reach

Point = tuple[float, float]
"""A run's cost and its final loss. A metric to maximise is given with its sign reversed."""

_BEND = 0.5
"""The share of the gap between the curve and a straight line that is added to an interval, for the curve's own error.

On power laws with sizes up to ten times apart, the curve is off by less than that.
"""


@dataclass(frozen=True)
class Multiplier:
    """The cost at which the other arm would reach this arm's loss, divided by this arm's cost."""

    value: float
    ci: tuple[float, float] | None
    """The 95% interval. It is None for a bound, and for one seed."""
    bound: Literal["at_least", "at_most"] | None = None
    """Set where this arm's loss lies beyond what the other reaches on the ladder. The value is then only a bound."""


def multiplier(ours: Sequence[Point], theirs: Sequence[Sequence[Point]], looks: Looks = ()) -> Multiplier | None:
    """Returns the geometric mean of the seeds' multipliers, or None if seeds lie beyond both ends of the ladder.

    Args:
        ours: This arm's run on each seed, at one size.
        theirs: The other arm's runs at every size, for each of those seeds.
        looks: The study's looks, which widen the interval.
    """
    found = [_log_cost(loss, ladder) for (_, loss), ladder in zip(ours, theirs, strict=True)]
    logs = [curved - math.log(cost) for (cost, _), (curved, _, _) in zip(ours, found, strict=True)]
    mean, reach = statistics.fmean(logs), interval_reach(logs, looks) if logs[1:] else 0.0
    reach += _BEND * abs(statistics.fmean(curved - straight for curved, straight, _ in found))
    beyond = {side for _, _, side in found if side}
    if not beyond:
        return Multiplier(math.exp(mean), (math.exp(mean - reach), math.exp(mean + reach)) if logs[1:] else None)
    if len(beyond) > 1:
        return None
    # Those seeds count at the ladder's end, which understates them. So one end of the interval still holds.
    (side,) = beyond
    return Multiplier(math.exp(mean - side * reach), None, "at_least" if side > 0 else "at_most")


def _log_cost(loss: float, ladder: Sequence[Point]) -> tuple[float, float, int]:
    """Returns the log cost at which a ladder reaches a loss, on a monotone cubic and on straight lines.

    Loss is convex in log cost, so straight lines alone would overstate every multiplier. The third number is 1 if the
    ladder never reaches the loss, -1 if it is below it from the start, and otherwise 0.
    """
    frontier: list[Point] = []
    for cost, reached in sorted(ladder):
        if not frontier or (reached < frontier[-1][1] and math.log(cost) > frontier[-1][0]):
            frontier.append((math.log(cost), reached))
    costs, losses = np.array(frontier).T
    if loss > losses[0]:
        return costs[0], costs[0], -1
    if loss < losses[-1]:
        return costs[-1], costs[-1], 1
    straight = float(np.interp(-loss, -losses, costs))
    if loss in losses:
        return straight, straight, 0
    curve = interpolate.PchipInterpolator(costs, losses)
    return optimize.brentq(lambda cost: curve(cost) - loss, costs[0], costs[-1]), straight, 0


def slope(flops: Sequence[float], differences: Sequence[float]) -> float:
    """Returns the least-squares slope of one seed's differences against the natural log of the FLOPs."""
    return statistics.linear_regression(list(map(math.log, flops)), differences).slope
