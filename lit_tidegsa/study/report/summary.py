"""A report's answer as MLflow runs, so that the UI's table has a row per arm and its charts have the mean curves."""

import dataclasses
import math
import statistics
from dataclasses import dataclass, field

from lit_tidegsa.study.collect import Findings, by_size
from lit_tidegsa.study.ladder import Ladder
from lit_tidegsa.study.report import tables
from lit_tidegsa.study.report.notation import Digits
from lit_tidegsa.study.results import SHOWN_COSTS, Results, Tested
from lit_tidegsa.tracking.store import Row, Store
from lit_tidegsa.tracking.tags import ROLE_TAG, STUDY_KEY_TAG
from lit_tidegsa.util.files import digest
from lit_tidegsa.util.units import brief

ORDER_TAG, KIND_TAG, _CONTENT_TAG = "tidegsa.row", "summary_of", "tidegsa.content"
_COLUMNS = (
    "verdict",
    "against",
    "diff",
    "interval",
    "mean",
    "multiplier",
    "trend",
    "seeds",
    "params",
    "FLOPs",
    "state",
)
_MOST_POINTS = 100


@dataclass
class SummaryRow:
    name: str
    kind: str
    """`arm`, or for a row that only holds a further test, `comparison` or `effect`."""
    cells: dict[str, str]
    """The row as the report writes it."""
    numbers: dict[str, float | None]
    curves: dict[str, dict[int, float]] = field(default_factory=dict)
    data: tuple[str, str] | None = None
    """The source and the fingerprint of the training data."""


def columns(found: list[SummaryRow]) -> list[str]:
    return [column for column in _COLUMNS if any(column in row.cells for row in found)]


def rows(findings: Findings) -> list[SummaryRow]:
    """Returns a row for each arm, with its first comparison, and then one for each other test."""
    found = [row for results in by_size(findings) for row in _rows(results, findings)]
    return sorted(found, key=lambda row: row.kind != "arm")


def log(found: list[SummaryRow], store: Store, experiment_id: str, key: str) -> None:
    """Stores the rows as the runs under `key`. MLflow cannot change a param, so a changed row gets a new run."""
    from lit_tidegsa.util.canvas import COLOURS  # It imports matplotlib, which `report --json` does without.

    wanted = {digest([place, dataclasses.asdict(row)]): (place, row) for place, row in enumerate(found)}
    for run in store.runs(experiment_id, key):
        if wanted.pop(run.tags.get(_CONTENT_TAG, ""), None) is None:
            store.delete(run.id)
    for content, (place, row) in wanted.items():
        tags = {ROLE_TAG: "summary", STUDY_KEY_TAG: key, ORDER_TAG: f"{place:05}", KIND_TAG: row.kind}
        tags["mlflow.runColor"] = COLOURS[place % len(COLOURS)]  # MLflow's own choice often gives two arms one colour.
        run_id = store.new_folder_run(experiment_id, row.name, tags)
        points = [Row(name, value, 0, step) for name, curve in row.curves.items() for step, value in curve.items()]
        points += [Row(name, value, 0, 0) for name, value in row.numbers.items() if value is not None]
        store.log_rows(run_id, points)
        if row.data:
            store.log_dataset(run_id, *row.data)
        store.log(run_id, row.cells, {_CONTENT_TAG: content})


def _rows(results: Results, findings: Findings) -> list[SummaryRow]:
    digits, size = Digits.of(results), results.plan.study.size
    suffix, curves = f" ({size})" if size else "", _mean_curves(results)
    found = {}
    for name, one in results.arms.items():
        cells = {"mean": digits.plain(one.mean), "seeds": str(len(one.values))}
        cells |= {column: brief(one.arm.costs[key]) for key, column in SHOWN_COSTS.items()}
        cells |= {"verdict": "baseline"} if name == results.plan.baseline else {}
        data = (one.arm.config.data.source, one.data["fingerprint"]) if "fingerprint" in one.data else None
        found[name] = SummaryRow(name + suffix, "arm", cells, {"mean": one.mean}, curves[name], data)
    along = {
        (record["arm"], record["against"]): {"multiplier": row["FLOPs multiplier"], "trend": one_trend}
        for row, record, one_trend in (tables.scaling_rows(findings) if isinstance(findings, Ladder) else ())
        if record["size"] == size
    }
    more = []
    for comparison in results.comparisons:
        row = found[comparison.arm]
        if "against" in row.cells:
            of_the_arm = {column: row.cells[column] for column in ("mean", "seeds", *SHOWN_COSTS.values())}
            more.append(row := SummaryRow(row.name, "comparison", of_the_arm, {}))
        _add_test(row, comparison, digits)
        row.cells |= {"against": comparison.against} | along.get((comparison.arm, comparison.against), {})
    for effect, shown in zip(results.effects, tables.effects(results, short=True).rows, strict=True):
        more.append(SummaryRow(shown["effect"] + suffix, "effect", {}, {}))
        _add_test(more[-1], effect, digits)
    return [*found.values(), *more]


def _add_test(row: SummaryRow, test: Tested, digits: Digits) -> None:
    finding = test.finding
    row.cells |= {"diff": digits.signed(finding.diff), "interval": digits.interval(finding.ci), "verdict": test.verdict}
    low, high = finding.ci or (None, None)
    row.numbers |= {"diff": finding.diff, "ci_low": low, "ci_high": high}


def _mean_curves(results: Results) -> dict[str, dict[str, dict[int, float]]]:
    """Returns each arm's mean of each metric over its completed seeds, at some of the steps that they all logged."""
    found: dict[str, dict[str, dict[int, float]]] = {name: {} for name in results.arms}
    accuracy = ["val/accuracy"] if results.metric.endswith("/accuracy") else []
    for metric in (*accuracy, "val/loss", "train/loss"):
        for name, one in results.arms.items():
            by_seed = list(results.experiment.histories([run.id for run in one.runs.values()], metric).values())
            if steps := sorted(set.intersection(*map(set, by_seed))) if by_seed else []:
                kept = sorted(steps[:: -math.ceil(len(steps) / _MOST_POINTS)])
                found[name][f"mean {metric}"] = {step: statistics.fmean(x[step] for x in by_seed) for step in kept}
    return found
