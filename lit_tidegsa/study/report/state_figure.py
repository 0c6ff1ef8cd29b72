"""The figure of the metric against each arm's state size, which is the memory that a mixer needs while decoding."""

import itertools
import statistics
from typing import Any

from matplotlib.artist import Artist

from lit_tidegsa.study.report.notation import seeds_note
from lit_tidegsa.study.report.training_figures import legend_room
from lit_tidegsa.study.results import Results
from lit_tidegsa.study.verdicts.fairness import chance_of
from lit_tidegsa.util import canvas
from lit_tidegsa.util.canvas import COLOURS, GREY, INK, MARKERS, Picture, key, label

_MOST_TICKS = 8


def state(results: Results) -> Picture | None:
    arms = {name: arm for name, arm in results.arms.items() if arm.values}
    by_size: dict[float, list[str]] = {}
    for name, arm in arms.items():
        by_size.setdefault(arm.arm.costs["state_size"], []).append(name)
    sizes = sorted(by_size)
    # Arms that were matched on state size differ only by the match's residual, which is not worth a figure.
    if not sizes or sizes[-1] <= 1.05 * sizes[0]:
        return None

    names = {name: label(name + seeds_note(len(arm.values), results), 44) for name, arm in arms.items()}
    columns, legend_height = legend_room([*names.values(), "one seed", "chance"])
    figure = canvas.new_figure(2.6 + legend_height)
    axes = figure.add_subplot()
    least = next(size for size in sizes if size)
    if sizes[0]:
        axes.set_xscale("log", base=2)
    else:  # A user's mixer may carry nothing.
        axes.set_xscale("symlog", base=2, linthresh=least)
    scale = axes.xaxis.get_transform()
    span = float(scale.transform([sizes[-1]])[0] - scale.transform([sizes[0]])[0])

    styles = zip(itertools.cycle(COLOURS), itertools.cycle(MARKERS))
    entries: list[tuple[Artist, str]] = []
    for name, arm in arms.items():
        colour, marker = (INK, "o") if name == results.plan.baseline else next(styles)
        size = arm.arm.costs["state_size"]
        aside = (by_size[size].index(name) - (len(by_size[size]) - 1) / 2) * min(0.028, 0.15 / len(by_size[size]))
        place = scale.transform([size])[0] + span * aside
        seeds = [place + span * 0.014 * ((n + 0.5) / len(arm.values) - 0.5) for n in range(len(arm.values))]
        style: dict[str, Any] = {"color": colour, "marker": marker, "markersize": 6.5, "markerfacecolor": "none"}
        axes.plot(scale.inverted().transform(seeds), list(arm.values.values()), ".", color=colour, ms=4, mew=0)
        axes.plot(scale.inverted().transform([place]), [statistics.fmean(arm.values.values())], **style)
        entries.append((key(**style), names[name]))
    entries.append((key(marker=".", color=GREY, mew=0), "one seed"))

    chances = {
        chance_of(arm, results.metric) if results.metric.endswith("/accuracy") else None for arm in arms.values()
    }
    if len(chances) == 1 and (chance := chances.pop()) is not None:
        axes.axhline(chance, color=GREY, linestyle="--", linewidth=0.8, zorder=1)
        entries.append((key(color=GREY, linestyle="--", linewidth=0.8), "chance"))
        axes.set_ylim(-0.04, 1.04)
    ticks = sizes[:1]
    for size in sizes:
        if scale.transform([size])[0] - scale.transform([ticks[-1]])[0] > 0.8 * span / _MOST_TICKS:
            ticks.append(size)
    axes.set_xticks(ticks, [f"{size:,.0f}" for size in ticks])
    axes.minorticks_off()
    axes.grid()
    axes.set_xlabel("state size (values kept per sequence while decoding, log scale)")
    axes.set_ylabel(label(results.metric, 40))
    canvas.legend(figure, entries, columns)
    caption = (
        "Each arm's mean and its completed seeds. Arms with the same state are set side by side. Attention's state is "
        "its keys and values at the training length. The arms may differ in other costs too: see the table of costs."
    )
    return canvas.finished(figure, "state", f"{results.metric} against state size", caption)
