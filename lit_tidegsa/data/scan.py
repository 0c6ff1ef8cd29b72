"""The one pass over a split's ids, which checks, counts and hashes them and looks in them for held-out text.

The ids are read in blocks, on all cores. What is found in a block of a user's file is kept in the cache, so that no
later run reads it again, whichever other files or budget it has.
"""

import contextlib
import functools
import io
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lit_tidegsa.data.overlap import Search, Speller
from lit_tidegsa.data.spans import Span, length
from lit_tidegsa.data.stamps import cache_folder
from lit_tidegsa.data.workers import in_order, worker_count
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.files import digest
from lit_tidegsa.util.progress import bar

_FORMAT = 1
_BLOCK_IDS = 2**24
_CONTEXT_IDS = 1024
"""A search goes this far into the next block, so that it finds a passage that lies across the two."""
_IDS_AT_ONCE = 2**18
_IDS_PER_WORKER = 2**23
_BASE, _MODULUS = 0xD1342543DE82EF95, 2**64


class ScanResult(NamedTuple):
    counts: np.ndarray
    """How often each id occurs."""
    hashed: int
    """The sum of mix(id) · BASE^place, modulo 2^64. It is the same however the ids are cut into files and blocks."""
    matches: np.ndarray
    """What `Search.matches` gives."""


class _Question(NamedTuple):
    vocab_size: int
    """0 if the ids are not to be counted."""
    speller: Speller | None
    search: Search | None


def scan(spans: Sequence[Span], spellings: list[bytes], search: Search | None, count: bool = True) -> ScanResult:
    """Scans the spans, reusing cached results for their blocks. An id outside the vocabulary is refused."""
    question = _Question(len(spellings) * count, Speller(spellings) if search else None, search)
    blocks = [(span, start) for span in spans for start in range(0, span.tokens, _BLOCK_IDS)]
    unread = sum(min(_BLOCK_IDS, span.tokens - start) for span, start in blocks if not _is_noted(question, span, start))
    counts, hashed, done = np.zeros(question.vocab_size, np.int64), 0, 0
    matches = np.zeros(search.size if search else 0, bool)
    results = in_order(_scan_block, question, blocks, worker_count(min(len(blocks), unread // _IDS_PER_WORKER)))
    label = "Checking the token files" if count else "Looking for held-out text in training"
    with contextlib.closing(results), bar(label, length(spans)) as show:
        for result, (span, start) in zip(results, blocks, strict=True):
            found = result()
            counts += found.counts
            matches |= found.matches
            hashed = (hashed + found.hashed * pow(_BASE, done, _MODULUS)) % _MODULUS
            show(done := done + min(_BLOCK_IDS, span.tokens - start))
    return ScanResult(counts, hashed, matches)


def _notes(question: _Question, span: Span, start: int) -> dict[str, Path]:
    """Where the counts and the matches of a block are kept, for those that are asked for."""
    block, context = span.part(start, start + _BLOCK_IDS), span.part(start, start + _BLOCK_IDS + _CONTEXT_IDS)
    keys: dict[str, object] = {"counts": [block, question.vocab_size]} if question.vocab_size else {}
    if question.search and question.speller:
        keys["matches"] = [context, question.search.digest, question.speller.digest]
    return {name: cache_folder() / "scans" / f"{digest([_FORMAT, key])}.npz" for name, key in keys.items()}


def _is_noted(question: _Question, span: Span, start: int) -> bool:
    return all(path.exists() for path in _notes(question, span, start).values())


def _scan_block(question: _Question, block: tuple[Span, int]) -> ScanResult:
    span, start = block
    found = {"counts": np.zeros(0, np.int64), "hashed": np.zeros((), np.uint64), "matches": np.zeros(0, bool)}
    for name, path in _notes(question, span, start).items():
        try:
            with np.load(path) as noted:
                found |= dict(noted)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            found |= (new := (_count if name == "counts" else _match)(question, span, start))
            if span.stamp:
                _note(path, new, span)
    return ScanResult(found["counts"], int(found["hashed"]), found["matches"])


def _note(path: Path, arrays: dict[str, np.ndarray], span: Span) -> None:
    span.mapped()  # It refuses a file that changed meanwhile.
    np.savez_compressed(packed := io.BytesIO(), allow_pickle=False, **arrays)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        own = path.with_suffix(f".{os.getpid()}")
        own.write_bytes(packed.getvalue())
        own.replace(path)


def _stretches(span: Span, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields places and the ids there. The file is mapped anew for each, so that pages already read leave memory."""
    for at in range(start, min(stop, span.tokens), _IDS_AT_ONCE):
        yield at, span.part(at, min(stop, at + _IDS_AT_ONCE)).mapped()


def _count(question: _Question, span: Span, start: int) -> dict[str, np.ndarray]:
    counts, hashed, mixed = np.zeros(question.vocab_size, np.int64), 0, _mixed(question.vocab_size)
    for at, stored in _stretches(span, start, start + _BLOCK_IDS):
        ids = checked(stored, span, at, question.vocab_size)
        counts += np.bincount(ids, minlength=question.vocab_size)
        hashed += int(mixed.take(ids) @ _powers()[: len(ids)]) * pow(_BASE, at - start, _MODULUS)
    return {"counts": counts, "hashed": np.array(hashed % _MODULUS, np.uint64)}


def _match(question: _Question, span: Span, start: int) -> dict[str, np.ndarray]:
    speller, search = question.speller, question.search
    assert speller and search
    stretches = _stretches(span, start, start + _BLOCK_IDS + _CONTEXT_IDS)
    text = (part for at, ids in stretches for part in speller.text(checked(ids, span, at, speller.vocab_size)))
    return {"matches": search.matches(text)}


def checked(stored: np.ndarray, span: Span, start: int, vocab_size: int) -> np.ndarray:
    """Returns the ids that lie at `start` in `span` as indices, unless one is outside the vocabulary."""
    ids = np.asarray(stored).astype(np.intp)
    if len(ids) and ids.view(np.uintp).max() >= vocab_size:
        place = int((ids.view(np.uintp) >= vocab_size).argmax())
        raise UserError(
            f"{span.path}: has the id {stored[place]:,} at byte {span.part(start + place, span.tokens).offset:,}, but "
            f"data.tokenizer has only {vocab_size:,} ids. Set it to the tokenizer that made the file; and if the ids "
            f"are not {stored.dtype.name}, set data.token_type"
        )
    return ids


@functools.cache
def _powers() -> np.ndarray:
    return np.append(np.uint64(1), np.full(_IDS_AT_ONCE - 1, _BASE, np.uint64)).cumprod()


@functools.cache
def _mixed(vocab_size: int) -> np.ndarray:
    """A well-spread 64-bit number for each id."""
    numbers = np.arange(1, vocab_size + 1, dtype=np.uint64)
    for _ in range(3):
        numbers *= np.uint64(_BASE)
        numbers ^= numbers >> np.uint64(32)
    return numbers
