"""Documents from local files, as they were written: nothing is taken for a number or a missing value.

Only what an editor adds is undone: a byte-order mark, UTF-16, and Windows line ends.
"""

import bz2
import codecs
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import zstandard

from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.errors import UserError

Rows = Iterator[tuple[str, Any]]
"""Where in its file each value stands, such as "line 7", and the value."""

_DECOMPRESS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
}
_PLAIN_TEXT = (".txt", ".text", ".md", ".rst", ".raw", ".tokens")
_DELIMITERS = ",;\t|"


@dataclass
class Tally:
    """What one pass over a source has met so far."""

    skipped: Counter[str] = field(default_factory=Counter)
    """Rows without text, by file."""
    closed_bytes: int = 0
    file: IO[bytes] | None = None

    @property
    def bytes_read(self) -> int:
        return self.closed_bytes + (self.file.tell() if self.file else 0)

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[IO[bytes]]:
        with path.open("rb") as self.file:
            try:
                yield self.file
            finally:
                self.file = None
                self.closed_bytes += path.stat().st_size


def file_kind(path: Path) -> str:
    """The extension that says what a file holds, less any that says how it is compressed."""
    return (path.with_suffix("") if path.suffix.lower() in _DECOMPRESS else path).suffix.lower()


def is_known(path: Path) -> bool:
    """Whether a file's extension marks it as data. Any other file is read as plain text, and only if asked for."""
    return file_kind(path) in (*_READERS, *_PLAIN_TEXT)


def read_documents(path: Path, config: DataConfig, tally: Tally) -> Iterator[str]:
    """The documents of one file, in order."""
    try:
        with tally.open(path) as file:
            decompress = _DECOMPRESS.get(path.suffix.lower())
            stream = io.BufferedReader(decompress(file)) if decompress else file
            rows = _READERS.get(file_kind(path), _plain_text)(stream, path, config)
            yield from texts(rows, str(path), config, tally)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        raise UserError(f"{path}: cannot be read ({error}); if it is cut short or damaged, fetch it again") from None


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
        elif not _is_unicode(value):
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
    raise UserError(
        f"{place}: {problem} called {config.text_column!r}. It has {names!r:.200}; "
        "set data.text_column to the one that holds the text"
    )


def _matching(names: list[str], config: DataConfig) -> list[str]:
    exact = [name for name in names if name == config.text_column]
    return exact or [name for name in names if name.strip().lower() == config.text_column.lower()]


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _lines(stream: Any, path: Path) -> Iterator[str]:
    start = stream.peek(4)
    encoding = "utf-8-sig"
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    number = 0
    # Bad bytes are let through as surrogates so that the line that holds them can be named.
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    try:
        for number, line in enumerate(text, 1):
            if not _is_unicode(line) or (number == 1 and "\0" in line):
                raise UserError(
                    f"{path}, line {number}: is not UTF-8 text (it may be Latin-1, Windows-1252 or binary); "
                    "save the file as UTF-8"
                )
            yield line
    except UnicodeDecodeError:
        raise UserError(f"{path}, after line {number}: is not valid {encoding}; save the file as UTF-8") from None
    finally:
        if not text.closed:
            text.detach()  # The file stays open for its owner.


def _plain_text(stream: Any, path: Path, config: DataConfig) -> Rows:
    lines = _lines(stream, path)
    if config.text_unit == "file":
        yield "", "".join(lines)
    elif config.text_unit == "line":
        yield from (("", line.removesuffix("\n")) for line in lines)
    else:
        paragraphs = itertools.groupby(lines, str.isspace)
        yield from (("", "".join(group).removesuffix("\n")) for blank, group in paragraphs if not blank)


def _json(stream: Any, path: Path, config: DataConfig) -> Rows:
    """One object a line, or one array of objects."""
    lines = itertools.dropwhile(lambda pair: pair[1].isspace(), enumerate(_lines(stream, path), 1))
    for index, (number, line) in enumerate(lines):
        if index == 0 and line.lstrip().startswith("["):
            records = _parse_json(line + "".join(rest for _, rest in lines), path, number)
            yield from (_field(record, f"item {item}", path, config) for item, record in enumerate(records, 1))
        elif line.isspace():
            yield f"line {number}", None
        else:
            # Files joined with `cat` carry a byte-order mark at each seam.
            record = _parse_json(line.removeprefix("\ufeff").rstrip("\n"), path, number)
            yield _field(record, f"line {number}", path, config)


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}: column {error.colno}); "
            "each line must be one whole object, so mend or remove it"
        ) from None


def _field(record: Any, place: str, path: Path, config: DataConfig) -> tuple[str, Any]:
    if not isinstance(record, dict):
        raise UserError(f'{path}, {place}: expected an object such as {{"{config.text_column}": "..."}}')
    key = config.text_column if config.text_column in record else find_column(record, config, f"{path}, {place}")
    return place, record[key]


def _csv(stream: Any, path: Path, config: DataConfig) -> Rows:
    csv.field_size_limit(2**31 - 1)
    lines = _lines(stream, path)
    above, header, delimiter = _csv_header(lines, path, config)
    column = header.index(find_column(header, config, f"{path}, line {above}"))
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    start = above + 1
    try:
        for row in reader:
            # A longer or shorter row has its cells under the wrong names, or its text cut at a delimiter.
            filled = any(cell.strip() for cell in row)
            if filled and (len(row) <= column or any(row[len(header) :])):
                raise UserError(
                    f"{path}, line {start}: has {len(row)} cells, but the header has {len(header)}; "
                    f"put double quotes around text that holds {delimiter!r} or a line break"
                )
            yield f"line {start}", row[column] if filled else None
            start = above + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {start}: not valid CSV ({error}); close each quote, and double those inside a cell"
        ) from None


def _csv_header(lines: Iterator[str], path: Path, config: DataConfig) -> tuple[int, list[str], str]:
    """The header's line number, its names, and the delimiter that makes one of them the text column."""
    delimiters = "\t" + _DELIMITERS if file_kind(path) == ".tsv" else _DELIMITERS
    for number, line in enumerate(lines, 1):
        if line.startswith("sep=") and len(line) == len("sep=;\n"):  # Excel's hint.
            delimiters = line[4]
        elif line.strip(_DELIMITERS + " \n"):
            splits = {delimiter: next(csv.reader([line], delimiter=delimiter)) for delimiter in delimiters}
            best = max(splits, key=lambda one: (bool(_matching(splits[one], config)), len(splits[one])))
            return number, splits[best], best
    raise UserError(f"{path}: is empty; it needs a header with a column called {config.text_column!r}")


def _parquet(stream: Any, path: Path, config: DataConfig) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(stream)
        column = find_column(table.schema_arrow.names, config, str(path))
        values = (value for batch in table.iter_batches(1024, columns=[column]) for value in batch[0].to_pylist())
        yield from ((f"row {number}", value) for number, value in enumerate(values, 1))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: not a whole Parquet file ({error})") from None


_READERS: dict[str, Callable[[Any, Path, DataConfig], Rows]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
    ".parquet": _parquet,
}
