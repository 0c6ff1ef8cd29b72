"""Figures of a ladder, with compute drawn to scale."""

import itertools
import math
import statistics
from collections.abc import Callable

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from lit_tidegsa.study.ladder import Ladder
from lit_tidegsa.study.report.effect_figures import SEED, draw_by_size, favours, verdict_legend
from lit_tidegsa.study.report.notation import factor, short_exponent
from lit_tidegsa.study.report.training_figures import legend_room
from lit_tidegsa.study.verdicts.arm_results import ArmResult
from lit_tidegsa.util import canvas
from lit_tidegsa.util.canvas import COLOURS, GREY, INK, MARKERS, Picture, key, label


def loss_by_compute(ladder: Ladder) -> Picture | None:
    """Draws each arm's final metric against its FLOPs and wall time, with the first comparison's multipliers."""
    by_arm: dict[str, dict[str, ArmResult]] = {}
    for size, results in ladder.sizes.items():
        for name, one in results.arms.items():
            if one.values:
                by_arm.setdefault(name, {})[size] = one
    if not by_arm:
        return None
    costs: dict[str, Callable[[ArmResult], float]] = {"training FLOPs": lambda one: one.flops}
    if all(min(one.logged("train/seconds"), default=0) > 0 for at in by_arm.values() for one in at.values()):
        costs["wall time in seconds"] = lambda one: statistics.geometric_mean(one.logged("train/seconds"))
    columns, legend_height = legend_room([label(name, 44) for name in by_arm])
    figure = canvas.new_figure(2.7 + legend_height)
    panels = figure.subplots(1, len(costs), sharey=True, squeeze=False)[0]

    styles, entries = zip(itertools.cycle(COLOURS), itertools.cycle(MARKERS)), list[tuple[Artist, str]]()
    for name, sizes in by_arm.items():
        colour, marker = (INK, "o") if name == ladder.top.plan.baseline else next(styles)
        for axes, cost in zip(panels, costs.values(), strict=True):
            means = [statistics.fmean(one.values.values()) for one in sizes.values()]
            axes.plot(list(map(cost, sizes.values())), means, color=colour, marker=marker, markersize=4, linewidth=1)
            for one in sizes.values():
                axes.plot([cost(one)] * len(one.values), list(one.values.values()), **SEED | {"color": colour})
        entries.append((key(color=colour, marker=marker, linestyle="-"), label(name, 44)))

    caption = "Each marker is an arm's mean at the end of training at one size, and the small dots are its seeds."
    for main in [one for one in ladder.scaling if not one.exploratory and not one.obstacle][:1]:
        for axes, cost, found in zip(panels, costs.values(), (main.in_flops, main.in_time), strict=False):
            for size, multiplier in found.items():
                if multiplier and not multiplier.bound:
                    one = by_arm[main.arm][size].on(main.seeds)
                    _span(axes, cost(one), multiplier.value, statistics.fmean(one.values.values()))
        caption += f" A grey line spans the compute multiplier of {main.arm} against {main.against}."
    for axes, title in zip(panels, costs, strict=True):
        _log_axis(axes)
        axes.set_xlabel(f"{title} (log scale)")
        axes.grid()
    panels[0].set_ylabel(label(ladder.top.metric, 40))
    canvas.legend(figure, entries, columns)
    return canvas.finished(figure, "scaling", f"{ladder.top.metric} against compute", caption)


def trends(ladder: Ladder) -> Picture | None:
    shown = [one for one in ladder.scaling if sum(bool(x.differences) for x in one.comparisons.values()) > 1]
    if not shown:
        return None
    titles = [(one.arm, f"vs {one.against}: {one.verdict}") for one in shown]
    figure, panels = canvas.panels(
        titles, "training FLOPs of the second arm (log scale)", f"difference in {ladder.top.metric}"
    )
    for axes, one in zip(panels, shown, strict=True):
        drawn = {ladder.sizes[size].arms[one.against].flops: x for size, x in one.comparisons.items() if x.differences}
        axes.axhline(0, color=INK, linewidth=0.7)
        draw_by_size(axes, drawn, lambda flops: 1.1 * flops)
        _log_axis(axes)
        axes.margins(x=0.12)
    canvas.share_scale(panels)
    verdict_legend(figure, [x for one in shown for x in one.comparisons.values()], set())
    caption = f"The first arm minus the second, with its 95% interval{favours(ladder.top)}."
    return canvas.finished(figure, "trend", "The difference against compute", caption)


def _span(axes: Axes, cost: float, multiplier: float, loss: float) -> None:
    axes.plot([cost, cost * multiplier], [loss, loss], color=GREY, linewidth=0.8, marker="|", markevery=[1], zorder=1)
    place = (cost * max(1, multiplier), loss)
    axes.annotate(f"×{factor(multiplier)}", place, (5, 2), textcoords="offset points", color=GREY, fontsize=7)


def _log_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    decades = math.log10(axes.dataLim.x1 / axes.dataLim.x0)
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if decades > 2 else (1, 3) if decades > 1 else (1, 2, 3, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: short_exponent(f"{x:.4g}")))
    axes.xaxis.set_minor_formatter(NullFormatter())
