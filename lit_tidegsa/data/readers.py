"""Documents from files, as they were written: nothing is taken for a number or a missing value.

Only what an editor adds is undone: a byte-order mark, UTF-16, and Windows line ends.
"""

import contextlib
import csv
import itertools
import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.decoding import DAMAGE, decompressed, file_kind, is_compressed, is_unicode, lines_of
from lit_tidegsa.errors import UserError

Rows = Iterator[tuple[str, Any]]
"""Where in its file each value stands, such as "line 7", and the value."""

_PLAIN_TEXT = (".txt", ".text", ".md", ".rst", ".raw", ".tokens")
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20


@dataclass
class Tally:
    """What one pass over a source has met so far."""

    skipped: Counter[str] = field(default_factory=Counter)
    """Rows without text, by file."""
    doubts: dict[tuple[str, str], str] = field(default_factory=dict)
    """Warnings about files that were read all the same: the first of each kind, by file and kind."""
    closed_bytes: int = 0
    file: IO[bytes] | None = None

    @property
    def bytes_read(self) -> int:
        return self.closed_bytes + (self.file.tell() if self.file else 0)

    @contextlib.contextmanager
    def open(self, path: Path | str) -> Iterator[IO[bytes]]:
        """A string is the address of a data set's file, which is streamed."""
        if isinstance(path, str):
            from datasets.utils.file_utils import xopen

            with xopen(path, "rb") as remote:
                yield remote
            return
        with path.open("rb") as self.file:
            try:
                yield self.file
            finally:
                self.file = None
        self.closed_bytes += path.stat().st_size


def is_known(path: Path | str) -> bool:
    """Whether a file's extension marks it as data. Any other file is read as plain text, and only if asked for."""
    return file_kind(path) in (*_READERS, *_PLAIN_TEXT)


def read_documents(path: Path | str, config: DataConfig, tally: Tally) -> Iterator[str]:
    """The documents of one file, in order."""
    name = str(path)
    try:
        with tally.open(path) as file:
            rows = _READERS.get(file_kind(name), _plain_text)(decompressed(file, name), name, config, tally)
            if first := next(rows, None):
                yield from texts(itertools.chain([first], rows), name, config, tally)
            else:
                tally.doubts.setdefault((name, "empty"), f"{name}: has no rows")
    except DAMAGE as error:
        raise UserError(f"{name}: cannot be read ({error}); if it is cut short or damaged, fetch it again") from None


def texts(rows: Rows, origin: str, config: DataConfig, tally: Tally) -> Iterator[str]:
    """The values that hold text. Empty ones are counted, and anything else is refused."""
    for place, value in rows:
        if value is not None and not isinstance(value, str):
            raise UserError(
                f"{origin}, {place}: {config.text_column!r} holds {value!r:.40}, which is not text; "
                "store it as a string, or set data.text_column"
            )
        if not value or value.isspace():
            tally.skipped[origin] += 1
        elif not is_unicode(value):
            raise UserError(f"{origin}, {place}: the text holds half of a surrogate pair; mend or remove that escape")
        else:
            yield value


def find_column(names: Iterable[str], config: DataConfig, place: str) -> str:
    """The one name that is `data.text_column`, exactly or else but for letter case and spaces around it."""
    names = list(names)
    matches = _matching(names, config)
    if len(matches) == 1:
        return matches[0]
    problem = "more than one column is" if matches else "no column is"
    remedy = "rename all but one" if matches else "add one, or set data.text_column to the one that holds the text"
    raise UserError(f"{place}: {problem} called {config.text_column!r}. It has {names!r:.200}; {remedy}")


def _matching(names: list[str], config: DataConfig) -> list[str]:
    exact = [name for name in names if name == config.text_column]
    return exact or [name for name in names if name.strip().lower() == config.text_column.strip().lower()]


def _plain_text(stream: Any, name: str, config: DataConfig, tally: Tally) -> Rows:
    lines = lines_of(stream, name)
    if config.text_unit == "file":
        yield "", "".join(lines)
    elif config.text_unit == "line":
        yield from (("", line.removesuffix("\n")) for line in lines)
    else:
        paragraphs = itertools.groupby(lines, str.isspace)
        yield from (("", "".join(group).removesuffix("\n")) for blank, group in paragraphs if not blank)


class _Object(tuple[tuple[str, Any], ...]):
    """The members of a JSON object, with any repeated key that a dict would drop."""

    def __repr__(self) -> str:
        return repr(dict(self))


_JSON = json.JSONDecoder(strict=False, object_pairs_hook=_Object)


def _json(stream: Any, name: str, config: DataConfig, tally: Tally) -> Rows:
    """One object a line, or one array of objects."""
    lines, started = enumerate(lines_of(stream, name), 1), False
    for number, line in lines:
        line = line.removeprefix("\ufeff")  # Files joined with `cat` carry a byte-order mark at each seam.
        if not line.strip():
            yield f"line {number}", None
            continue
        if not started and line.lstrip().startswith("["):
            records = _parse_json(line + "".join(rest for _, rest in lines), name, number)
            yield from (_field(record, f"item {item}", name, config) for item, record in enumerate(records, 1))
        else:
            yield _field(_parse_json(line.rstrip("\n"), name, number), f"line {number}", name, config)
        started = True


def _parse_json(text: str, name: str, line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        line, problem = line + error.lineno - 1, f"{error.msg}: column {error.colno}"
    except (ValueError, RecursionError):
        problem = "a number is too long, or the nesting too deep"
    raise UserError(
        f"{name}, line {line}: not valid JSON ({problem}); the file must hold one whole object a line, or one "
        "array of objects, so mend or remove this line"
    )


def _field(record: Any, place: str, name: str, config: DataConfig) -> tuple[str, Any]:
    if not isinstance(record, _Object):
        raise UserError(f'{name}, {place}: expected an object such as {{"{config.text_column}": "..."}}')
    return place, dict(record)[find_column((key for key, _ in record), config, f"{name}, {place}")]


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str

    @property
    def filled(self) -> int:
        return sum(bool(name.strip()) for name in self.names)

    @property
    def is_title(self) -> bool:
        return self.filled == 1 and bool(self.names[0].strip())

    @property
    def spaced(self) -> bool:
        """Whether the file's author types a space after each delimiter."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def _csv(stream: Any, name: str, config: DataConfig, tally: Tally) -> Rows:
    csv.field_size_limit(2**31 - 1)
    lines = lines_of(stream, name)
    header = _csv_header(lines, name, config, tally)
    column = header.names.index(find_column(header.names, config, f"{name}, line {header.line}"))
    names = [cell.strip() for cell in header.names]
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    start = header.line + 1
    try:
        for row in reader:
            # Files joined with `cat` repeat their header.
            repeated = len(names) > 1 and [cell.removeprefix("\ufeff").strip() for cell in row] == names
            filled = not repeated and any(cell.strip() for cell in row)
            if filled and len(row) != len(names):
                problem = (
                    f"{name}, line {start}: the header has {len(names)} cells, but this row has {len(row)}; "
                    f"put double quotes around text that holds {header.delimiter!r} or a line break"
                )
                if len(row) <= column or any(cell.strip() for cell in row[len(names) :]):
                    raise UserError(problem)
                if len(row) < len(names):  # Some programs leave out empty cells at the end of a row.
                    tally.doubts.setdefault((name, "short"), f"{problem}. Its last cells are taken to be empty")
            yield f"line {start}", row[column] if filled else None
            start = header.line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {start}: not valid CSV ({error}); close each quote, and double those inside a cell"
        ) from None


def _csv_header(lines: Iterator[str], name: str, config: DataConfig, tally: Tally) -> _Header:
    """The first line, or one below a title; with the delimiter that makes one of its names the text column."""
    delimiters = "\t" + _DELIMITERS if file_kind(name) == ".tsv" else _DELIMITERS
    above: list[_Header] = []
    for number, line in enumerate(lines, 1):
        if line.startswith("sep=") and len(line) == len("sep=;\n") and line[4] not in '"\n':  # Excel's hint.
            delimiters = line[4]
        elif line.strip(_DELIMITERS + " \n"):
            options = [_Header(number, next(csv.reader([line], delimiter=one)), one) for one in delimiters]
            options += [
                option._replace(names=[cell.replace('"', "") for cell in option.names])
                for option in options
                if option.spaced  # A quote that follows a space is not taken for one.
            ]
            best = max(options, key=lambda one: (bool(_matching(one.names, config)), len(one.names)))
            # Below a line with several cells, one that says "text" is more likely data than a header.
            if _matching(best.names, config) and all(one.is_title and best.filled > 1 for one in above):
                if above:
                    tally.doubts.setdefault(
                        (name, "title"), f"{name}: skipped a title above the header on line {number}"
                    )
                return best
            above.append(best)
            if len(above) > _MOST_TITLE_LINES:
                break
    if not above:
        raise UserError(f"{name}: is empty; it needs a header with a column called {config.text_column!r}")
    return above[0]


def _parquet(stream: Any, name: str, config: DataConfig, tally: Tally) -> Rows:
    import pyarrow
    import pyarrow.parquet

    with contextlib.ExitStack() as stack:
        if is_compressed(name):  # Parquet is read from its end.
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, unpacked)
            stream = unpacked
        try:
            table = pyarrow.parquet.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)
            column = find_column(table.schema_arrow.names, config, name)
            batches = table.iter_batches(1024, columns=[column], use_threads=False)
            values = (value for batch in batches for value in batch[0].to_pylist())
            yield from ((f"row {number}", value) for number, value in enumerate(values, 1))
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(f"{name}: not a whole Parquet file ({error}); fetch or write it again") from None


_READERS: dict[str, Callable[[Any, str, DataConfig, Tally], Rows]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
}
