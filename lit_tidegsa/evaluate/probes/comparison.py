"""`--against`: one probe's curves for two models, and their difference."""

from dataclasses import replace

from lit_tidegsa.evaluate.probes.figures import figure, series
from lit_tidegsa.evaluate.probes.result import Result, Row


def compared(ours: Result, theirs: Result, name: str, other: str) -> Result:
    """Compares two models' results: each metric becomes this model's minus the other's.

    Points that only one model has are left out.
    """
    rows: list[Row] = []
    tops, bottoms = [], []
    for curve, other_curve in zip(ours.curves, theirs.curves, strict=True):
        others = {row[curve.x]: row.get(curve.y) for row in other_curve.rows}
        both = [(row[curve.x], row.get(curve.y), others.get(row[curve.x])) for row in curve.rows]
        what = f"{curve.title}: {curve.y}" if curve.title else curve.y
        points = [
            {"curve": what, curve.x: x, "model": a, "against": b, "difference": a - b, "ratio": a / b if b else None}
            for x, a, b in both
            if a is not None and b is not None
        ]
        rows += points
        bare = replace(curve, error=None, note=None)
        lines = series(points, curve.x, {"model": "model", "against": "against"})
        tops.append(replace(bare, rows=lines, y="value", by="line"))
        linear = curve.log.replace("y", "")
        bottoms.append(
            replace(bare, rows=points, y="difference", y_label="model − against", log=linear, from_zero=True)
        )
    across = min(len(tops), 3)
    panels = [one for at in range(0, len(tops), across) for row in (tops, bottoms) for one in row[at : at + across]]
    return Result(
        {key: value - theirs.metrics[key] for key, value in ours.metrics.items() if key in theirs.metrics},
        rows,
        figure(*panels, columns=max(2, across)),
        f"Each metric is {name} (model) minus {other} (against), on the same input. {ours.caption}",
        ours.inputs,
    )
