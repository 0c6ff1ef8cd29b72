"""A report's tables. The terminal, the page and the exported files all show these same cells."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lit_tidegsa.study.ladder import Ladder, Scaling
from lit_tidegsa.study.report import effect_words, notation
from lit_tidegsa.study.report.answer import matching
from lit_tidegsa.study.report.ladder_answer import per_tenfold
from lit_tidegsa.study.report.notation import MISSING, QUANTITIES, Digits, factor
from lit_tidegsa.study.report.trained import difference, facts
from lit_tidegsa.study.results import SHOWN_COSTS, Comparison, Results, Tested
from lit_tidegsa.study.scaling import Multiplier
from lit_tidegsa.tracking.tags import CAUSE_TAG
from lit_tidegsa.util.console import printable
from lit_tidegsa.util.units import brief

_TEXT_COLUMNS = {"size", "arm", "against", "tuned", "verdict", "note", "matching", "matched by", "run", "what happened"}
_TEXT_COLUMNS |= {"differs by", "grid", "effect", "trend", "data", "tokenizer", "shape", "recipe", "budget"}


@dataclass(frozen=True)
class ReportTable:
    caption: str
    rows: list[dict[str, str]]
    """The rows, rounded for reading. Each maps a column's name to its cell."""
    records: list[dict[str, Any]]
    """The same rows at full precision, for CSV."""

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0]) if self.rows else []

    @staticmethod
    def is_text(column: str) -> bool:
        return column in _TEXT_COLUMNS


def arms(results: Results) -> ReportTable:
    spec, digits = results.plan.study.spec, Digits.of(results)
    rows, records = [], []
    for name, one in results.arms.items():
        tuned = one.best.tuned if one.best else {}
        done = str(len(one.values)) + ("" if len(one.values) == len(one.seeds) else f" of {len(one.seeds)}")
        row = {"arm": printable(name), "mean": digits.plain(one.mean), "sd": digits.plain(one.deviation), "seeds": done}
        row |= {"tuned": notation.settings(tuned) or MISSING} if spec.tune else {}
        rows.append(row | {"differs by": difference(results, name)})
        records.append(
            {"arm": name, "metric": results.metric, "mean": one.mean, "sd": one.deviation}
            | {"seeds": len(one.values), "failed": len(one.failed), "differs_by": rows[-1]["differs by"]}
            | {key: tuned.get(key) for key in (spec.tune.space if spec.tune else ())}
            | {f"seed_{seed}": one.values.get(seed) for seed in spec.seeds}
        )
    caption = f"{goal(results)}: the mean and standard deviation over seeds."
    if len({len(one.seeds) for one in results.arms.values()}) > 1:
        caption += " The arms stopped at different looks, so compare them by their paired differences."
    return ReportTable(caption, rows, records)


def trained(results: Results) -> ReportTable:
    rows = [{"arm": printable(results.plan.baseline)} | facts(results)]
    return ReportTable("The baseline's runs. The table of arms says how each other arm differs.", rows, rows)


def comparisons(results: Results) -> ReportTable:
    digits = Digits.of(results)
    caption = (
        f"{goal(results)}: the first arm minus the second, paired by seed. The costs are the first arm's relative to "
        f"the second's. {_about_the_tests(results)}"
    )
    rows = [_comparison_row(results, one, digits) for one in results.comparisons]
    return ReportTable(caption, rows, [_comparison_record(results, one) for one in results.comparisons])


def effects(results: Results, short: bool = False) -> ReportTable:
    """Returns the main effects and interactions of the study's grids. With `short`, keys go through `short_key`."""
    digits, rows, records = Digits.of(results), [], []
    several = len({one.of.grid for one in results.effects}) > 1
    for one in results.effects:
        name = (f"{one.of.grid}, " if several else "") + " ".join(effect_words.name(one, short))
        row = {"effect": printable(name)} | _test_row(results, one, digits) | {"matching": effect_words.costs(one)}
        rows.append(row | {"note": printable("; ".join(_notes(results, one)))})
        keys = {"grid": one.of.grid, "keys": " × ".join(x.key for x in one.of.factors)}
        records.append(keys | {"values": one.to_json()["values"], "metric": results.metric} | _test_record(one))
    caption = f"{goal(results)}. {effect_words.DEFINITION} {_about_the_tests(results)}"
    return ReportTable(caption, rows, records)


def stacked(make: Callable[[Results], ReportTable], all_sizes: list[Results]) -> ReportTable:
    """Returns one table for several sizes, with the size as its first column."""
    made = {results.plan.study.size or "": make(results) for results in all_sizes}
    rows = [{"size": printable(size)} | row for size, table in made.items() for row in table.rows]
    columns = dict.fromkeys((column for row in rows for column in row), MISSING)
    records = [{"size": size} | record for size, table in made.items() for record in table.records]
    return ReportTable(max((x.caption for x in made.values()), key=len), [columns | row for row in rows], records)


def sizes(all_sizes: list[Results]) -> ReportTable:
    table = stacked(comparisons, all_sizes)
    caption = "The comparisons at every size that has run. Holm's correction applies within a size."
    return ReportTable(caption, table.rows, table.records)


def trends(ladder: Ladder) -> ReportTable:
    digits, rows, records = Digits.of(*ladder.sizes.values()), [], []
    for one in ladder.scaling:
        slope, interval = per_tenfold(one, digits)
        notes = [one.slope.reason, one.exploratory and f"exploratory because {one.exploratory}"]
        notes += [f"no multiplier in wall time, as {one.time_obstacle}"] if one.time_obstacle != one.obstacle else []
        rows.append(
            {"arm": printable(one.arm), "against": printable(one.against), "seeds": str(len(one.seeds))}
            | {"per tenfold FLOPs": slope, "95% CI": interval, "adj. p": notation.p_value(one.slope.p_adjusted)}
            | {"trend": one.verdict, "note": printable("; ".join(filter(None, notes)))}
        )
        records.append({"arm": one.arm, "against": one.against} | _trend_record(one))
    caption = (
        f"{goal(ladder.top)}: how the difference (first arm minus second) changes for each tenfold increase in the "
        "second arm's training FLOPs. Each seed gives one slope. The verdict follows the p value, which is "
        "Holm-adjusted over the trends."
    )
    return ReportTable(caption, rows, records)


def scaling(ladder: Ladder) -> ReportTable:
    caption = (
        "A multiplier is the cost that the second arm needs to reach the first arm's result, divided by the first "
        "arm's cost, with its 95% interval. A value above 1 favours the first arm. Where the result lies beyond what "
        "the second arm reaches on the ladder, only a bound is given."
    )
    found = list(scaling_rows(ladder))
    return ReportTable(caption, [row for row, _, _ in found], [record for _, record, _ in found])


def scaling_rows(ladder: Ladder) -> Iterator[tuple[dict[str, str], dict[str, Any], str]]:
    """Yields the row, the record and the trend of each comparison at each size."""
    digits = Digits.of(*ladder.sizes.values())
    for one in ladder.scaling:
        for size, comparison in one.comparisons.items():
            names = {"arm": one.arm, "against": one.against, "size": size}
            row = {key: printable(name) for key, name in names.items()}
            row |= {"diff": digits.signed(comparison.finding.diff), "95% CI": digits.interval(comparison.finding.ci)}
            row |= {"verdict": comparison.verdict, "FLOPs multiplier": _multiplier(one.in_flops[size])}
            row |= {"wall-time multiplier": _multiplier(one.in_time[size])}
            record = names | {"flops": ladder.sizes[size].arms[one.arm].flops, "diff": comparison.finding.diff}
            record |= _multiplier_record("multiplier", one.in_flops[size])
            record |= _multiplier_record("time_multiplier", one.in_time[size])
            yield row, record | _trend_record(one), one.verdict


def _multiplier(found: Multiplier | None) -> str:
    if found is None:
        return MISSING
    interval = f" [{factor(found.ci[0])}, {factor(found.ci[1])}]" if found.ci else ""
    return {"at_least": "> ", "at_most": "< ", None: ""}[found.bound] + factor(found.value) + interval


def _multiplier_record(name: str, found: Multiplier | None) -> dict[str, float | None]:
    """A bound has a column of its own, so that nobody plots it as a value."""
    low, high = found.ci if found and found.ci else (None, None)
    cells = {"": None, "_ci_low": low, "_ci_high": high, "_at_least": None, "_at_most": None}
    cells |= {f"_{found.bound}" if found.bound else "": found.value} if found else {}
    return {name + suffix: value for suffix, value in cells.items()}


def _trend_record(one: Scaling) -> dict[str, Any]:
    low, high = one.slope.ci or (None, None)
    record = {"slope": one.slope.diff, "slope_ci_low": low, "slope_ci_high": high, "p_adjusted": one.slope.p_adjusted}
    return record | {"trend": one.trend, "reason": one.slope.reason, "exploratory": one.exploratory is not None}


def costs(results: Results) -> ReportTable:
    rows, records = [], []
    any_matched = any(arm.matches for arm in results.plan.arms.values())
    for name, arm in results.plan.arms.items():
        matches = "; ".join(
            f"{one.match.vary.removeprefix('model.arch.')} = {one.value} for {one.match.arm}'s "
            f"{QUANTITIES[one.match.equal]} ({notation.ratio(1 + one.residual)})"
            for one in arm.matches
        )
        row = {"arm": printable(name)} | {label: brief(arm.costs[key]) for key, label in QUANTITIES.items()}
        row["tokens"] = brief(arm.config.tokens)
        if any(other.source_flops != 0 for other in results.plan.arms.values()):
            row["pretraining FLOPs"] = "unknown" if arm.source_flops is None else brief(arm.source_flops)
        rows.append(row | ({"matched by": printable(matches) or MISSING} if any_matched else {}))
        counts = {key: arm.costs[key] for key in QUANTITIES}
        more = {"tokens": arm.config.tokens, "matched_by": matches, "source_flops": arm.source_flops}
        records.append({"arm": name, **counts, **more})
    caption = (
        "Costs of one run. FLOPs leave out the optimiser. State is the number of values kept per sequence while "
        "decoding."
    )
    return ReportTable(caption, rows, records)


def failures(results: Results) -> ReportTable:
    """The final runs that failed, then the trials that diverged or ended early. A pruned trial is no failure."""
    records = []
    for name, one in results.arms.items():
        for cause in dict.fromkeys(one.failed.values()):
            seeds = [str(seed) for seed, other in one.failed.items() if other == cause]
            label = f"seed{'s' if len(seeds) > 1 else ''} {', '.join(seeds)}"
            records.append({"arm": name, "run": label, "what happened": cause})
    for name, one in results.arms.items():
        for trial in one.trials:
            if trial.run.ending not in ("completed", "pruned"):
                label = f"trial {trial.number} ({notation.settings(trial.tuned)})"
                cause = f"{trial.run.ending}: {trial.run.tags.get(CAUSE_TAG, '')}"
                records.append({"arm": name, "run": label, "what happened": cause})
    rows = [{column: printable(text) for column, text in record.items()} for record in records]
    return ReportTable("Runs that failed or diverged.", rows, records)


def goal(results: Results) -> str:
    better = {"minimize": " (lower is better)", "maximize": " (higher is better)", None: ""}
    return printable(results.metric) + better[results.direction]


def _about_the_tests(results: Results) -> str:
    if not results.looks:
        return "The verdict follows the Holm-adjusted p; the interval is not adjusted."
    return (
        f"Each test stopped at the first of the looks ({', '.join(map(str, results.looks))} seeds) that decided it. "
        "The interval allows for the looks, and the adjusted p for both the looks and the other tests."
    )


def _test_row(results: Results, one: Tested, digits: Digits) -> dict[str, str]:
    row = {"seeds": str(len(one.differences))} if results.looks else {}
    row |= {"diff": digits.signed(one.finding.diff), "95% CI": digits.interval(one.finding.ci)}
    return row | {"adj. p": notation.p_value(one.finding.p_adjusted), "verdict": one.verdict}


def _notes(results: Results, one: Tested) -> list[str]:
    notes = [one.finding.reason] if one.finding.reason else []
    if one.finding.verdict == "equivalent":
        notes = [f"within ±{results.margin:g}, TOST p {notation.p_value(one.finding.p_equivalent)}"]
    return notes + ([f"exploratory because {one.exploratory}"] if one.exploratory else [])


def _comparison_row(results: Results, one: Comparison, digits: Digits) -> dict[str, str]:
    notes = _notes(results, one)
    if one.pretrained:
        notes.append(f"the FLOPs include the pretrained start of {notation.listed(one.pretrained)}")
    if one.differs_in:
        notes.append(f"the runs differ in {notation.listed(one.differs_in)}")
    return {
        "arm": printable(one.arm),
        "against": printable(one.against),
        **_test_row(results, one, digits),
        **{label: notation.ratio(one.cost_ratios[key]) for key, label in SHOWN_COSTS.items()},
        **({"FLOPs": "unknown"} if one.cost_ratios["train_flops"] is None else {}),
        "matching": matching(one),
        "note": printable("; ".join(notes)),
    }


def _test_record(one: Tested) -> dict[str, Any]:
    finding = one.finding
    low, high = finding.ci or (None, None)
    return (
        {"pairs": len(one.differences), "diff": finding.diff, "ci_low": low, "ci_high": high}
        | {"p": finding.p, "p_adjusted": finding.p_adjusted, "p_equivalent": finding.p_equivalent}
        | {"verdict": finding.verdict, "reason": finding.reason, "seeds_needed": finding.seeds_needed}
        | {"exploratory": one.exploratory is not None}
    )


def _comparison_record(results: Results, one: Comparison) -> dict[str, Any]:
    return (
        {"arm": one.arm, "against": one.against, "metric": results.metric}
        | _test_record(one)
        | {f"{key}_ratio": value for key, value in one.cost_ratios.items()}
        | {"matched_on": "; ".join(one.matched_on), "differs_in": "; ".join(one.differs_in)}
    )
