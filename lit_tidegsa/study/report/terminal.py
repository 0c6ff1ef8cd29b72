"""The report as the terminal shows it. It is meant to fit a screen, and leaves the details to the page."""

from collections.abc import Mapping
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from lit_tidegsa.study.collect import Findings, by_size
from lit_tidegsa.study.ladder import Ladder
from lit_tidegsa.study.report import ladder_answer, tables, trained
from lit_tidegsa.study.report.links import CURVES, LOCAL_UI, TABLE
from lit_tidegsa.study.report.notation import counted
from lit_tidegsa.study.results import SHOWN_COSTS, Results
from lit_tidegsa.util.console import plain_table, printable

_STYLES = {"better": "bold green", "worse": "bold red", "equivalent": "bold blue", "inconclusive": "yellow"}
_BESIDE_THE_NAMES = ("seeds", "diff", "95% CI", "adj. p", "verdict")
_GAP = 2
_MOST_IN_FULL = 8
"""With more tests than this, each gets one line."""
_MOST_ITEMS = 8

_Line = tuple[str, dict[str, str], list[str]]
"""A test's name, its cells, and the remarks below it."""


def print_findings(console: Console, findings: Findings) -> None:
    title, said, cautions = ladder_answer.opening(findings)
    console.print()
    _prose(console, f"{printable(title)}: {tables.goal(by_size(findings)[-1])}", "bold underline")
    for text, style in ((said.lead, "bold"), (said.rest, "")):
        if text:
            _prose(console, text, style)
    console.print()
    if isinstance(findings, Ladder):
        _ladder(console, findings)
    else:
        _size(console, findings)

    failed = [
        f"{row['arm']} {row['run']}{f' ({one.plan.study.size})' if one is not findings else ''}: {row['what happened']}"
        for one in by_size(findings)
        for row in tables.failures(one).rows
    ]
    _list(console, "Failed runs", failed, "red")
    _list(console, "Cautions", list(map(printable, cautions)), "yellow")


def print_places(console: Console, page: Path, links: Mapping[str, str]) -> None:
    """Prints the page's path and the MLflow links. Each stays whole on its line, so it can be clicked or copied."""
    places = {"The page": [printable(str(page))]}
    if addresses := [links[title] for title in (TABLE, CURVES) if title in links]:
        what = "The verdicts and the mean curves" if addresses[1:] else "The verdicts"
        places[f"{what} in MLflow{', once `tidegsa ui` runs' if addresses[0].startswith(LOCAL_UI) else ''}"] = addresses
    console.print()
    for label, lines in places.items():
        _prose(console, f"{label}:", "bold")
        console.print(Text("\n".join(lines)), soft_wrap=True)


def _size(console: Console, results: Results) -> None:
    _facts(console, results.plan.baseline, trained.facts(results))
    _table(console, tables.arms(results).rows, {"mean": results.metric})
    lines: list[_Line] = []
    for row in tables.comparisons(results).rows:
        costs = ", ".join(f"{label} {row[label]}" for label in SHOWN_COSTS.values())
        lines.append((f"{row['arm']} vs {row['against']}", row, [f"{row['matching']}: {costs}", row["note"]]))
    effects = tables.effects(results, short=True).rows
    _tests(console, lines + [(row["effect"], row, [row["matching"], row["note"]]) for row in effects])


def _ladder(console: Console, ladder: Ladder) -> None:
    each = [trained.facts(results) for results in ladder.sizes.values()]
    shared = {name: text for name, text in each[0].items() if all(one[name] == text for one in each)}
    _facts(console, ladder.top.plan.baseline, shared)
    for size, facts in zip(ladder.sizes, each, strict=True):
        _prose(console, f"  {printable(size)}: {'; '.join(text for name, text in facts.items() if name not in shared)}")
    others = [name for name in ladder.top.arms if name != ladder.top.plan.baseline]
    _prose(console, "; ".join(f"{printable(name)}: {trained.difference(ladder.top, name)}" for name in others) + ".")
    rows = tables.scaling(ladder).rows
    for one in ladder.scaling:
        console.print()
        _prose(console, printable(f"{one.arm} vs {one.against}: {one.verdict}"), "bold")
        own = [row for row in rows if (row["arm"], row["against"]) == (printable(one.arm), printable(one.against))]
        shown = [{key: row[key] for key in row if key not in ("arm", "against", "95% CI", "note")} for row in own]
        _table(console, shown, {"FLOPs multiplier": "× FLOPs", "wall-time multiplier": "× wall time"})


def _facts(console: Console, baseline: str, facts: Mapping[str, str]) -> None:
    listed = "; ".join(f"{name} {text}" for name, text in facts.items())
    _prose(console, f"The baseline is {printable(baseline)}: {listed}.")


def _table(console: Console, rows: list[dict[str, str]], headings: Mapping[str, str]) -> None:
    text = tuple(index for index, name in enumerate(rows[0]) if tables.ReportTable.is_text(name))
    table = plain_table(*(printable(headings.get(name, name)) for name in rows[0]), text=text)
    for row in rows:
        table.add_row(*(Text(cell, _STYLES.get(cell, "") if key == "verdict" else "") for key, cell in row.items()))
    console.print(table)


def _tests(console: Console, lines: list[_Line]) -> None:
    """Prints a line of numbers for each test, and its costs below. One line would not fit in 80 columns."""
    if not lines:
        return
    if is_brief := len(lines) > _MOST_IN_FULL:
        lines = [(name + " *" * remarks[0].startswith("unmatched"), row, []) for name, row, remarks in lines]
    columns = [key for key in _BESIDE_THE_NAMES if key in lines[0][1]]
    widths = {key: max(len(key), *(len(row[key]) for _, row, _ in lines)) for key in columns}
    taken = sum(widths.values()) + _GAP * len(widths)
    first = min(max(map(cell_len, ["comparison", *(name for name, _, _ in lines)])), max(10, console.width - taken))

    def line(name: str, cells: dict[str, str], style: str = "") -> None:
        grid = Table.grid(padding=(0, _GAP))
        grid.add_column(width=first, overflow="fold")
        for key in widths:
            grid.add_column(justify="left" if key == "verdict" else "right", min_width=widths[key], overflow="fold")
        grid.add_row(Text(name), *(Text(cells[key], _STYLES.get(cells[key], "")) for key in widths), style=style)
        console.print(grid)

    console.print()
    line("comparison", {key: key for key in widths}, "bold")
    console.print(("-" if console.options.ascii_only else "─") * min(first + taken, console.width))
    for name, row, remarks in lines:
        line(name, row)
        for text in filter(None, remarks):
            console.print(Padding(Text(text, "dim"), (0, 0, 0, 2), expand=False))
    if is_brief:
        marked = "* Unmatched in cost. " if any(name.endswith(" *") for name, _, _ in lines) else ""
        _prose(console, f"{marked}The page has the costs and notes of each comparison.", "dim")


def _list(console: Console, heading: str, items: list[str], style: str) -> None:
    if items:
        console.print()
        _prose(console, heading, f"bold {style}")
    if left := len(items[_MOST_ITEMS:]):
        items = [*items[:_MOST_ITEMS], f"The page has {counted(left, 'more line')}."]
    for item in items:
        if console.is_terminal:
            grid = Table.grid("", "", padding=(0, 1))
            grid.columns[1].overflow = "fold"
            grid.add_row("-", Text(item))
            console.print(grid)
        else:
            _prose(console, f"- {item}")


def _prose(console: Console, text: str, style: str = "") -> None:
    """Prints a paragraph. It wraps at words in a terminal, and stays on one line in a pipe."""
    console.print(Text(text, style), soft_wrap=not console.is_terminal)
