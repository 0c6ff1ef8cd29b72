"""Renders a finding for the terminal, and as files."""

import csv
import io
import re

from rich.console import Console
from rich.table import Table
from rich.text import Text

from lit_tidegsa.evaluate.finding import Finding
from lit_tidegsa.util.canvas import house_style
from lit_tidegsa.util.console import inert, plain_table, printable

Value = str | int | float | None

_MOST_ROWS = 40
_MOST_METRICS = 12
_DPI = 200


def show(console: Console, finding: Finding) -> None:
    """Prints a finding's key, table, metrics and caption. Long output is truncated, and the files have all of it."""
    console.print(Text(printable(finding.key), "bold underline"), soft_wrap=True)
    if finding.rows:
        console.print(_table(finding.rows[:_MOST_ROWS]))
        if len(finding.rows) > _MOST_ROWS:
            console.print(Text(f"and {len(finding.rows) - _MOST_ROWS:,} more rows, in the CSV file", "dim"))
    # A metric that the table shows is not repeated. An overall metric, which has a plain name, is printed anyway, since
    # it may equal a cell by chance.
    shown = {value for row in finding.rows[:_MOST_ROWS] for value in row.values()}
    others = [
        f"{printable(name)} {_text(value)}"
        for name, value in finding.metrics.items()
        if value not in shown or not (name in shown or re.search(r"[./\d]|_stderr$", name))
    ]
    if len(others) > _MOST_METRICS:
        others[_MOST_METRICS:] = [f"and {len(others) - _MOST_METRICS:,} more"]
    for text, style in ((", ".join(others), "bold"), (printable(finding.caption), "dim")):
        if text:
            console.print(Text(text, style), soft_wrap=not console.is_terminal)
    console.print()


def files_of(finding: Finding) -> dict[str, bytes]:
    """Returns the contents of a finding's files, by extension: the table, the figure and any attachments."""
    files = dict(finding.attached)
    if rows := finding.rows or [{"metric": name, "value": value} for name, value in finding.metrics.items()]:
        columns, text = _columns(rows), io.StringIO()
        writer = csv.writer(text)
        writer.writerow(map(inert, columns))
        writer.writerows([inert(row.get(column)) for column in columns] for row in rows)
        files["csv"] = text.getvalue().encode("utf-8-sig", "backslashreplace")  # Excel needs the BOM to read UTF-8.
    if finding.draw is not None:
        with house_style():
            figure = finding.draw()
            for extension, metadata in (("png", None), ("pdf", {"CreationDate": None})):
                figure.savefig(drawn := io.BytesIO(), format=extension, dpi=_DPI, metadata=metadata)
                figure.set_layout_engine(None)  # Otherwise each file costs another layout.
                files[extension] = drawn.getvalue()
    return files


def _columns(rows: list[dict[str, Value]]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _table(rows: list[dict[str, Value]]) -> Table:
    table, columns = plain_table(), _columns(rows)
    for column in columns:
        words = any(isinstance(row.get(column), str) for row in rows)
        widest = None if words else max(len(_text(row.get(column))) for row in rows)  # A number is never folded.
        table.add_column(
            Text(printable(column)), justify="left" if words else "right", min_width=widest, overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(_text(row.get(column))) for column in columns))
    return table


def _text(value: Value) -> str:
    if value is None or isinstance(value, str):
        return printable(value or "")
    if isinstance(value, int):
        return f"{value:,}"
    if value == 0 or 1e-3 <= abs(value) < 1e3:
        return f"{value:.4f}"
    return f"{value:,.1f}" if 1e3 <= abs(value) < 1e9 else f"{value:.3e}"
