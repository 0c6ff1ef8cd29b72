"""From a file's bytes to its lines: compression, byte-order marks, UTF-16 and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import IO, Any

import zstandard

from lit_tidegsa.errors import UserError

DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
"""What reading a missing, cut or corrupt file raises."""


class _Zstandard(io.RawIOBase):
    """The library's own stream reader takes a file that was cut short for a whole one."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._frame, self._ready = file, self._new_frame(), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._ready.readinto(buffer)):
            data = self._frame.unused_data or self._file.read(2**14)
            if self._frame.eof:
                if not data:
                    return 0
                self._frame = self._new_frame()
            elif not data:
                raise EOFError("it ends in the middle of its compressed data")
            self._ready = io.BytesIO(self._frame.decompress(data))
        return count

    @staticmethod
    def _new_frame() -> Any:
        return zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()


_DECOMPRESS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _Zstandard,
    ".zstd": _Zstandard,
}


def is_compressed(name: PurePath | str) -> bool:
    return PurePath(name).suffix.lower() in _DECOMPRESS


def file_kind(name: PurePath | str) -> str:
    """The extension that says what a file holds, less any that says how it is compressed."""
    path = PurePath(name)
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


def decompressed(file: IO[bytes], name: str) -> IO[bytes]:
    return _DECOMPRESS[PurePath(name).suffix.lower()](file) if is_compressed(name) else file


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def marked_encoding(start: bytes) -> str:
    """The encoding that a file's first bytes declare, or else UTF-8."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def lines_of(stream: Any, name: str) -> Iterator[str]:
    """Each line with its end, which is always a line feed."""
    buffered = io.BufferedReader(stream)
    start = buffered.peek(512)[:512]
    encoding, number = marked_encoding(start), 0
    # Bad bytes are let through as surrogates so that the line that holds them can be named.
    text = io.TextIOWrapper(buffered, encoding, errors="surrogateescape")
    try:
        if encoding == "utf-8-sig" and start.count(0) > len(start) / 8:
            raise UserError(f"{name}, line 1: is binary, or UTF-16 with no byte-order mark; save the file as UTF-8")
        for number, line in enumerate(text, 1):
            if not is_unicode(line):
                raise UserError(
                    f"{name}, line {number}: is not UTF-8 text (it may be Latin-1, Windows-1252 or binary); "
                    "save the file as UTF-8"
                )
            yield line
    except UnicodeDecodeError:
        raise UserError(f"{name}, after line {number}: is not valid {encoding}; save the file as UTF-8") from None
    finally:
        if not text.closed:
            text.detach()  # The file stays open for its owner.
            buffered.detach()
