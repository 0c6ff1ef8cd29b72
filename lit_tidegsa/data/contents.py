"""Decides how to read a file, from its name and its first bytes. A file that contradicts its name is refused."""

import itertools
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import IO, Literal

from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.decoding import DAMAGE, blocks_of, file_kind, is_compressed, unpacked
from lit_tidegsa.data.hub import OutageError
from lit_tidegsa.util.errors import UserError

Reading = Literal["text", "separated", "json", "csv", "parquet"]
"""`separated` is plain text with an end-of-text marker between its documents."""

BY_EXTENSION: dict[str, Reading] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw", ".tokens"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
}
MARKER = re.compile(r"<\|end_?of_?text\|>")
HEAD_BYTES = 1024

_PROSE = (".txt", ".text", ".raw", ".tokens", "")
"""Markdown and source code may quote a marker or open with HTML, so only these are judged by such signs."""
_SEARCHED_CHARACTERS = 16_000_000
_CONTEXT = 32
_ALONE = re.compile(rf"\n[ \t]*{MARKER.pattern}[ \t]*\n")
_UNQUOTED = re.compile(rf"""(?<=\n){MARKER.pattern}|{MARKER.pattern}(?=\n)|(?<=[.!?]){MARKER.pattern}(?=[\w<])""")
_ENOUGH_UNQUOTED = 3
_OBJECT = re.compile(r'\{[ \t]*"[^"]*"[ \t]*:')

_FETCH = "fetch the file itself"
_STAND_INS = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/": f"a Git LFS pointer; {_FETCH} with `git lfs pull`",
    rb"\S*/annex/objects/\S+\s*\Z": f"a git-annex pointer; {_FETCH} with `git annex get`",
    rb"(Entry not found|Repository not found|Invalid username or password\.|(\d{3}:? )?Not Found)\s*\Z"
    rb"|Access to dataset \S+ is restricted"
    rb'|\{"error": ?"[^\n]*"\}\s*\Z'
    rb"|<\?xml[^>]*>\s*<Error>": f"a server's error message; {_FETCH} again",
}
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html[ >])", re.IGNORECASE)
_PARQUET = b"PAR1\x15"
_ARCHIVES = {
    rb"\x1f\x8b\x08": (".gz",),
    rb"BZh\d1AY&SY": (".bz2",),
    rb"\xfd7zXZ\0": (".xz",),
    rb"\x28\xb5\x2f\xfd": (".zst", ".zstd"),
}
_CONTAINERS = {
    rb"PK\x03\x04": "a zip archive, as .npz, .pt, .xlsx and .docx files are too; unpack it, or export its content",
    rb"(?s:.{257})ustar(\x0000|  \0)": "a tar archive; unpack it",
    rb"%PDF-\d": "a PDF; extract its text",
    rb"ARROW1\0\0|\xff\xff\xff\xff(?s:..)\0\0\x10\0\0\0": "an Arrow file; name the folder that `save_to_disk` wrote",
}


def is_known(path: PurePath | str) -> bool:
    """Whether a file's extension marks it as text data. Any other file is read only if it is asked for."""
    return file_kind(path) in BY_EXTENSION


def named_reading(path: PurePath | str) -> Reading:
    return BY_EXTENSION.get(file_kind(path), "text")


def refuse_impostor(head: bytes, name: str, packed: bool = False, may_be_html: bool = False) -> None:
    """Refuses a file whose first bytes show that it holds no data. If `packed`, they may be those of its archive."""
    for pattern, what in (_STAND_INS | _CONTAINERS).items():
        if re.match(pattern, head):
            raise UserError(f"{name}: is {what}")
    for pattern, suffixes in _ARCHIVES.items():
        if re.match(pattern, head) and not (packed and name.lower().endswith(suffixes)):
            raise UserError(f"{name}: holds {suffixes[0]} data, which its name does not say; unpack it, or rename it")
    if not may_be_html and _WEB_PAGE.match(head):
        raise UserError(
            f"{name}: is a web page; if a download went wrong, {_FETCH}. To train on HTML, set data.file_format to text"
        )


def reading_of(file: IO[bytes], name: str, config: DataConfig) -> Reading:
    """Decides how to read a file, and leaves it at its start."""
    kind = file_kind(name)
    reading: Reading = config.file_format or named_reading(name)
    may_be_html = config.file_format == "text" or (reading == "text" and kind not in _PROSE)
    refuse_impostor(head := file.read(HEAD_BYTES), name, is_compressed(name), may_be_html)
    if is_compressed(name):
        file.seek(0)
        refuse_impostor(head := next(unpacked(file, name), b"")[:HEAD_BYTES], name, False, may_be_html)
    if head.startswith(_PARQUET) and reading != "parquet":
        if is_known(name) or config.file_format:
            raise UserError(f"{name}: is a Parquet file; rename it, or set data.file_format to parquet")
        reading = "parquet"
    if reading == "text":
        file.seek(0)
        blocks = blocks_of(file, name)
        first = next(blocks, "")
        reading = config.file_format or _structure(first, name, config)
        if reading == "text" and kind in _PROSE and _is_separated(itertools.chain([first], blocks)):
            reading = "separated"
    file.seek(0)
    return reading


def _structure(start: str, name: str, config: DataConfig) -> Reading:
    """Finds JSON or a table in a file whose extension does not announce one."""
    start, kind = start.lstrip(), file_kind(name)
    first, *others = start.split("\n", 3)
    has_column = bool(re.search(rf'"{re.escape(config.text_column)}"\s*:', start, re.IGNORECASE))
    if _OBJECT.match(first) and (first.rstrip().endswith("}") or not others):
        is_json = has_column or not others or bool(_OBJECT.match(others[0]))
    else:
        is_json = has_column and bool(re.match(r'\[\s*\{\s*"', start))
    # The first line of a part may be cut or damaged, and the reader then names it.
    is_json = is_json or (not kind and has_column and len(others) > 2 and all(map(_OBJECT.match, others[:2])))
    if is_json and (not kind or (has_column and not is_known(name))):
        return "json"
    cells = [cell.strip('"').lower() for cell in re.split("[,;\t]", first)]
    is_table = len(cells) > 1 and config.text_column.lower() in cells and all(re.fullmatch(r"\w*", c) for c in cells)
    if kind in _PROSE and (is_json or is_table):
        what, value = ("JSON", "json") if is_json else ("a table with a header", "csv")
        raise UserError(
            f"{name}: holds {what}, which its name does not say; rename it, or set data.file_format to {value}. "
            "To train on it as it stands, set data.file_format to text"
        )
    return "text"


def _is_separated(blocks: Iterator[str]) -> bool:
    """Whether a marker has a line to itself, or several stand where a quoted one would not."""
    tail, searched, unquoted = "\n", 0, 0
    try:
        for block in itertools.chain(blocks, ["\n"]):
            text = tail + block
            if "<|" in text:
                unquoted += sum(found.end() >= len(tail) for found in _UNQUOTED.finditer(text))
                if _ALONE.search(text) or unquoted >= _ENOUGH_UNQUOTED:
                    return True
            if (searched := searched + len(block)) > _SEARCHED_CHARACTERS:
                break
            tail = text[-_CONTEXT:]
    except OutageError:  # The answer must not depend on when the hub was down.
        raise
    except (UserError, *DAMAGE):  # The reader names a fault if it gets that far.
        pass
    return False
