"""The share of a held-out text that is also in another text, found in one pass over the other.

Texts are compared as bytes with their white space left out, so the tokenizer and the layout make no difference.
A held-out byte counts as copied if it lies in

- a window of `WINDOW` bytes that occurs anywhere in the other text;
- a document that occurs there, however short it is; or
- a run of lines, `WINDOW` bytes or more in all, of which each occurs there, in any order.

Stretches of the held-out text are hashed once. The other text is then hashed at every offset, a block at a time.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lit_tidegsa.data.tokenizer import END_MARK

WINDOW = 160
"""About 200 characters of prose, which no stock phrase reaches."""
PHRASE = 32
"""A document or line shorter than a window is looked for in phrases of this length, or if shorter still, whole."""
SHORTEST_LINE = 16
"""Shorter lines do not count, or any text with one word per line would be a copy of any other."""

_STRIDE = 16
_BLOCK = 2**15
_STRETCHES, _STRETCH_BYTES = 512, 2048
_FLAG_BITS = 20
"""The bits that index a table of flags. A larger table would not fit in the processor's cache."""
_BASE = 0x9E3779B97F4A7C15
_SPACES = b" \t\r\v\f\0"

Intervals = np.ndarray
"""[2, N]: where each of N stretches of a text starts, and where it stops."""


class Speller:
    """Turns ids back into text for a `Search`."""

    def __init__(self, spellings: list[bytes]) -> None:
        kept = [spelling.translate(None, _SPACES) for spelling in spellings]
        self._bytes = np.frombuffer(b"".join(kept), np.uint8)
        self._lengths = np.array(list(map(len, kept)))
        self.vocab_size = len(kept)
        self.digest = hashlib.sha256(self._bytes.tobytes() + self._lengths.tobytes()).hexdigest()
        self._stops = self._lengths.cumsum()
        self._one_each = np.array(kept, "S1").view(np.uint8) if self._lengths.max() == 1 else None

    def text(self, ids: np.ndarray) -> Iterator[bytes]:
        at_once = int(np.clip(2**22 // self._lengths.max(), 1, _BLOCK))
        for start in range(0, len(ids), at_once):
            block = np.asarray(ids[start : start + at_once], np.intp)
            if self._one_each is not None:
                yield self._one_each.take(block).tobytes()
                continue
            lengths = self._lengths.take(block)
            shifts = np.repeat(self._stops.take(block) - lengths.cumsum(), lengths)
            yield self._bytes.take(shifts + np.arange(len(shifts))).tobytes()


class Search:
    """Looks for some held-out texts in others. Each text comes in parts, and `END_MARK` ends a document."""

    def __init__(self, texts: Iterable[Iterable[bytes]]) -> None:
        self._texts = [_HeldOut(_sample(text)) for text in texts]
        self._hashes = _distinct(np.sort(np.concatenate([text.hashes for text in self._texts])))
        self.size, self.digest = len(self._hashes), hashlib.sha256(self._hashes.data).hexdigest()
        # Two tables of flags, each indexed by some bits of a hash, spare most hashes the binary search.
        self._flags = np.zeros((2, 2**_FLAG_BITS), bool)
        for turn, flags in enumerate(self._flags):
            flags[_slots(self._hashes, turn)] = True

    def matches(self, other: Iterable[bytes]) -> np.ndarray:
        """For each distinct stretch that is looked for, whether `other` holds it."""
        found = np.zeros(len(self._hashes), bool)
        for block in _blocks(other) if len(found) else ():
            rows = np.hstack([_between(block.line_ends), _between(block.document_ends)])
            short_rows = block.hashes(rows[:, rows[1] - rows[0] < PHRASE])
            for hashes in (block.sliding(WINDOW), block.sliding(PHRASE), short_rows):
                for turn, flags in enumerate(self._flags):
                    hashes = hashes.compress(flags.take(_slots(hashes, turn)))
                hashes.sort()
                places = self._hashes.searchsorted(hashes).clip(max=len(found) - 1)
                found[places[self._hashes[places] == hashes]] = True
        return found

    def shares(self, found: np.ndarray) -> list[float]:
        """The share of each held-out text that is copied in other texts, given their `matches`."""
        return [text.share(found[self._hashes.searchsorted(text.hashes)]) for text in self._texts]


class _HeldOut:
    """One held-out text, as the hashes of the tiles that cover its windows, documents and lines."""

    def __init__(self, text: bytes) -> None:
        places = [(block.start + block.line_ends, block.start + block.document_ends) for block in _blocks([text])]
        line_ends, document_ends = (_distinct(np.sort(np.concatenate(ends))) for ends in zip(*places, strict=True))
        self._size = int(document_ends[-1])
        starts = np.arange(0, self._size - WINDOW + 1, _STRIDE)
        lines = _between(line_ends)
        alone = np.hstack([np.stack([starts, starts + WINDOW]), _between(document_ends)])
        self._spans = np.hstack([alone, lines[:, lines[1] - lines[0] >= SHORTEST_LINE]])
        self._counts_alone = np.arange(self._spans.shape[1]) < alone.shape[1]

        tiles, owners = _tiles(self._spans)
        order = tiles[1].argsort()
        tiles, self._owners = tiles[:, order], owners[order]
        hashes, done = [], 0
        for block in _blocks([text]):
            stop = tiles[1].searchsorted(block.start + block.size, "right")
            hashes.append(block.hashes(tiles[:, done:stop] - block.start))
            done = stop
        self.hashes = np.concatenate(hashes)

    def share(self, found: np.ndarray) -> float:
        """The share of this text that is copied, where `found` says which of `hashes` the other text has."""
        whole = np.ones(self._spans.shape[1], bool)
        whole[self._owners[~found]] = False
        runs = _merged(self._spans[:, whole])
        long_runs = runs[:, runs[1] - runs[0] >= min(WINDOW, self._size)]
        starts, stops = _merged(np.hstack([long_runs, self._spans[:, whole & self._counts_alone]]))
        return int((stops - starts).sum()) / max(1, self._size)


class _Block(NamedTuple):
    """A part of a text. The hash of bytes b[i:j] is the sum of b[k] · BASE^(k - i + 1), modulo 2^64."""

    start: int
    """The block's offset in the text. Its other offsets count from here."""
    size: int
    sums: np.ndarray
    """The hash of each prefix."""
    line_ends: np.ndarray
    document_ends: np.ndarray

    def hashes(self, spans: Intervals) -> np.ndarray:
        return (self.sums[spans[1]] - self.sums[spans[0]]) * _powers(-1)[spans[0]]

    def sliding(self, length: int) -> np.ndarray:
        """The hash of `length` bytes at every offset."""
        hashes = self.sums[length:] - self.sums[: max(0, self.size + 1 - length)]
        hashes *= _powers(-1)[: len(hashes)]
        return hashes


def _sample(parts: Iterable[bytes]) -> bytes:
    """Returns all of a short text, or evenly spaced stretches of a long one."""
    text = b"".join(part.translate(None, _SPACES) for part in parts)
    if len(text) <= _STRETCHES * _STRETCH_BYTES:
        return text
    starts = np.linspace(0, len(text) - _STRETCH_BYTES, _STRETCHES, dtype=np.int64)
    return END_MARK.join(text[start : start + _STRETCH_BYTES] for start in starts)


def _blocks(text: Iterable[bytes]) -> Iterator[_Block]:
    """Each block begins with the last window of the one before, so every stretch up to that long lies whole in one."""
    start, kept = 0, b""
    line_ends = document_ends = np.zeros(1, np.int64)
    for part in _in_even_parts(text):
        raw = np.frombuffer(part, np.uint8)
        marks = np.flatnonzero((raw == ord("\n")) | (raw == END_MARK[0]))
        places = len(kept) + marks - np.arange(len(marks))
        line_ends = _distinct(np.append(line_ends, places))
        document_ends = _distinct(np.append(document_ends, places[raw[marks] == END_MARK[0]]))
        kept += part.translate(None, b"\n" + END_MARK)
        sums = np.zeros(len(kept) + 1, np.uint64)
        np.cumsum(np.frombuffer(kept, np.uint8) * _powers(1)[: len(kept)], out=sums[1:])
        yield _Block(start, len(kept), sums, line_ends, document_ends)
        passed = max(0, len(kept) - WINDOW)
        start, kept = start + passed, kept[passed:]
        line_ends, document_ends = (ends[ends >= passed] - passed for ends in (line_ends, document_ends))


def _in_even_parts(text: Iterable[bytes]) -> Iterator[bytes]:
    """The text without its spaces, and with its last document ended."""
    held = bytearray()
    for part in text:
        held += part.translate(None, _SPACES)
        while len(held) >= _BLOCK:
            yield bytes(held[:_BLOCK])
            del held[:_BLOCK]
    yield bytes(held) + END_MARK


@functools.cache
def _powers(sign: int) -> np.ndarray:
    """For each place k in a block, BASE^(k + 1) if `sign` is 1, and BASE^-k if it is -1."""
    factors = np.full(_BLOCK + WINDOW + 1, pow(_BASE, sign, 2**64), np.uint64)
    factors[0] = _BASE if sign == 1 else 1
    return factors.cumprod()


def _slots(hashes: np.ndarray, turn: int) -> np.ndarray:
    """The top bits of each hash, or on the second turn those below them. The lowest bits mix poorly."""
    return ((hashes << np.uint64(_FLAG_BITS) if turn else hashes) >> np.uint64(64 - _FLAG_BITS)).view(np.int64)


def _distinct(ordered: np.ndarray) -> np.ndarray:
    """As `np.unique`, which is many times slower on values that are in order already."""
    return np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])


def _between(ends: np.ndarray) -> Intervals:
    return np.stack([ends[:-1], ends[1:]])


def _tiles(spans: Intervals) -> tuple[Intervals, np.ndarray]:
    """Stretches that cover each span from end to end, each overlapping the next by half; and the span of each."""
    lengths = spans[1] - spans[0]
    sizes = np.where(lengths >= WINDOW, WINDOW, np.minimum(lengths, PHRASE))
    steps = np.maximum(1, sizes // 2)
    counts = 1 - (sizes - lengths) // steps
    owners = np.repeat(np.arange(len(counts)), counts)
    ranks = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    starts = spans[0, owners] + np.minimum(ranks * steps[owners], (lengths - sizes)[owners])
    return np.stack([starts, starts + sizes[owners]]), owners


def _merged(spans: Intervals) -> Intervals:
    """The spans, with those that touch or overlap joined."""
    starts, stops = np.sort(spans)
    apart = starts[1:] > stops[:-1]
    return np.stack([np.append(starts[:1], starts[1:][apart]), np.append(stops[:-1][apart], stops[-1:])])
