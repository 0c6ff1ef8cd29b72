"""Reads a task's rows from a JSON or Parquet file, and PIQA and WikiText in the forms that their authors publish."""

import re
from pathlib import Path
from typing import Any

from lit_tidegsa.data.decoding import DAMAGE, file_kind, read_text
from lit_tidegsa.data.json_text import read_objects
from lit_tidegsa.data.parquet import open_parquet
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import UserError

Rows = list[dict[str, Any]]

_ARTICLE = re.compile(r"\n(?= ?= [^=\n][^\n]* = ?$)", re.MULTILINE)
"""Cuts WikiText into lm-eval's pages. Unlike `data.units.articles`, it also cuts at a title-like row of a table."""


def read_rows(path: Path, task: str) -> Rows:
    kind = file_kind(path)
    try:
        if kind == ".parquet":
            with path.open("rb") as file, open_parquet(file, str(path)) as table:
                rows = table.read(use_threads=False).to_pylist()
        elif kind in (".jsonl", ".ndjson", ".json"):
            with path.open("rb") as file:
                rows = [row for _, row in read_objects(file, str(path)) if row is not None]
        elif task == "wikitext":
            rows = _articles(read_text(path))
        else:
            raise UserError(f"{path}: a task's rows must be in a .jsonl, .json or .parquet file")
        if task == "wikitext" and rows and all("text" in row and "page" not in row for row in rows):
            rows = _articles("".join(_line(row["text"], number, path) for number, row in enumerate(rows, 1)))
        if not rows:
            raise UserError(f"{path}: has no rows")
        for number, row in enumerate(rows, 1):
            if odd := row.keys() ^ rows[0].keys():  # A template would print None for it.
                raise UserError(f"{path}: only one of rows 1 and {number} has {min(odd)!r}; give all the same keys")
        _warn_of_nulls(rows, path)
        return _with_labels(rows, path) if task == "piqa" and "label" not in rows[0] else rows
    except DAMAGE as error:
        raise UserError(f"{path}: cannot be read ({error})") from None


def _articles(text: str) -> Rows:
    return [{"page": page} for page in _ARTICLE.split(text) if page.strip()]


def _line(text: Any, number: int, path: Path) -> str:
    """Returns a line of WikiText as its authors' file has it. The hub's copy has a row for each, with blanks empty."""
    if not isinstance(text, str | None):
        raise UserError(f"{path}, row {number}: 'text' holds {text!r:.40}, which is not text")
    return (text or " ").removesuffix("\n") + "\n"


def _warn_of_nulls(rows: Rows, path: Path) -> None:
    """Warns of nulls in a text column. They are allowed, since the task may ignore the column or test for them."""
    for key in rows[0]:
        nulls = [number for number, row in enumerate(rows, 1) if row[key] is None]
        if nulls and any(isinstance(row[key], str) for row in rows):
            more = f", as in {len(nulls) - 1:,} more" if len(nulls) > 1 else ""
            log.warning(f"{path}, row {nulls[0]}: {key!r} is null{more}; a prompt that shows it will say None")


def _with_labels(rows: Rows, path: Path) -> Rows:
    """Adds PIQA's answers, which its authors keep in a second file, one per line."""
    beside = path.with_name(f"{path.name.partition('.')[0]}-labels.lst")
    if not beside.is_file():
        raise UserError(f"{path}: its rows have no label; add one to each, or put {beside.name} beside it")
    labels = read_text(beside).split()
    if len(labels) != len(rows) or not set(labels) <= {"0", "1"}:
        raise UserError(f"{beside}: must hold a 0 or a 1 for each of the {len(rows):,} rows of {path.name}")
    return [row | {"label": int(label)} for row, label in zip(rows, labels, strict=True)]
