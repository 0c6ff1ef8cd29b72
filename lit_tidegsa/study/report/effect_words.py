"""A grid's main effects and interactions in words."""

from lit_tidegsa.study.contrasts import Factor
from lit_tidegsa.study.report.notation import COST_TOLERANCE, Digits, counted, listed, ratio, setting, short_key
from lit_tidegsa.study.results import SHOWN_COSTS, Effect, Results

DEFINITION = (
    "A main effect is the change in the metric when a setting goes from one value to another (→), averaged over the "
    "grid's other settings. An interaction (×) is how much that change itself changes when a second setting does."
)

_MOST_SENTENCES = 4


def name(effect: Effect, short: bool = False) -> list[str]:
    """Returns a label for each of the effect's factors. In an interaction, the second label starts with a cross."""
    labels = [
        f"{short_key(x.key) if short else x.key}: {setting(x.earlier)} → {setting(x.later)}" for x in effect.of.factors
    ]
    return [labels[0], *(f"× {label}" for label in labels[1:])]


def costs(effect: Effect) -> str:
    """Names the costs that change along with a main effect's key, or returns an empty string."""
    changed = {key: x for key, x in effect.cost_ratios.items() if x is None or abs(x - 1) > COST_TOLERANCE}
    return f"unmatched: {', '.join(f'{SHOWN_COSTS[key]} {ratio(x)}' for key, x in changed.items())}" if changed else ""


def sentences(results: Results, effects: list[Effect]) -> list[str]:
    """Returns a sentence for each effect that is decided, interactions first, and one for all the others."""
    decided = [one for one in effects if one.finding.verdict != "inconclusive"]
    decided.sort(key=lambda one: (one.finding.verdict == "equivalent", -len(one.of.factors)))
    said = [_sentence(results, one) for one in decided[:_MOST_SENTENCES]]
    if left := len(decided[_MOST_SENTENCES:]):
        said.append(f"The table has {counted(left, 'more decided effect')}.")
    if undecided := [one for one in effects if one.finding.verdict == "inconclusive"]:
        keys = dict.fromkeys(" × ".join(factor.key for factor in one.of.factors) for one in undecided)
        some = "Other effects of" if any(_keys(a) == _keys(b) for a in undecided for b in decided) else "Effects of"
        said.append(f"{some} {listed(keys)} are neither shown nor ruled out.")
    return said


def _keys(effect: Effect) -> list[str]:
    return [factor.key for factor in effect.of.factors]


def _sentence(results: Results, effect: Effect) -> str:
    finding, digits, (first, *others) = effect.finding, Digits.of(results), effect.of.factors
    numbers = f"{results.metric} {digits.signed(finding.diff)}, 95% CI {digits.interval(finding.ci)}"
    within = f"within ±{results.margin or 0:g}"
    if not others:
        outcome = f"has an effect {within}" if finding.verdict == "equivalent" else f"is {finding.verdict}"
        details = "; ".join(filter(None, [numbers, costs(effect)]))
        return f"On average, changing {first.key} {_change(first)} {outcome} ({details})."
    (second,) = others
    if finding.verdict == "equivalent":
        return (
            f"Changing {first.key} {_change(first)} has the same effect, {within}, whether {second.key} is "
            f"{setting(second.earlier)} or {setting(second.later)} ({numbers})."
        )
    return (
        f"{first.key} and {second.key} interact: changing the first {_change(first)} works {finding.verdict} when "
        f"the second is {setting(second.later)} than when it is {setting(second.earlier)} ({numbers})."
    )


def _change(factor: Factor) -> str:
    return f"from {setting(factor.earlier)} to {setting(factor.later)}"
