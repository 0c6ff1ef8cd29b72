"""The figures of benchmark scores. Each takes a finding's rows."""

from typing import Any

from matplotlib.figure import Figure

from lit_tidegsa.evaluate.harness.rows import Rows
from lit_tidegsa.util.canvas import COLOURS, GREY, INK, key, label, legend, new_figure, panels

_Z = 1.96
_INTERVAL = "95% interval over items"
_MOST_PANELS = 6


def by_metric(title: str, rows: Rows) -> Figure:
    """Draws a panel for each metric, since metrics differ in scale, with a bar for each task."""
    metrics = list(dict.fromkeys(row["metric"] for row in rows))[:_MOST_PANELS]
    groups = [[row for row in rows if row["metric"] == metric] for metric in metrics]
    figure = new_figure(0.55 + sum(0.5 + 0.17 * len(group) for group in groups), 5)
    axes = figure.subplots(len(groups), squeeze=False, height_ratios=[1 + len(group) for group in groups])[:, 0]
    for one, metric, group in zip(axes, metrics, groups, strict=True):
        _bars(one, group, [row.get("task", metric) for row in group])
        if "task" in group[0]:
            one.set_xlabel(label(metric, 60))
    return _finished(figure, title, rows, [])


def by_task(title: str, rows: Rows, mean: float) -> Figure:
    figure = new_figure(1.1 + 0.2 * len(rows), 5)
    axes = figure.add_subplot(xlabel="score")
    notes = [", not in the mean" if row.get("in mean") == "no" else "" for row in rows]
    _bars(axes, rows, [f"{row['task']} ({row['metric']}{note})" for row, note in zip(rows, notes, strict=True)])
    axes.axvline(mean, color=GREY, linestyle="--", linewidth=0.8, zorder=0.9)
    return _finished(figure, title, rows, [(key(linestyle="--", color=GREY), f"mean: {mean:.4f}")])


def by_length(title: str, rows: Rows) -> Figure:
    figure, (axes,) = panels([[title]], "length in tokens", "score")
    lengths, errors = [row["length"] for row in rows], [_Z * (row["stderr"] or 0) for row in rows]
    axes.errorbar(lengths, [row["value"] for row in rows], errors, color=COLOURS[0], marker="o", markersize=4)
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.minorticks_off()
    axes.set_ylim(-0.04, 1.04)
    legend(figure, [(key(marker="|", markersize=9, color=COLOURS[0]), _INTERVAL)])
    return figure


def _bars(axes: Any, rows: Rows, names: list[str]) -> None:
    places, values = range(len(rows)), [row["value"] for row in rows]
    axes.barh(places, values, 0.6, color=COLOURS[5])
    for place, row in enumerate(rows):
        if row.get("stderr"):
            axes.errorbar(row["value"], place, xerr=_Z * row["stderr"], color=INK, linewidth=0.9)
        if row.get("chance"):
            axes.plot(row["chance"], place, marker="|", markersize=11, markeredgewidth=1.3, color=COLOURS[1])
        text = f"{row['value']:,.4f}" if abs(row["value"]) < 1e3 else f"{row['value']:.4g}"
        axes.annotate(text, (1.02, place), xycoords=("axes fraction", "data"), va="center")
    axes.set_yticks(places, [label(name, 48) for name in names])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.grid(axis="x")
    axes.locator_params(axis="x", nbins=5)
    if all(0 <= value <= 1 for value in values):
        axes.set_xlim(0, 1)


def _finished(figure: Figure, title: str, rows: Rows, entries: list[tuple[Any, str]]) -> Figure:
    figure.axes[0].set_title(label(title, 60))
    if any(row.get("stderr") for row in rows):
        entries.append((key(linestyle="-", color=INK), _INTERVAL))
    if any(row.get("chance") for row in rows):
        entries.append((key(marker="|", markersize=9, color=COLOURS[1]), "chance"))
    if entries:
        legend(figure, entries)
    return figure
