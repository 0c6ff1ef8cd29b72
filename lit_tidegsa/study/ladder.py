"""A ladder: several sizes of a study that ask together whether a gain lasts, and what it is worth in compute."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lit_tidegsa.study import metrics, scaling
from lit_tidegsa.study.plan import Plan
from lit_tidegsa.study.results import Comparison, Results
from lit_tidegsa.study.scaling import Multiplier
from lit_tidegsa.study.stats import Evidence, PairedTest, Rules, verdicts
from lit_tidegsa.study.stored.design import stages_of
from lit_tidegsa.study.verdicts import fairness
from lit_tidegsa.study.verdicts.arm_results import ArmResult
from lit_tidegsa.util.errors import UserError

_TRENDS = {"better": "grows", "worse": "shrinks"}
_SECONDS = "train/seconds"

Multipliers = dict[str, Multiplier | None]
"""One comparison's multiplier at each size, or None where it has none."""


@dataclass(frozen=True)
class Scaling:
    """One comparison along the ladder."""

    arm: str
    against: str
    comparisons: dict[str, Comparison]
    """By size, for the sizes that have started."""
    seeds: tuple[int, ...]
    """The seeds that both arms have at every size."""
    slope: PairedTest
    """The test of each seed's slope of `arm` minus `against`, per unit of the natural log of `against`'s FLOPs."""
    in_flops: Multipliers
    in_time: Multipliers
    obstacle: str | None
    """Why there is neither a multiplier nor a trend."""
    time_obstacle: str | None
    """Why there is no multiplier in wall time."""
    exploratory: str | None
    is_behind: bool
    """Whether `arm` does worse than `against` at every size, so that it has a deficit and no gain."""

    @property
    def trend(self) -> str:
        """Whether `arm`'s gain over `against` grows or shrinks. A deficit that closes is a gain that grows."""
        return _TRENDS.get(self.slope.verdict, "inconclusive")

    @property
    def change(self) -> str:
        """The trend as a verb about the gain, or about the deficit if `arm` is behind."""
        return {"grows": "narrows", "shrinks": "widens"}.get(self.trend, self.trend) if self.is_behind else self.trend

    @property
    def verdict(self) -> str:
        """The trend as every table and figure shows it."""
        subject = "trend" if self.trend == "inconclusive" else "deficit" if self.is_behind else "gain"
        words = f"{subject} {self.change}"
        return words + (" (exploratory)" if self.exploratory else "")

    def to_json(self) -> dict[str, Any]:
        def numbers(found: Multipliers) -> dict[str, Any]:
            return {size: {"value": x.value, "ci": x.ci} if x and not x.bound else None for size, x in found.items()}

        def bounds(found: Multipliers) -> dict[str, Any]:
            return {size: {one.bound: one.value} for size, one in found.items() if one and one.bound}

        test = self.slope
        trend = {"slope": test.diff, "ci": test.ci, "p": test.p, "p_adjusted": test.p_adjusted}
        return {
            "arm": self.arm,
            "against": self.against,
            "seeds": len(self.seeds),
            "multipliers": numbers(self.in_flops),
            "bounds": bounds(self.in_flops),
            "time_multipliers": numbers(self.in_time),
            "time_bounds": bounds(self.in_time),
            "trend": trend | {"verdict": self.trend, "reason": test.reason},
            "reason": self.obstacle,
            "time_reason": self.time_obstacle,
            "exploratory": self.exploratory is not None,
            "exploratory_because": self.exploratory,
        }


@dataclass(frozen=True)
class Ladder:
    sizes: dict[str, Results]
    """The sizes that have started, from the least compute to the most."""
    scaling: list[Scaling]
    earlier: int
    """The number of other ladders that were declared on these runs, as when a size was added later."""

    @property
    def top(self) -> Results:
        return list(self.sizes.values())[-1]

    @property
    def title(self) -> str:
        spec = self.top.plan.study.spec
        return f"{spec.name} ({', '.join(spec.rungs)})"

    def to_json(self) -> dict[str, Any]:
        sizes = {size: results.to_json() for size, results in self.sizes.items()}
        return {"sizes": sizes, "scaling": [one.to_json() for one in self.scaling]}


def check_ladder(plans: Sequence[Plan]) -> None:
    """Refuses a ladder whose sizes could give no trend, which would otherwise show only after training."""

    def refuse(problem: str) -> UserError:
        return UserError(f"{plans[0].study.path}: ladder: {problem}")

    pairs = _shared_pairs([plan.pairs for plan in plans])
    if not pairs:
        raise refuse("no comparison of two arms is made at every one of its sizes")
    specs = [plan.study.spec for plan in plans]
    if len(set.intersection(*(set(spec.seeds) for spec in specs))) < min(2, *(len(spec.seeds) for spec in specs)):
        raise refuse("its sizes must share their seeds, since each seed gives its own curve")
    for lower, upper in itertools.pairwise(plans):
        names, (a, b) = f"{lower.study.size} and {upper.study.size}", (lower.study.spec, upper.study.spec)
        if (a.looks or b.looks) and stages_of(a.seeds, a.looks) != stages_of(b.seeds, b.looks):
            raise refuse(f"the sizes {names} must have the same `seeds` and `looks`")
        if a.metric != b.metric:
            raise refuse(f"the sizes {names} would be compared on {a.metric} and {b.metric}; state one `metric`")
        for name in dict.fromkeys(itertools.chain(*pairs)):
            less, more = (plan.arms[name].costs["train_flops"] for plan in (lower, upper))
            if more <= less:
                raise refuse(
                    f"list the sizes from the least compute to the most: {name} takes {less:.3g} FLOPs at "
                    f"{lower.study.size}, and then {more:.3g} at {upper.study.size}"
                )


def ladder_of(started: Sequence[Results]) -> Ladder:
    """Follows each comparison along the ladder, from the results of those of its sizes that have started."""
    sizes, top = {str(one.plan.study.size): one for one in started}, started[-1]
    rungs = top.plan.study.spec.rungs
    missing = [size for size in rungs if size not in sizes]
    if not missing:
        check_ladder([one.plan for one in started])
    pairs = _shared_pairs([[(one.arm, one.against) for one in results.comparisons] for results in started])
    climbs = [_Climb(sizes, *pair, f"the size {missing[0]} has not started" if missing else None) for pair in pairs]
    # A comparison that was dropped, or is missing at some size, counts as it does within a size. So do the trends of
    # a shorter ladder, or sizes could be added until one test passes.
    declared = {tuple(one.declared_ladder or rungs) for results in started for one in results.comparisons}
    earlier = len(declared - {tuple(rungs)})
    dropped = (1 + earlier) * max(len(one.comparisons) + one.dropped for one in started) - len(climbs)
    rules = Rules(top.direction != "maximize", dropped=dropped, looks=top.looks)
    slopes = verdicts([Evidence(one.slopes(), one.obstacle) for one in climbs], rules)
    return Ladder(sizes, [one.scaling(slope, rungs) for one, slope in zip(climbs, slopes, strict=True)], earlier)


def _shared_pairs(by_size: list[list[tuple[str, str]]]) -> list[tuple[str, str]]:
    return [pair for pair in by_size[0] if all(pair in pairs for pairs in by_size)]


class _Climb:
    """The runs of two arms at every size, on the seeds that they all share."""

    def __init__(self, sizes: dict[str, Results], arm: str, against: str, unfinished: str | None) -> None:
        self.sizes, self.pair, self.top = sizes, (arm, against), list(sizes.values())[-1]
        arms = [results.arms[name] for results in sizes.values() for name in self.pair]
        self.seeds = tuple(seed for seed in arms[0].seeds if all(seed in one.seeds for one in arms))
        self.arms = [one.on(self.seeds) for one in arms]
        self.ours, self.theirs = self.arms[::2], self.arms[1::2]
        self.sign = -1 if self.top.direction == "maximize" else 1
        self.obstacle = unfinished or self._obstacle()

    def slopes(self) -> list[float]:
        if self.obstacle:
            return []
        flops, pairs = [one.flops for one in self.theirs], list(zip(self.ours, self.theirs, strict=True))
        return [scaling.slope(flops, [a.values[seed] - b.values[seed] for a, b in pairs]) for seed in self.seeds]

    def scaling(self, slope: PairedTest, rungs: list[str]) -> Scaling:
        comparisons = {
            size: next(one for one in results.comparisons if (one.arm, one.against) == self.pair)
            for size, results in self.sizes.items()
        }
        no_time, none = self.obstacle or self._time_obstacle(), dict.fromkeys(rungs)
        in_flops = none if self.obstacle else self._multipliers(lambda one, _: one.flops)
        in_time = none if no_time else self._multipliers(lambda one, seed: one.runs[seed].metrics[_SECONDS])
        exploratory = _why_exploratory(list(comparisons.values()), rungs)
        is_behind = all(self.sign * (one.finding.diff or 0) > 0 for one in comparisons.values())
        return Scaling(
            *self.pair,
            comparisons,
            self.seeds,
            slope,
            in_flops,
            in_time,
            self.obstacle,
            no_time,
            exploratory,
            is_behind,
        )

    def _multipliers(self, cost: Callable[[ArmResult, int], float]) -> Multipliers:
        def point(one: ArmResult, seed: int) -> scaling.Point:
            return cost(one, seed), self.sign * one.values[seed]

        ladders = [[point(one, seed) for one in self.theirs] for seed in self.seeds]
        return {
            size: scaling.multiplier([point(one, seed) for seed in self.seeds], ladders, self.top.looks)
            for size, one in zip(self.sizes, self.ours, strict=True)
        }

    def _obstacle(self) -> str | None:
        metric, direction = self.top.metric, self.top.direction
        if metric in metrics.COSTS:
            return f"{metric} is itself a cost"
        for (size, results), a, b in zip(self.sizes.items(), self.ours, self.theirs, strict=True):
            both = [results.arms[name] for name in self.pair]
            reason = fairness.failure(both) or fairness.obstacle([a, b], metric, direction)
            reason = reason or fairness.under_tuned(a, metric) or fairness.under_tuned(b, metric)
            if a.arm.identity == b.arm.identity:
                reason = "they are the same runs"
            if None in (a.arm.source_flops, b.arm.source_flops):
                reason = "the FLOPs of a pretrained start are not known"
            if reason:
                return f"at {size}, {reason}"
        for (lower, a), (upper, b) in itertools.pairwise(zip(self.sizes, self.theirs, strict=True)):
            if reason := fairness.obstacle([a, b], metric, direction):
                return f"the sizes {lower} and {upper} cannot be compared: {reason}"
        if fairness.split_gap(self.arms, metric):
            return "seeds can split between chance and the ceiling, so they give no smooth curve"
        return None

    def _time_obstacle(self) -> str | None:
        if any(one.arm.source_flops for one in self.arms):
            return "the time that a pretrained start took is not known"
        if not all(run.metrics.get(_SECONDS, 0) > 0 for one in self.arms for run in one.runs.values()):
            return f"not every run logged {_SECONDS}"
        if len({run.tags.get("hardware.ranks") for one in self.arms for run in one.runs.values()}) > 1:
            return "the runs had different numbers of devices"
        unlike = (fairness.timed_unlike(a, b) for a, b in itertools.combinations(self.arms, 2))
        return next((f"the runs were timed with different {condition}" for condition in unlike if condition), None)


def _why_exploratory(comparisons: list[Comparison], rungs: list[str]) -> str | None:
    """Returns why a trend is exploratory, if it is. A size may be added after the results, but not removed."""
    if reasons := [one.exploratory for one in comparisons if one.exploratory]:
        return reasons[0]
    declared = [one.declared_ladder or [] for one in comparisons]
    if gone := [size for size in dict.fromkeys(itertools.chain(*declared)) if size not in rungs]:
        return f"{', '.join(gone)} left the ladder after the results"
    return None if rungs in declared else "the ladder was chosen after its sizes had results"
