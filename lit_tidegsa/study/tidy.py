"""A study's results as tidy tables, with a row for each observation: what `lit_tidegsa.results` and a bundle give."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lit_tidegsa.study.collect import Findings, by_size, collect, open_study, questions
from lit_tidegsa.study.ladder import Ladder
from lit_tidegsa.study.report import tables
from lit_tidegsa.study.results import Results
from lit_tidegsa.tracking.tags import REUSED_TAG

if TYPE_CHECKING:
    import pandas

Record = dict[str, Any]

CURVE_METRICS = [f"train/{name}" for name in ("loss", "loss_max", "lr", "grad_norm", "seconds")]
CURVE_METRICS += [f"val/{name}" for name in ("loss", "bpb", "accuracy")]
_KEYS = {
    "runs": ("size", "arm", "seed", "run_id", "ended"),
    "curves": ("size", "arm", "seed", "run_id", "metric", "step", "tokens", "flops", "value"),
    "trials": ("size", "arm", "trial", "run_id", "ended", "metric", "value", "best"),
    "comparisons": ("size", "arm", "against", "diff", "ci_low", "ci_high", "p", "p_adjusted", "verdict"),
    "effects": ("size", "grid", "keys", "diff", "ci_low", "ci_high", "p", "p_adjusted", "verdict"),
    "scaling": ("arm", "against", "size", "multiplier", "slope", "trend"),
}
"""The columns that a table has even when it is empty."""


@dataclass(frozen=True, eq=False, repr=False)
class Frames:
    runs: "pandas.DataFrame"
    """A row for each final run that completed or failed, with its tuned settings, costs and final metrics."""
    curves: "pandas.DataFrame"
    """A row for each completed final run, metric and step."""
    trials: "pandas.DataFrame"
    """A row for each tuning trial that has ended."""
    comparisons: "pandas.DataFrame"
    effects: "pandas.DataFrame"
    scaling: "pandas.DataFrame"
    """For a ladder, a row for each comparison and size."""

    def __repr__(self) -> str:
        return f"Frames({', '.join(f'{name}: {len(frame)} rows' for name, frame in vars(self).items())})"


def frames(path: Path, sizes: Sequence[str], metric: str | None) -> Frames:
    import pandas

    studies, experiment = open_study(path, sizes)
    found = tidy_rows([collect(question, experiment, metric) for question in questions(studies)])
    return Frames(
        **{name: pandas.DataFrame(rows, columns=None if rows else _KEYS[name]) for name, rows in found.items()}
    )


def tidy_rows(reports: Sequence[Findings]) -> dict[str, list[Record]]:
    """Returns the rows of each table of `Frames`."""
    makers = {
        "runs": _runs,
        "curves": _curves,
        "trials": _trials,
        "comparisons": lambda results: iter(tables.comparisons(results).records),
        "effects": lambda results: iter(tables.effects(results).records),
    }
    sizes = [results for findings in reports for results in by_size(findings)]
    found = {
        name: [{"size": results.plan.study.size} | row for results in sizes for row in make(results)]
        for name, make in makers.items()
    }
    ladders = [one for one in reports if isinstance(one, Ladder)]
    return found | {"scaling": [row for one in ladders for row in tables.scaling(one).records]}


def _runs(results: Results) -> Iterator[Record]:
    for name, one in results.arms.items():
        facts = (one.best.tuned if one.best else {}) | one.arm.costs | {"tokens": one.arm.config.tokens}
        for seed in one.seeds:
            row = {"arm": name, "seed": seed}
            if run := one.runs.get(seed):
                row |= {"run_id": run.id, "ended": "completed", "reused_from": run.tags.get(REUSED_TAG)}
                yield row | facts | dict(sorted(run.metrics.items()))
            elif seed in one.failed:  # Its last scores are from midway, so they are left out.
                yield row | {"run_id": None, "ended": one.failed[seed], "reused_from": None} | facts


def _curves(results: Results) -> Iterator[Record]:
    runs = {run.id: run for one in results.arms.values() for run in one.runs.values()}
    for metric in CURVE_METRICS:
        histories = results.experiment.histories([key for key, run in runs.items() if metric in run.metrics], metric)
        for name, one in results.arms.items():
            per_step, per_token = one.arm.config.tokens_per_step, one.arm.costs["flops_per_token"]
            for seed, run in one.runs.items():
                row = {"arm": name, "seed": seed, "run_id": run.id, "metric": metric}
                for step, value in histories.get(run.id, {}).items():
                    spent = {"step": step, "tokens": step * per_step, "flops": float(step * per_step * per_token)}
                    yield row | spent | {"value": value}


def _trials(results: Results) -> Iterator[Record]:
    spec = results.plan.study.spec
    for name, one in results.arms.items():
        for trial in one.trials:
            row = {"arm": name, "trial": trial.number, "run_id": trial.run.id, "ended": str(trial.run.ending)}
            yield row | {"metric": spec.tuning_goal[0], "value": trial.value, "best": trial is one.best} | trial.tuned
