"""A ladder's results in plain sentences: whether the gain lasts, and what it is worth in compute."""

import math

from lit_tidegsa.study.ladder import Ladder, Scaling
from lit_tidegsa.study.report.answer import UNTUNED, Answer, answer, in_full, unfinished
from lit_tidegsa.study.report.notation import Digits, counted, factor
from lit_tidegsa.study.results import Results
from lit_tidegsa.study.scaling import Multiplier
from lit_tidegsa.util.console import printable

_MOST_OTHERS = 3


def opening(findings: Ladder | Results) -> tuple[str, Answer, list[str]]:
    """Returns the title, the answer and the cautions of the report on a ladder or on one size."""
    if isinstance(findings, Ladder):
        return findings.title, _answer(findings), _cautions(findings)
    return findings.plan.study.title, answer(findings), findings.cautions


def _answer(ladder: Ladder) -> Answer:
    """Summarises the ladder's first declared comparison in full, and the others in brief."""
    declared = [one for one in ladder.scaling if not one.exploratory]
    exploratory = [one for one in ladder.scaling if one.exploratory]
    lead = list(dict.fromkeys(change for results in ladder.sizes.values() for change in results.changes))
    lead += filter(None, [unfinished(*ladder.sizes.values())])
    if declared:
        main, top = declared[0], list(ladder.sizes)[-1]
        lead += [_trend(ladder, main), *_worth(ladder, main)]
        if main.comparisons[top].finding.diff is not None:
            lead.append(f"At {top}, {in_full(ladder.top, main.comparisons[top])}")
    elif exploratory:
        lead.append(f"Every finding here is exploratory, because {exploratory[0].exploratory}.")
    if not all(results.tunes_the_rate for results in ladder.sizes.values()):
        lead.append(f"It {UNTUNED}")
    rest = [_trend(ladder, one) for one in declared[1 : 1 + _MOST_OTHERS]]
    if left := len(declared[1 + _MOST_OTHERS :]):
        rest.append(f"The table has {counted(left, 'more trend')}.")
    if exploratory:
        rest.append(f"Exploratory, because {exploratory[0].exploratory}:" if declared else "Exploratory:")
        rest += [_trend(ladder, one) for one in exploratory[:_MOST_OTHERS]] + (
            [] if declared else _worth(ladder, exploratory[0])
        )
    return Answer(printable(" ".join(lead)), printable(" ".join(rest)))


def _cautions(ladder: Ladder) -> list[str]:
    """Returns the cautions of every size. One that only some sizes have starts with their names."""
    where: dict[str, list[str]] = {}
    for size, results in ladder.sizes.items():
        for caution in results.cautions:
            where.setdefault(caution, []).append(size)
    found = [text if len(at) == len(ladder.sizes) else f"At {', '.join(at)}: {text}" for text, at in where.items()]
    if len(ladder.top.plan.study.spec.rungs) == 2:
        found.append("Two sizes cannot show the curvature of the loss between them, so a multiplier may be overstated.")
    if ladder.earlier:
        found.append(f"Holm's correction still counts the trends of {counted(ladder.earlier, 'earlier ladder')}.")
    return found


def per_tenfold(one: Scaling, digits: Digits) -> tuple[str, str]:
    """Returns the slope and its interval, as the change in the difference for ten times the FLOPs."""
    slope, ci, ten = one.slope.diff, one.slope.ci, math.log(10)
    return digits.signed(slope and slope * ten), digits.interval(ci and (ci[0] * ten, ci[1] * ten))


def _trend(ladder: Ladder, one: Scaling) -> str:
    if one.obstacle:
        return f"{one.arm} against {one.against} has no trend or multiplier: {one.obstacle}."
    digits = Digits.of(*ladder.sizes.values())
    diffs = {size: comparison.finding.diff or 0 for size, comparison in one.comparisons.items()}
    subject = f"{one.arm}'s {'deficit against' if one.is_behind else 'gain over'} {one.against}"
    if one.trend == "inconclusive":
        outcome = f"Whether {subject} grows or shrinks with compute is inconclusive"
    else:
        outcome = f"{subject} {one.change} with compute"
    first, *_, last = diffs
    slope, interval = per_tenfold(one, digits)
    doubt = f"95% CI {interval}" if one.slope.ci else one.slope.reason
    return (
        f"{outcome}: the difference in {ladder.top.metric} is {digits.signed(diffs[first])} at {first} and "
        f"{digits.signed(diffs[last])} at {last} ({slope} per tenfold FLOPs, {doubt})."
    )


def _worth(ladder: Ladder, one: Scaling) -> list[str]:
    """Returns a sentence on the multiplier at the largest size that has a number, or else on the best bound."""
    known = {size: found for size, found in one.in_flops.items() if found}
    if not known:
        return []
    numbers = [size for size, found in known.items() if not found.bound]
    # A bound says the most where it lies furthest past 1: "at least 0.3" says nothing.
    reach = {size: math.log(x.value) * (1 if x.bound == "at_least" else -1) for size, x in known.items()}
    size = numbers[-1] if numbers else max(reach, key=reach.__getitem__)
    needs = _needs(known[size], "the FLOPs")
    if in_time := one.in_time[size]:
        needs += f" and {_needs(in_time, 'the wall time')}"
    return [f"To reach {one.arm}'s {ladder.top.metric} at {size}, {one.against} needs {needs}."]


def _needs(found: Multiplier, what: str) -> str:
    bound = f"{found.bound.replace('_', ' ')} " if found.bound else ""
    interval = f" (95% CI {factor(found.ci[0])} to {factor(found.ci[1])})" if found.ci else ""
    return f"{bound}{factor(found.value)}× {what}{interval}"
