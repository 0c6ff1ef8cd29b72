"""The style that all figures share, and the code that saves them as PDF and SVG."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from lit_tidegsa.util.console import log, printable

WIDTH = 6.75
"""Inches: the text width of a two-column paper."""
INK, GREY = "#222222", "#767676"
# Okabe and Ito's colours, which colour-blind readers can tell apart, without the yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#6A3D9A")
MARKERS = "osD^vP<>X"

_LONGEST_LABEL = 120
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.labelsize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7.5,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#E8E8E8",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.2,
    "text.hinting": "none",  # So that the layout measures text as PDF and SVG will set it.
    "text.parse_math": False,  # A name may hold dollar signs.
    "pdf.fonttype": 42,  # Conferences refuse Type 3 fonts.
    "svg.fonttype": "none",
    "svg.hashsalt": "lit_tidegsa",
}


@dataclass(frozen=True)
class Picture:
    name: str
    title: str
    caption: str
    svg: bytes
    pdf: bytes


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    """Applies our style to the figures drawn inside it.

    It ignores the user's matplotlibrc, which might send names through TeX.
    """
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", message="Glyph .* missing")
        yield
    if any("Glyph" in str(one.message) for one in caught):
        log.warning("the PDF figures' font lacks some characters of the names; the page and the SVG files have them")
    for one in caught:
        if "Glyph" not in str(one.message):
            warnings.warn_explicit(one.message, one.category, one.filename, one.lineno)


def finished(figure: Figure, name: str, title: str, caption: str) -> Picture:
    svg, pdf = io.BytesIO(), io.BytesIO()
    ConstrainedLayoutEngine().execute(figure)
    figure.set_layout_engine(None)  # Otherwise each file costs another layout and a trial drawing.
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Picture(name, printable(title), printable(caption), svg.getvalue(), pdf.getvalue())


def new_figure(height: float, width: float = WIDTH) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def panels(titles: Sequence[Sequence[str]], x_label: str, y_label: str) -> tuple[Figure, list[Axes]]:
    """A titled panel for each entry, on one vertical scale, with room above them for a legend."""
    columns = 2 if len(titles) == 4 else min(len(titles), 3 if len(titles) in (3, 5, 6, 9) else 4)
    rows = math.ceil(len(titles) / columns)
    room = min(44, 88 // columns)
    between = " " if all(len(" ".join(title)) <= room for title in titles) else "\n"
    texts = [between.join(label(part, room) for part in title) for title in titles]
    lines = 1 + max(text.count("\n") for text in texts)
    figure = new_figure(0.65 + rows * (1.45 + 0.13 * lines), WIDTH if columns > 1 else 4.2)
    # Axes that matplotlib shares take time quadratic in their number, so `share_scale` does it afterwards.
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(len(titles))]
    for index, (one, text) in enumerate(zip(axes, texts, strict=True)):
        one.set_title(text, y=1)
        one.grid(axis="y")
        one.locator_params(axis="y", nbins=5)
        one.tick_params(labelleft=index % columns == 0)
    figure.supxlabel(label(x_label, 70))
    figure.supylabel(label(y_label, 34 * min(rows, 2)), multialignment="center")
    return figure, axes


def share_scale(axes: Sequence[Axes]) -> None:
    if ends := [end for one in axes if math.isfinite(one.dataLim.y0) for end in one.get_ylim()]:
        room = 0.04 * (max(ends) - min(ends))
        for one in axes:
            one.set_ylim(min(ends) - room, max(ends) + room)


def legend(figure: Figure, entries: Sequence[tuple[Artist, str]], columns: int | None = None) -> None:
    """Adds a legend above the plots. Labels are set afterwards, as matplotlib skips one that starts with `_`."""
    handles = [handle for handle, _ in entries]
    made = figure.legend(
        handles,
        ["-"] * len(entries),
        loc="outside upper center",
        ncols=columns or len(entries),
        columnspacing=1.2,
        handletextpad=0.5,
    )
    for text, (_, name) in zip(made.get_texts(), entries, strict=True):
        text.set_text(name)


def key(**style: Any) -> Line2D:
    """A marker or line for a legend."""
    return Line2D([], [], **{"linestyle": "none", "markersize": 4.5, **style})


def label(text: str, width: int) -> str:
    """Wraps text to `width`. A very long name loses its middle, because the names in a grid differ at their ends."""
    text = printable(text)
    if len(text) > _LONGEST_LABEL:
        text = f"{text[: _LONGEST_LABEL // 2]}…{text[-_LONGEST_LABEL // 2 :]}"
    return textwrap.fill(text, width)
