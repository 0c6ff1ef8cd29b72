"""Figures of the differences between arms: overall, by token frequency and by size."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from lit_tidegsa.study.report import effect_words
from lit_tidegsa.study.report.answer import matching
from lit_tidegsa.study.report.notation import seeds_note, short_exponent
from lit_tidegsa.study.report.series import decile_differences, decile_split
from lit_tidegsa.study.results import Comparison, Results, Tested
from lit_tidegsa.train.scores import DECILES
from lit_tidegsa.util import canvas
from lit_tidegsa.util.canvas import GREY, INK, Picture, key, label

VERDICTS = {
    "better": ("#007A5A", "D"),
    "worse": ("#C44E00", "s"),
    "equivalent": ("#0072B2", "^"),
    "inconclusive": ("#555555", "o"),
}
"""The colour and marker of each verdict."""

SEED: dict[str, Any] = {"marker": "o", "markersize": 2.4, "mew": 0, "color": INK, "alpha": 0.55, "linestyle": "none"}
_MARGIN = "#E1ECF4"


def forest(results: Results) -> Picture | None:
    comparisons = results.comparisons
    if not any(one.differences for one in comparisons):
        return None
    titles = [_title(results, one, len(one.differences)) for one in comparisons]
    names = [(" " if len(" ".join(two)) <= 34 else "\n").join(label(part, 34) for part in two) for two in titles]
    figure = _rows(results, comparisons, names, list(map(matching, comparisons)), "the first arm")
    caption = (
        "Each row is the first arm minus the second, paired by seed. The interval is for that comparison alone, while "
        "the verdict allows for all of them, so an interval may miss zero and still be inconclusive."
    )
    return canvas.finished(figure, "forest", "Differences, seed by seed", caption)


def grid_effects(results: Results) -> Picture | None:
    effects = results.effects
    if not any(one.differences for one in effects):
        return None
    grids = [[one.of.grid] if len({x.of.grid for x in effects}) > 1 else [] for one in effects]
    names = [
        "\n".join(label(x, 48) for x in grid + effect_words.name(one)) for grid, one in zip(grids, effects, strict=True)
    ]
    remarks = [
        "interaction" if one.of.factors[1:] else "unmatched" if effect_words.costs(one) else "main effect"
        for one in effects
    ]
    figure = _rows(results, effects, names, remarks, "the value after the arrow")
    size = f" at {results.plan.study.size}" if results.plan.study.size else ""
    return canvas.finished(figure, "effects", f"Main effects and interactions{size}", effect_words.DEFINITION)


def _rows(results: Results, comparisons: Sequence[Tested], names: list[str], remarks: list[str], first: str) -> Figure:
    """Draws a forest plot. `first` names what a difference on the good side of zero favours."""
    lines = max(2, 1 + max(name.count("\n") for name in names))
    figure = canvas.new_figure(0.85 + len(comparisons) * (0.07 + 0.135 * lines))
    axes = figure.add_subplot()
    axes.axvline(0, color=INK, linewidth=0.7)
    if results.margin:
        axes.axvspan(-results.margin, results.margin, color=_MARGIN, linewidth=0, zorder=0)
    for row, one in enumerate(comparisons):
        colour = VERDICTS[one.finding.verdict][0]
        axes.plot(list(one.differences.values()), [row + 0.24] * len(one.differences), **SEED)
        if one.finding.ci:
            axes.plot(one.finding.ci, [row, row], color=colour, linewidth=1.5, solid_capstyle="butt")
        if one.finding.diff is not None:
            axes.plot(one.finding.diff, row, **_mean_style(one))
        beside: dict[str, Any] = {"xy": (1.02, row), "xycoords": axes.get_yaxis_transform(), "fontsize": 7}
        axes.annotate(one.verdict, color=colour, fontweight="bold", va="bottom", **beside)
        axes.annotate(remarks[row], color=GREY, va="top", xytext=(0, -1), textcoords="offset points", **beside)
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    axes.locator_params(axis="x", nbins=6)
    side = "left" if results.direction == "minimize" else "right"
    hint = f" ({side} favours {first})" if results.direction else ""
    axes.set_xlabel(label(f"difference in {results.metric}{hint}", 60))
    mean = key(marker="o", color=GREY, linestyle="-")
    _legend(figure, [(mean, "mean and 95% CI")], _any_hollow(comparisons), {results.margin})
    return figure


def deciles(results: Results) -> Picture | None:
    found = [(one, parts) for one in results.comparisons if (parts := decile_differences(results, one))]
    if not found:
        return None
    figure, panels = canvas.panels(
        [_title(results, one, max(len(part.by_seed) for part in parts)) for one, parts in found],
        f"token-frequency decile (0 is the rarest, {DECILES - 1} the commonest)",
        f"difference in {decile_split(results)}/loss",
    )
    colour = canvas.COLOURS[0]
    for axes, (_, parts) in zip(panels, found, strict=True):
        axes.axhline(0, color=INK, linewidth=0.7)
        spans = [(part.decile, part.mean - part.reach, part.mean + part.reach) for part in parts if part.reach]
        if spans:
            axes.vlines(*zip(*spans, strict=True), color=colour, linewidth=3.5, alpha=0.3)
        points = [(part.decile, value) for part in parts for value in part.by_seed]
        axes.plot(*zip(*points, strict=True), **SEED)
        places, means = [part.decile for part in parts], [part.mean for part in parts]
        axes.plot(places, means, "o-", color=colour, markersize=3, mfc=colour if spans else "white")
        axes.set_xticks(range(0, DECILES, 1 if len(found) <= 9 else 3))
        axes.set_xlim(-0.6, DECILES - 0.4)
    canvas.share_scale(panels)
    mean, interval = key(marker="o", color=colour, linestyle="-"), Patch(color=colour, alpha=0.3, linewidth=0)
    hollow = not all(any(part.reach for part in parts) for _, parts in found)
    _legend(figure, [(mean, "mean"), (interval, "95% CI")], hollow, set())
    caption = (
        "The first arm's loss minus the second's, so a point below zero favours the first. A decile is a tenth of "
        "the token types seen in training, so the rare ones hold few tokens. The intervals are not adjusted for the "
        "number of deciles: read them as a description, not as tests."
    )
    return canvas.finished(figure, "deciles", "Differences by token frequency", caption)


def sizes(all_sizes: list[Results]) -> Picture | None:
    ordered = sorted(all_sizes, key=_baseline_flops)
    effects: dict[tuple[str, str], dict[float, Comparison]] = {}
    for place, results in enumerate(ordered):
        for one in results.comparisons:
            if one.differences:
                effects.setdefault((one.arm, one.against), {})[place] = one
    if len({place for by_size in effects.values() for place in by_size}) < 2:
        return None
    figure, panels = canvas.panels(
        [(arm, f"vs {against}") for arm, against in effects],
        "size, and the training FLOPs of its baseline",
        f"difference in {ordered[0].metric}",
    )
    # "7.6B" under a size would be read as its parameters.
    flops = [short_exponent(f"{_baseline_flops(one):.1e}") for one in ordered]
    ticks = [f"{label(one.plan.study.size or '', 12)}\n{count}" for one, count in zip(ordered, flops, strict=True)]
    for axes, by_size in zip(panels, effects.values(), strict=True):
        axes.axhline(0, color=INK, linewidth=0.7)
        for place, results in enumerate(ordered):
            if results.margin:
                span = [place - 0.5, place + 0.5]
                axes.fill_between(span, -results.margin, results.margin, color=_MARGIN, linewidth=0, zorder=0)
        draw_by_size(axes, by_size, lambda place: place + 0.1)
        axes.set_xticks(range(len(ordered)), ticks, rotation=0 if len(ordered) <= 3 else 90)
        axes.set_xlim(-0.5, len(ordered) - 0.5)
    canvas.share_scale(panels)
    drawn = [one for by_size in effects.values() for one in by_size.values()]
    verdict_legend(figure, drawn, {one.margin for one in ordered})
    caption = (
        f"The first arm minus the second, with its 95% interval{favours(ordered[0])}. "
        "Sizes are in order of compute and evenly spaced, so slopes are not to scale."
    )
    return canvas.finished(figure, "sizes", "Effects by size", caption)


def favours(results: Results) -> str:
    side = "below" if results.direction == "minimize" else "above"
    return f": {side} zero favours the first" if results.direction else ""


def verdict_legend(figure: Figure, drawn: list[Comparison], margins: set[float | None]) -> None:
    seen = {one.finding.verdict for one in drawn}
    keys = [(key(marker=marker, color=colour), name) for name, (colour, marker) in VERDICTS.items() if name in seen]
    _legend(figure, list(keys), _any_hollow(drawn), margins)


def draw_by_size(axes: Axes, by_size: Mapping[float, Comparison], beside: Callable[[float], float]) -> None:
    """Draws each comparison at its place on the x axis, and its seeds at the place `beside` that."""
    means = {place: one.finding.diff for place, one in by_size.items() if one.finding.diff is not None}
    axes.plot(list(means), list(means.values()), color=GREY, linewidth=0.7)
    for place, one in by_size.items():
        colour = VERDICTS[one.finding.verdict][0]
        axes.plot([beside(place)] * len(one.differences), list(one.differences.values()), **SEED)
        if one.finding.ci:
            axes.plot([place, place], one.finding.ci, color=colour, linewidth=1.5, solid_capstyle="butt")
        axes.plot(place, means[place], **_mean_style(one))
        if one.exploratory:
            above: dict[str, Any] = {"xycoords": axes.get_xaxis_transform(), "ha": "center", "va": "top"}
            axes.annotate("exploratory", (place, 0.99), color=GREY, fontsize=6, **above)


def _any_hollow(drawn: Sequence[Tested]) -> bool:
    return any(one.differences and not one.finding.ci for one in drawn)


def _legend(figure: Figure, entries: list[tuple[Artist, str]], hollow: bool, margins: set[float | None]) -> None:
    entries = [*entries, (key(**SEED), "one seed")]
    if hollow:
        entries.append((key(marker="o", color=GREY, markerfacecolor="white"), "no interval"))
    if given := [margin for margin in margins if margin]:
        entries.append((Patch(color=_MARGIN), f"margin ±{given[0]:g}" if len(given) == 1 else "margin"))
    canvas.legend(figure, entries)


def _mean_style(one: Tested) -> dict[str, Any]:
    """Returns the marker style of a mean.

    It is hollow if there is no interval, which could otherwise be mistaken for an interval too narrow to see.
    """
    colour, marker = VERDICTS[one.finding.verdict]
    face = colour if one.finding.ci else "white"
    return {"marker": marker, "markersize": 4.5, "color": colour, "markerfacecolor": face}


def _title(results: Results, one: Comparison, seeds: int) -> tuple[str, str]:
    return one.arm, f"vs {one.against}{seeds_note(seeds, results)}"


def _baseline_flops(results: Results) -> float:
    return results.plan.arms[results.plan.baseline].costs["train_flops"]
