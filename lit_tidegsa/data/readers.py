"""Reads the documents of a file as they were written: nothing is taken for a number or a missing value.

Only what an editor adds is undone: a byte-order mark, UTF-16, and Windows line ends.
"""

import contextlib
import dataclasses
import io
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.contents import Reading, reading_of
from lit_tidegsa.data.csv_text import read_body, read_header
from lit_tidegsa.data.decoding import DAMAGE, blocks_of, is_unicode, lines_of
from lit_tidegsa.data.documents import HELD_CHARACTERS, Document, LongText
from lit_tidegsa.data.hub import open_remote
from lit_tidegsa.data.json_text import Members, read_objects
from lit_tidegsa.data.limits import MAX_CHARACTERS, too_long
from lit_tidegsa.data.parquet import column_cells, open_parquet
from lit_tidegsa.data.units import TITLE, articles, between_markers, paragraphs
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import ChangeASetting, UserError

Rows = Iterator[tuple[str, Any]]
"""The place of each value in its file, such as "line 7", and the value."""

_MOST_FILES_NAMED = 10


@dataclass
class Tally:
    """The skipped rows, warnings and bytes read in one pass over a source."""

    skipped: Counter[str] = field(default_factory=Counter)
    """Rows without text, by file."""
    mended: Counter[str] = field(default_factory=Counter)
    """Rows in which half of a surrogate pair was replaced, by file."""
    doubts: dict[str, list[str]] = field(default_factory=dict)
    """Warnings about files that were read all the same: the first of each kind for each file."""
    faulty_rows: tuple[int, int] = (0, 0)
    """The rows that were skipped, and those that were repaired, in all files."""
    closed_bytes: int = 0
    file: IO[bytes] | None = None

    @property
    def bytes_read(self) -> int:
        return self.closed_bytes + (self.file.tell() if self.file else 0)

    @contextlib.contextmanager
    def open(self, path: Path | str) -> Iterator[IO[bytes]]:
        """Opens a file and counts its bytes. A string is the URL of a data set's file, which is streamed."""
        if isinstance(path, str):
            with open_remote(path) as remote:
                yield remote
            return
        with path.open("rb") as self.file:
            try:
                yield self.file
            finally:
                self.file = None
        self.closed_bytes += path.stat().st_size

    def count_rows(self, skipped: int = 0, mended: int = 0) -> None:
        self.faulty_rows = (self.faulty_rows[0] + skipped, self.faulty_rows[1] + mended)

    def doubt(self, name: str, kind: str, message: str | ChangeASetting) -> None:
        parts = [message] if isinstance(message, str) else [message.problem, message.key, message.remedy]
        self.doubts.setdefault(f"{kind} {name}", parts)

    def warnings(self) -> dict[str, Any]:
        """What `report` needs, as plain data."""
        return {"skipped": dict(self.skipped), "mended": dict(self.mended), "doubts": dict(self.doubts)}

    def add(self, other: "Tally") -> None:
        """Takes over the warnings and the faulty rows of another pass."""
        self.add_warnings(other.warnings())
        self.count_rows(*other.faulty_rows)

    def add_warnings(self, warnings: dict[str, Any]) -> None:
        self.skipped.update(warnings["skipped"])
        self.mended.update(warnings["mended"])
        self.doubts |= warnings["doubts"]

    def report(self, flags: Mapping[str, str] | None = None) -> None:
        """Warns of skipped rows, repaired rows and doubtful files. Advice names a setting by its flag, if any."""

        def worded(problem: str, key: str = "", remedy: str = "") -> str:
            return ChangeASetting(problem, key, remedy).naming((flags or {}).get(key, key)) if key else problem

        def counted(rows: Counter[str], message: str) -> list[str]:
            return [f"{name}: " + message.format(f"{n:,} {'rows' if n > 1 else 'row'}") for name, n in rows.items()]

        skips = counted(self.skipped, "skipped {} without text")
        mends = counted(self.mended, "repaired {}, with U+FFFD in place of half a surrogate pair, such as a cut emoji")
        for messages in (skips, mends, [worded(*parts) for parts in self.doubts.values()]):
            for message in messages[:_MOST_FILES_NAMED]:
                log.warning(message)
            if len(messages) > _MOST_FILES_NAMED:
                log.warning(f"likewise in {len(messages) - _MOST_FILES_NAMED:,} more files")


def reading_of_file(path: Path, config: DataConfig) -> Reading:
    with _naming_damage(str(path)), path.open("rb") as file:
        return reading_of(file, str(path), config)


def stream_documents(path: Path | str, config: DataConfig, tally: Tally, by_line: bool = False) -> Iterator[Document]:
    """The documents of one file, in order. A long plain-text file stays on disk.

    `by_line` is for a data set, in which a plain-text file holds a row per line unless markers divide it.
    """
    name = str(path)
    with _naming_damage(name), tally.open(path) as file:
        reading = reading_of(file, name, config)
        if by_line and reading == "text" and config.text_unit == "file":
            config = dataclasses.replace(config, text_unit="line")
        rows = _READERS[reading](file, name, config, tally)
        if not (first := next(rows, None)):
            tally.doubt(name, "empty", f"{name}: has no rows")
        elif reading in ("text", "separated"):
            yield from _texts(itertools.chain([first], rows), name, config, tally)
        else:
            yield from row_documents(itertools.chain([first], rows), name, config, tally)


@contextlib.contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise UserError(f"{name}: cannot be read ({error}); if it is cut short or damaged, fetch it again") from None
    except MemoryError:
        raise UserError(f"{name}: there is not enough memory to read it; cut its longest documents") from None


def row_documents(rows: Rows, origin: str, config: DataConfig, tally: Tally) -> Iterator[Document]:
    """The documents in a column. Each is one value, unless the rows are lines that `text_unit` joins into articles."""
    if config.text_unit == "article":
        # The hub's copy of WikiText has an empty row for each blank line, which holds one space in the original files.
        lines = ((_text(*row, origin, config, tally) or " ").removesuffix("\n") + "\n" for row in rows)  # type: ignore[union-attr]
        yield from articles(lines, origin)
        return
    documents = _texts(rows, origin, config, tally)
    for first in itertools.islice(documents, 1):
        if TITLE.fullmatch(str(first)):
            problem = f"{origin}: its rows seem to be the lines of WikiText, and each now counts as a document"
            tally.doubt(origin, "lines", ChangeASetting(problem, "data.text_unit", "set {} to article to join them"))
        yield first
    yield from documents


def _texts(rows: Rows, origin: str, config: DataConfig, tally: Tally) -> Iterator[Document]:
    """Yields the values that hold text. Empty values are counted as skipped."""
    for place, value in rows:
        if (text := _text(place, value, origin, config, tally)) and not text.isspace():
            yield text
        else:
            tally.skipped[origin] += 1
            tally.count_rows(skipped=1)


def _text(place: str, value: Any, origin: str, config: DataConfig, tally: Tally) -> Document | None:
    if value is not None and not isinstance(value, Document):
        problem = f"{origin}, {place}: {config.text_column!r} holds {value!r:.40}, which is not text"
        raise ChangeASetting(problem, "data.text_column", "store it as a string, or set {}")
    if isinstance(value, str) and len(value) > MAX_CHARACTERS:
        raise too_long(f"{origin}, {place}", "a document")
    if isinstance(value, str) and not is_unicode(value):
        tally.mended[origin] += 1
        tally.count_rows(mended=1)
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value


def find_column(names: Iterable[str], config: DataConfig, place: str) -> str:
    """Finds `data.text_column` among `names`. If none matches exactly, case and surrounding spaces are ignored."""
    names = list(names)
    exact = [name for name in names if name == config.text_column]
    matches = exact or [name for name in names if name.strip().lower() == config.text_column.strip().lower()]
    if len(matches) == 1:
        return matches[0]
    problem = "more than one column is" if matches else "no column is"
    remedy = "rename all but one" if matches else "add one, or set {} to the one that holds the text"
    problem = f"{place}: {problem} called {config.text_column!r}. It has {names!r:.200}"
    raise ChangeASetting(problem, "data.text_column", remedy)


def _plain_text(file: IO[bytes], name: str, config: DataConfig, tally: Tally) -> Rows:
    if config.text_unit == "file":
        yield "", _whole_file(file, name)
    else:
        yield from _units(lines_of(blocks_of(file, name), name), name, config)


def _separated_text(file: IO[bytes], name: str, config: DataConfig, tally: Tally) -> Rows:
    for text in between_markers(lines_of(blocks_of(file, name), name), name):
        yield from [("", text)] if config.text_unit == "file" else _units(io.StringIO(text), name, config)


def _units(lines: Iterable[str], name: str, config: DataConfig) -> Rows:
    if config.text_unit == "line":
        return (("", line.removesuffix("\n")) for line in lines)
    return (("", text) for text in (articles if config.text_unit == "article" else paragraphs)(lines, name))


def _whole_file(file: IO[bytes], name: str) -> Document:
    def blocks() -> Iterator[str]:
        line, unbroken = 1, 0
        with _naming_damage(name):
            file.seek(0)
            for block in blocks_of(file, name):
                unbroken = 0 if " " in block or "\n" in block else unbroken + len(block)
                if unbroken > MAX_CHARACTERS:
                    raise too_long(f"{name}, line {line}", "text with no space or line break", "break it up")
                line += block.count("\n")
                yield block

    start = ""
    for block in blocks_of(file, name):
        if len(start := start + block) > HELD_CHARACTERS:
            return LongText(blocks)
    return start


def _json(file: IO[bytes], name: str, config: DataConfig, tally: Tally) -> Rows:
    for place, members in read_objects(file, name, Members):
        if members is None:
            yield place, None
        else:
            yield place, dict(members)[find_column((key for key, _ in members), config, f"{name}, {place}")]


def _csv(file: IO[bytes], name: str, config: DataConfig, tally: Tally) -> Rows:
    lines = lines_of(blocks_of(file, name), name)
    header = read_header(lines, name, [config.text_column])
    if header is None:
        raise UserError(f"{name}: is empty; it needs a header with a column called {config.text_column!r}")
    if header.below_title:
        tally.doubt(name, "title", f"{name}: skipped a title above the header on line {header.line}")
    column = header.names.index(find_column(header.names, config, f"{name}, line {header.line}"))
    width = len(header.names)
    for line, row in read_body(lines, name, header, skip_spaces=header.spaced):
        if row and len(row) != width:
            problem = (
                f"{name}, line {line}: the header has {width} cells, but this row has {len(row)}; "
                f"put double quotes around text that holds {header.delimiter!r} or a line break"
            )
            if len(row) <= column or any(cell.strip() for cell in row[width:]):
                raise UserError(problem)
            if len(row) < width:  # Some programs leave out empty cells at the end of a row.
                tally.doubt(name, "short", f"{problem}. Its last cells are taken to be empty")
        yield f"line {line}", row[column] if row else None


def _parquet(file: IO[bytes], name: str, config: DataConfig, tally: Tally) -> Rows:
    with open_parquet(file, name) as table:
        cells = column_cells(table, find_column(table.schema_arrow.names, config, name), name)
        yield from ((f"row {number}", value) for number, value in enumerate(cells, 1))


_READERS: dict[Reading, Callable[[IO[bytes], str, DataConfig, Tally], Rows]] = {
    "text": _plain_text,
    "separated": _separated_text,
    "json": _json,
    "csv": _csv,
    "parquet": _parquet,
}
