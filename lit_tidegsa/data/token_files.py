"""Finds where the ids lie in the token files of llm.c, nanoGPT, Megatron, datatrove and OLMo, and in NumPy's.

Only headers and the ends of indexes are read here. `scan` reads the ids.
"""

import math
import re
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lit_tidegsa.data.contents import HEAD_BYTES, refuse_impostor
from lit_tidegsa.data.spans import Span
from lit_tidegsa.data.stamps import stamps
from lit_tidegsa.data.tokenizer import id_type
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import SettingError, UserError, unreadable

_COMPANIONS = {".bin": (".idx",), ".ds": (".ds.index", ".ds.metadata", ".ds.loss"), ".npy": (".csv.gz",)}
"""The extension of each kind of token file, and those of the files that may come with it."""
_TYPES = {"uint16": "<u2", "uint32": "<u4"}
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_HEADER = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_NUMPY_MAGIC = b"\x93NUMPY"
_ENOUGH_TO_JUDGE = 64
"""With fewer ids, a pattern in them may be chance."""
_UNWRITTEN_BYTES = 2**16
"""nanoGPT, OLMo and some downloaders make a file at its full size and then fill it, so a cut one ends in zeros."""


class _Layout(NamedTuple):
    """What a file, or its index, says of itself."""

    offset: int = 0
    dtype: str | None = None
    tokens: int | None = None


def is_token_file(path: Path) -> bool:
    return path.suffix.lower() in _COMPANIONS


def companions(path: Path) -> list[Path]:
    """The indexes and notes that may lie beside a token file."""
    return [path.with_name(path.stem + suffix) for suffix in _COMPANIONS[path.suffix.lower()]]


def megatron_tokens(path: Path) -> Path | None:
    """The `.bin` that a Megatron prefix or `.idx` stands for."""
    if path.exists() and path.suffix != ".idx":
        return None
    tokens = Path(f"{str(path).removesuffix('.idx')}.bin")
    return tokens if tokens.is_file() else None


def find_spans(files: list[Path], token_type: str | None, vocab_size: int) -> list[Span]:
    """One span for each file. A file that is cut short, or whose ids are not of the width taken, is refused."""
    try:
        layouts = {path: _layout(path) for path in files}
        indexed = {(path.parent, path.suffix): path for path, layout in layouts.items() if layout.tokens is not None}
        for path, layout in layouts.items():
            if layout.tokens is None and (other := indexed.get((path.parent, path.suffix))):
                raise UserError(
                    f"{path}: lacks the header or index that {other.name} has, so it may be unfinished; "
                    "fetch or write it again, or leave it out"
                )
        return [_span(path, layout, token_type, vocab_size) for path, layout in layouts.items()]
    except OSError as error:
        raise unreadable(error.filename, error) from None


def _read(path: Path, count: int, offset: int = 0) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(count)


def _layout(path: Path) -> _Layout:
    refuse_impostor(head := _read(path, HEAD_BYTES), str(path))
    if head.startswith(_NUMPY_MAGIC):
        return _numpy(path)
    magic, version, tokens = struct.unpack_from("<iiI", head.ljust(12))
    if magic in dict(_LLM_C_TYPES.keys()):
        if (magic, version) not in _LLM_C_TYPES:
            raise UserError(f"{path}: has version {version} of llm.c's header, of which we know versions 1 and 7")
        return _Layout(_LLM_C_HEADER, _LLM_C_TYPES[magic, version], tokens)
    if path.suffix.lower() == ".ds":
        return _datatrove(*companions(path))
    if path.suffix.lower() == ".bin" and (index := companions(path)[0]).exists():
        return _megatron(index)
    return _Layout()


def _numpy(path: Path) -> _Layout:
    try:
        with path.open("rb") as file:
            first = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
            shape, by_column, dtype = read(file)
            offset = file.tell()
    except Exception as error:  # NumPy lets through the errors of Python's own parser.
        raise UserError(f"{path}: its NumPy header is damaged ({error}); fetch or write it again") from None
    if dtype.kind not in "iu" or by_column:
        held = "an array in column order" if by_column else f"values of type {dtype}"
        raise UserError(f"{path}: holds {held}; save the ids as a flat array of integers")
    return _Layout(offset, dtype.str, math.prod(shape))


def _megatron(index: Path) -> _Layout:
    refuse_impostor(head := _read(index, HEAD_BYTES), str(index))
    magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack_from(head.ljust(_MEGATRON_HEADER.size))
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
        raise UserError(f"{index}: is not the index of a Megatron file of integer ids (MMIDIDX, version 1)")
    lengths = _MEGATRON_HEADER.size
    if index.stat().st_size < lengths + 12 * sequences + 8 * documents:
        raise UserError(f"{index}: is cut short; fetch or write it again")
    dtype, tokens = _MEGATRON_TYPES[code], 0
    if sequences:
        (last_length,) = struct.unpack("<i", _read(index, 4, lengths + 4 * sequences - 4))
        (last_offset,) = struct.unpack("<q", _read(index, 8, lengths + 12 * sequences - 8))
        tokens = last_offset // np.dtype(dtype).itemsize + last_length
    return _Layout(0, dtype, tokens)


def _datatrove(index: Path, metadata: Path, loss: Path) -> _Layout:
    layout = _Layout()
    if metadata.exists():
        if not (stated := re.match(rb"[^\n]*\|([24])\r?\n(\d+)", _read(metadata, 2**16))):
            raise UserError(f"{metadata}: does not open with TOKENIZER|WIDTH and a line with the number of tokens")
        layout = _Layout(0, f"<u{stated[1].decode()}", int(stated[2]))
    if index.exists():
        refuse_impostor(_read(index, HEAD_BYTES), str(index))
        size = index.stat().st_size
        tokens = int.from_bytes(_read(index, 8, max(0, size - 8)), "little")
        if size % 8 or layout.tokens not in (None, tokens):
            raise UserError(f"{index}: is cut short, or belongs to another file; fetch or write it again")
        layout = layout._replace(tokens=tokens)
    if loss.exists():
        log.warning(f"{loss}: loss masks are not used, so every token is trained on")
    return layout


def _span(path: Path, layout: _Layout, token_type: str | None, vocab_size: int) -> Span:
    dtype = np.dtype(layout.dtype or (_TYPES[token_type] if token_type else id_type(vocab_size)))
    if layout.dtype and token_type and dtype.itemsize != np.dtype(token_type).itemsize:
        raise SettingError("data.token_type", f"is {token_type}, but {path} says that it holds {dtype.name}; remove it")
    ((name, size, *times),) = stamps([path])
    tokens, spare = divmod(size - layout.offset, dtype.itemsize)
    width = "" if layout.dtype else f", or its ids are not {dtype.name} and data.token_type has to say so"
    if layout.tokens is not None and (tokens, spare) != (layout.tokens, 0):
        wanted = layout.offset + layout.tokens * dtype.itemsize
        problem = "is cut short" if size < wanted else "has more after them"
        raise UserError(
            f"{path}: should hold {layout.tokens:,} tokens in {wanted:,} bytes, but has {size:,} bytes. "
            f"It {problem}{width}; fetch or write it again"
        )
    if layout.dtype is None and size:
        _check_bare(path, dtype, vocab_size)
    if spare:
        raise UserError(f"{path}: its {size:,} bytes are not a whole number of ids. It is cut short{width}")
    if not size and layout.tokens is None:
        raise UserError(f"{path}: is empty; fetch or write it again, or leave it out")
    if size >= layout.offset + _UNWRITTEN_BYTES and not any(_read(path, _UNWRITTEN_BYTES, size - _UNWRITTEN_BYTES)):
        raise UserError(f"{path}: ends in a long run of zeros, so it was never finished; fetch or write it again")
    return Span(name, layout.offset, dtype.str, tokens, (size, *times))


def _check_bare(path: Path, dtype: np.dtype, vocab_size: int) -> None:
    """Text, and ids that are wider than they are taken for, may both pass for ids within the vocabulary."""
    head = _read(path, 4 * HEAD_BYTES)
    ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
    if len(ids) < _ENOUGH_TO_JUDGE:
        return
    if re.fullmatch(r"[^\0-\x08\x0e-\x1f\ufffd]*\ufffd?", head.decode(errors="replace")):
        raise UserError(f"{path}: is text, not a token file; rename it, or set data.file_format to text")
    upper_half = (vocab_size - 1) >> (8 * dtype.itemsize)
    if ids[1::2].max() <= upper_half < ids[::2].max():
        remedy = "set data.token_type to uint32" if dtype.itemsize == 2 else "save them with numpy.save"
        raise UserError(f"{path}: every second id is 0 or near it, so its ids are wider than {dtype.name}; {remedy}")
