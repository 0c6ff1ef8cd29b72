"""Paired comparisons across seeds. Pure functions, on SciPy."""

import bisect
import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from scipy import special, stats

from lit_tidegsa.study.looks import Looks, level, over_looks

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 1000

Verdict = Literal["equivalent", "better", "worse", "inconclusive"]


@dataclass(frozen=True)
class PairedTest:
    """The result of one comparison's paired t test over seeds, with its verdict."""

    diff: float | None = None
    ci: tuple[float, float] | None = None
    """The 95% t interval. It allows for the looks, but unlike the verdict, not for the other comparisons."""
    p: float | None = None
    p_adjusted: float | None = None
    """The p after the correction for the looks, and then Holm's."""
    p_equivalent: float | None = None
    """The Holm-adjusted p of the two one-sided tests against the margin."""
    verdict: Verdict = "inconclusive"
    reason: str | None = None
    """Why it is inconclusive."""
    seeds_needed: int | None = None
    """The total number of seeds that would give a verdict with 80% power, if the observed mean and spread are true."""


@dataclass(frozen=True)
class Evidence:
    """What one test has to go by."""

    differences: Sequence[float]
    """One for each seed."""
    obstacle: str | None = None
    """Why it must not be tested."""
    gap: float | None = None
    """Where some seeds may learn a task and others not, the difference if one side learns and the other does not."""
    cells: int = 1
    """The arms on each side. One of them alone moves a difference by `gap / cells`."""
    is_waiting: bool = False
    """Whether runs that it needs are still to end."""


@dataclass(frozen=True)
class Rules:
    """What all the tests of one family share."""

    lower_is_better: bool = True
    margin: float | None = None
    dropped: int = 0
    """The further tests that count in Holm's correction."""
    looks: Looks = ()


def judge_in_stages(
    stages: Sequence[Sequence[int]], evidence_at: Callable[[int, int], Evidence], rules: Rules
) -> tuple[list[int], list[PairedTest]]:
    """Takes each test through its stages until one decides it. Returns the seeds that each took, and its finding.

    A test with an obstacle stops too, since more seeds would not lift it. No test moves on while any is waiting.

    Args:
        stages: For each test, the numbers of seeds at which it is tried. All have equally many.
        evidence_at: Gives the evidence of the test with an index on that many seeds.
        rules: Those of the family.
    """
    seeds, evidence, findings = [0] * len(stages), [Evidence(())] * len(stages), list[PairedTest]()
    going = list(range(len(stages)))
    for counts in zip(*stages, strict=True):
        for index in going:
            seeds[index], evidence[index] = counts[index], evidence_at(index, counts[index])
        findings = verdicts(evidence, rules)
        if any(evidence[index].is_waiting for index in going):
            break
        going = [one for one in going if findings[one].verdict == "inconclusive" and not evidence[one].obstacle]
        if not going:
            break
    return seeds, findings


def verdicts(evidence: Sequence[Evidence], rules: Rules) -> list[PairedTest]:
    """Tests a family once.

    A comparison with an obstacle is not tested. It still counts in Holm's correction, so that a failed run cannot make
    the other verdicts easier to reach.
    """

    def corrected(p_values: list[float | None], sides: int) -> list[float]:
        return holm([1.0 if p is None else over_looks(p, rules.looks, sides) for p in p_values] + [1.0] * rules.dropped)

    findings = [_test(one, rules.margin, rules.looks) for one in evidence]
    adjusted = corrected([one.p for one in findings], 2)
    equivalent = corrected([one.p_equivalent for one in findings], 1)
    for index, finding in enumerate(findings):
        if finding.p is None or finding.diff is None:
            continue
        verdict: Verdict = "inconclusive"
        if equivalent[index] < ALPHA:
            verdict = "equivalent"
        elif adjusted[index] < ALPHA:
            verdict = "better" if (finding.diff < 0) == rules.lower_is_better else "worse"
        within = equivalent[index] if rules.margin else None
        findings[index] = PairedTest(finding.diff, finding.ci, finding.p, adjusted[index], within, verdict)
    return findings


def with_advice(finding: PairedTest, evidence: Evidence, margin: float | None, family: int) -> PairedTest:
    """Adds to a test that was made and is inconclusive how many seeds would decide it."""
    if finding.verdict != "inconclusive" or finding.p is None:
        return finding
    needed = seeds_needed(evidence, ALPHA / family, margin)
    reason = f"about {needed} seeds would decide" if needed else f"over {MOST_SEEDS} seeds would be needed"
    reason += "" if evidence.gap is None else ", as seeds can split between chance and the ceiling"
    return dataclasses.replace(finding, reason=reason, seeds_needed=needed)


def _test(evidence: Evidence, margin: float | None, looks: Looks) -> PairedTest:
    differences, gap, count = evidence.differences, evidence.gap, len(evidence.differences)
    mean = statistics.fmean(differences) if count else None
    if evidence.obstacle or mean is None or count == 1:
        reason = evidence.obstacle or f"{'one seed shows' if count else 'no seeds show'} no spread"
        return PairedTest(mean, reason=reason)
    error = statistics.stdev(differences) / math.sqrt(count)
    if error <= 1e-12 * abs(mean):
        return PairedTest(mean, reason="the differences do not vary")
    reach = _quantile(count, looks) * error
    apart = float(2 * special.stdtr(count - 1, -abs(mean) / error))
    within = float(special.stdtr(count - 1, (abs(mean) - (margin or 0)) / error))
    return PairedTest(
        diff=mean,
        ci=(mean - reach, mean + reach),
        p=max(apart, _p_of_one_sided_splits(abs(mean) * evidence.cells, gap, count)),
        p_equivalent=max(within, _p_of_unseen_splits(abs(mean), gap, count, margin)) if margin else None,
    )


def _p_of_one_sided_splits(size: float, gap: float | None, count: int) -> float:
    """The chance that, of two equal arms, one learns and the other does not on every seed.

    The differences then hardly vary, and the t test would take that for certainty.
    """
    return 2 / 4**count if gap and size > gap / 2 else 0.0


def _p_of_unseen_splits(size: float, gap: float | None, count: int, margin: float) -> float:
    """The chance of a mean this small if one arm failed to learn just often enough to be a margin behind.

    A few seeds may well all learn, and the t test cannot see a failure that did not happen. This is the binomial tail.
    """
    if not gap or margin >= gap:
        return 0.0
    failures = count * size / gap
    return float(stats.beta.sf(margin / gap, failures + 1, count - failures)) if size < margin else 1.0


def interval_reach(differences: Sequence[float], looks: Looks = ()) -> float:
    """Half the width of the t interval of their mean. It has 95% coverage at whichever look a study stops."""
    return _quantile(len(differences), looks) * (statistics.stdev(differences) / math.sqrt(len(differences)))


def _quantile(count: int, looks: Looks) -> float:
    return -float(special.stdtrit(count - 1, level(ALPHA, looks) / 2))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment, in the order given."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for place, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - place) * p_values[index])
        adjusted[index] = min(1.0, highest)
    return adjusted


def seeds_needed(evidence: Evidence, alpha: float, margin: float | None) -> int | None:
    """The fewest seeds, more than now, at which a difference or an equivalence shows with `POWER` at `alpha`."""
    differences, gap = evidence.differences, evidence.gap
    size, spread = abs(statistics.fmean(differences)), statistics.stdev(differences)

    def passes(distance: float, level: float, count: int) -> float:
        """The chance that a one-sided test sees a mean that is `distance` from its null."""
        chance = stats.nct.sf(stats.t.isf(level, count - 1), count - 1, distance / spread * math.sqrt(count))
        return float(distance > 0) if math.isnan(chance) else float(chance)

    def enough(count: int) -> bool:
        apart = (
            passes(size, alpha / 2, count) if _p_of_one_sided_splits(size * evidence.cells, gap, count) < alpha else 0
        )
        if margin and _p_of_unseen_splits(size, gap, count, margin) < alpha:
            return max(apart, passes(margin - size, alpha, count) + passes(margin + size, alpha, count) - 1) >= POWER
        return apart >= POWER

    counts = range(len(differences) + 1, MOST_SEEDS + 1)
    first = bisect.bisect_left(counts, True, key=enough)
    return counts[first] if first < len(counts) else None
