"""A study's results in plain sentences."""

import itertools
from dataclasses import dataclass

from lit_tidegsa.study.report import effect_words
from lit_tidegsa.study.report.notation import COST_TOLERANCE, QUANTITIES, Digits, counted, listed, ratio
from lit_tidegsa.study.results import SHOWN_COSTS, Comparison, Effect, Results, Tested
from lit_tidegsa.util.console import printable

UNTUNED = "holds at one learning rate, which was not tuned."

_MOST_NAMES = 5
_MOST_CONTROLS = 3


@dataclass(frozen=True)
class Answer:
    lead: str
    """The main finding, with the qualifications that a reader must see beside it."""
    rest: str
    """The other comparisons in brief. It may be empty."""


def answer(results: Results) -> Answer:
    """Summarises the results in sentences.

    An exploratory finding stays out of the lead, and follows it with that label.
    """
    tests = [*results.comparisons, *results.effects]
    declared, exploratory = [one for one in tests if not one.exploratory], [one for one in tests if one.exploratory]
    why = "; ".join(dict.fromkeys(one.exploratory or "" for one in exploratory))
    if declared:
        lead, rest = _findings(results, declared)
    else:
        lead, rest = [f"Every finding here is exploratory, because {why}." if exploratory else _lone_arm(results)], []
    if not results.tunes_the_rate and (declared or not exploratory):
        lead[0] = f"{lead[0].removesuffix('.')}; this {UNTUNED}"
    if exploratory:
        opening = f"Exploratory, because {why}:" if declared else "Exploratory:"
        rest += [opening, *itertools.chain(*_findings(results, exploratory))]
        rest.append("To confirm an exploratory finding, declare it in the study and sweep on new seeds.")
        rest += [] if declared or results.tunes_the_rate else [f"It {UNTUNED}"]
    if progress := unfinished(results):
        lead.insert(0, progress)
    if conditions := list(dict.fromkeys(name for one in results.comparisons for name in one.differs_in)):
        lead.append(f"Some compared runs differ in {listed(conditions)}: see the cautions.")
    return Answer(printable(" ".join(results.changes + lead)), printable(" ".join(rest)))


def _findings(results: Results, tests: list[Tested]) -> tuple[list[str], list[str]]:
    """Returns sentences on the main finding among these tests, and on the others."""
    comparisons = [one for one in tests if isinstance(one, Comparison)]
    effects = effect_words.sentences(results, [one for one in tests if isinstance(one, Effect)])
    if not comparisons:
        return effects, []
    is_listed = results.plan.study.spec.compare and {(x.arm, x.against) for x in comparisons} <= {*results.plan.pairs}
    lead, rest = (_as_listed if is_listed else _against_baseline)(results, comparisons)
    return lead, rest + effects


def _as_listed(results: Results, comparisons: list[Comparison]) -> tuple[list[str], list[str]]:
    """Leads with the first comparison of `compare`, and with the controls of its arm."""
    main, *others = comparisons
    own = [one for one in others if one.matched_on and main.arm in (one.arm, one.against)]
    others = sorted((one for one in others if one not in own), key=lambda one: _support_for(main, one))
    rest = [f"{_outcome(results, one)} ({matching(one)})." for one in others[:_MOST_NAMES]]
    if left := len(others[_MOST_NAMES:]):
        rest.append(f"The table has {counted(left, 'more comparison')}.")
    return _with_controls(results, main, own), rest


def _support_for(main: Comparison, other: Comparison) -> int:
    """Orders comparisons from those that the main one's arm loses to those that it wins.

    A summary that must leave some out then keeps the evidence against its own headline.
    """
    if other.finding.verdict not in ("better", "worse") or main.arm not in (other.arm, other.against):
        return 1
    return 2 if _winner(other) == main.arm else 0


def _with_controls(results: Results, main: Comparison, controls: list[Comparison]) -> list[str]:
    lead = [in_full(results, main), *_controls(results, sorted(controls, key=lambda one: _support_for(main, one)))]
    if main.finding.verdict == "better" and not controls and not main.matched_on and _excess(main, main.arm):
        lead.append("No matched control tests whether the gain comes from that extra cost.")
    return lead


def _against_baseline(results: Results, comparisons: list[Comparison]) -> tuple[list[str], list[str]]:
    """Leads with the largest gain over the baseline that is shown."""
    direct = [one for one in comparisons if one.against == results.plan.baseline]
    controls = [one for one in comparisons if one.matched_on]
    winners = [one for one in direct if one.finding.verdict == "better"]
    baseline = results.arms[results.plan.baseline]
    if baseline.unmeasured and not baseline.values:
        lead, told = _without_baseline(results, next(iter(baseline.unmeasured.values()))), direct
    elif winners:
        main = max(winners, key=lambda one: abs(one.finding.diff or 0))
        own = [one for one in controls if one is not main and main.arm in (one.arm, one.against)]
        lead, told = _with_controls(results, main, own), [main, *own]
    elif len(direct) <= 1:
        told = direct or comparisons[:1]
        lead = [in_full(results, told[0])]
    else:
        some = len(direct) < len(results.arms) - 1
        arms = f"None of {len(direct)} arms" if some else "No arm"
        lead = [f"{arms} is shown to be better than {results.plan.baseline} on {results.metric}."]
        lead, told = lead + _tally(results, direct), direct
    rest = _tally(results, [one for one in direct if one not in told])
    untold = [one for one in controls if one not in told and one not in direct]
    rest += _controls(results, sorted(untold, key=lambda one: one.finding.verdict == "worse"))
    return lead, rest


def matched_on(comparison: Comparison) -> str:
    return listed(QUANTITIES[quantity] for quantity in comparison.matched_on)


def matching(comparison: Comparison) -> str:
    """Says in a few words whether the two arms' costs are matched, and on what."""
    if comparison.matched_on:
        return f"matched on {matched_on(comparison)}"
    uneven = _excess(comparison, comparison.arm) or _excess(comparison, comparison.against)
    return "unmatched" if uneven else f"costs within {COST_TOLERANCE:.0%}"


def unfinished(*sizes: Results) -> str:
    """Says how far an unfinished study has got. With looks, it counts the runs of the looks that it has reached."""
    arms = [results.arms[arm.name] for results in sizes for arm in results.plan.distinct_arms]
    planned = sum(len(arm.seeds) for arm in arms)
    ended = sum(len(arm.runs.keys() | arm.failed.keys()) for arm in arms)
    return f"The study is unfinished: {ended} of {planned} final runs have ended." if ended < planned else ""


def _lone_arm(results: Results) -> str:
    ((name, arm),) = results.arms.items()
    seeds, digits = len(arm.seeds), Digits.of(results)
    over = counted(seeds, "seed") if len(arm.values) == seeds else f"{len(arm.values)} of {seeds} seeds"
    found = f"has a mean {results.metric} of {digits.plain(arm.mean)} over {over}"
    found = found if arm.values else f"has no finished run with {results.metric}"
    return f"{name} {found}. It is the only arm, so there is nothing to compare."


def _without_baseline(results: Results, reason: str) -> list[str]:
    sentences, digits = [f"Nothing is compared with {results.plan.baseline}, because {reason}."], Digits.of(results)
    means = [f"{digits.plain(arm.mean)} for {name}" for name, arm in results.arms.items() if arm.values]
    if 0 < len(means) <= _MOST_NAMES:
        sentences.append(f"The mean {results.metric} is {listed(means)}.")
    if len(means) > 1:
        sentences.append("To compare the arms that have it, pass --against with one of them.")
    return sentences


def in_full(results: Results, one: Comparison) -> str:
    finding, digits = one.finding, Digits.of(results)
    if finding.diff is None:
        return f"{_outcome(results, one)}: {finding.reason}."
    interval = f", 95% CI {digits.interval(finding.ci)}" if finding.ci else ""
    numbers = f"{results.metric} {digits.signed(finding.diff)}{interval}"
    if finding.verdict == "inconclusive":
        return f"{_outcome(results, one)} ({numbers}): {finding.reason}."
    if finding.verdict == "equivalent":
        return f"{_outcome(results, one)} ({numbers}; {matching(one)})."
    excess = _excess(one, _winner(one))
    if finding.verdict == "worse":
        costs = f"; {one.against} has {excess}" if excess else ""
        return f"{one.arm} is worse than {one.against} ({numbers}; {matching(one)}{costs})."
    if not excess:
        costs = f"with no cost more than {COST_TOLERANCE:.0%} higher"
        costs = f"{matching(one)} and {costs}" if one.matched_on else costs
    else:
        costs = f"{matching(one)} but with {excess}" if one.matched_on else f"but it is unmatched: it has {excess}"
    return f"{_outcome(results, one)} ({numbers}), {costs}."


def _outcome(results: Results, one: Comparison) -> str:
    """Returns the verdict as a clause.

    It starts with an arm's name, so it can open a sentence with no change of case.
    """
    if one.finding.verdict == "inconclusive":
        return f"{one.arm} against {one.against} is inconclusive"
    if one.finding.verdict == "equivalent":
        return f"{one.arm} is equivalent to {one.against} within ±{results.margin:g}"
    winner = _winner(one)
    return f"{winner} is better than {one.against if winner == one.arm else one.arm}"


def _controls(results: Results, comparisons: list[Comparison]) -> list[str]:
    """Returns a sentence for each matched comparison. Of too many, the last ones are only counted."""
    sentences = []
    for one in comparisons[:_MOST_CONTROLS]:
        aside = f" ({one.finding.reason})" if one.finding.reason else ""
        if one.finding.verdict in ("better", "worse") and (excess := _excess(one, _winner(one))):
            aside = f", though with {excess}"
        sentences.append(f"Matched on {matched_on(one)}, {_outcome(results, one)}{aside}.")
    if left := len(comparisons[_MOST_CONTROLS:]):
        sentences.append(f"The table has {counted(left, 'more matched comparison')}.")
    return sentences


def _tally(results: Results, comparisons: list[Comparison]) -> list[str]:
    """Returns a sentence for each verdict, which lists the arms that got it against the baseline."""
    baseline = results.plan.baseline
    headings = {
        "better": f"Also better than {baseline}",
        "equivalent": f"Equivalent to {baseline} within ±{results.margin or 0:g}",
        "worse": f"Worse than {baseline}",
        "inconclusive": f"Inconclusive against {baseline}, so a difference is neither shown nor ruled out",
    }
    sentences = []
    for verdict, heading in headings.items():
        names = [
            one.arm + (f" ({matching(one)})" if one.matched_on or verdict == "better" else "")
            for one in comparisons
            if one.finding.verdict == verdict
        ]
        if len(names) > _MOST_NAMES:
            names[_MOST_NAMES - 1 :] = [f"{len(names) - _MOST_NAMES + 1} more"]
        if names:
            sentences.append(f"{heading}: {listed(names)}.")
    return sentences


def _winner(one: Comparison) -> str:
    return one.arm if one.finding.verdict == "better" else one.against


def _excess(one: Comparison, name: str) -> str:
    """Describes the costs in which the arm `name` exceeds the other arm.

    It returns an empty string if there are none.
    """
    found = []
    if name in one.pretrained and "train_flops" not in one.matched_on:
        found.append("a pretrained start" + (" of unknown cost" if one.cost_ratios["train_flops"] is None else ""))
    for key, label in SHOWN_COSTS.items():
        value = one.cost_ratios[key]
        if value is None and key == "train_flops":
            continue
        if name != one.arm:
            value = 0.0 if value is None else 1 / value if value else None
        if value is None:
            found.append(f"{label} where the other has none")
        elif value > 1 + COST_TOLERANCE:
            text = ratio(value)
            found.append(f"{text[1:]}× the {label}" if text.startswith("×") else f"{text[1:]} more {label}")
    return listed(found) if found else ""
