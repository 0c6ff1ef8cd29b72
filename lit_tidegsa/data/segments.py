"""Tokenises one shard into segments, which are files that survive a kill.

Segment N of a shard is `N.ids`, its training tokens; `N.text`, the text of its candidates for the held-out splits; and
`N.npz`, which is written last and has an entry for each candidate and each part of a training document. A worker that
finds segments reads the shard again, passes over as many entries as they hold, and goes on from there.
"""

import concurrent.futures
import contextlib
import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lit_tidegsa.data.parts import in_parts
from lit_tidegsa.data.readers import Tally
from lit_tidegsa.data.shards import Shard
from lit_tidegsa.data.splits import Candidate, Piece, store
from lit_tidegsa.data.stamps import SourceChangedError, stamps
from lit_tidegsa.data.tokenizer import Tokenizer
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.files import replacing

BATCH_CHARACTERS = 1_000_000
SEGMENT_CHARACTERS = 32_000_000
"""A killed worker loses at most one segment, which takes about ten seconds to make."""

ENTRY = np.dtype(
    [
        ("tokens", "<u4"),
        ("characters", "<u4"),
        ("ends", "?"),
        ("hash", "<u8"),  # This and the next are 0 unless the entry is a candidate.
        ("bytes", "<u8"),
        ("skipped", "<u4"),  # This and the next count the shard's rows so far.
        ("mended", "<u4"),
    ]
)


@dataclass(frozen=True)
class Segment:
    path: Path
    """The path of its files, without their extension."""
    entries: np.ndarray
    checksum: int
    """The CRC-32 of its ids."""
    last: bool
    faulty_rows: tuple[int, int]
    warnings: dict[str, Any]
    """With `faulty_rows`, what the shard's `Tally` has recorded so far."""


def segments(folder: Path) -> Iterator[Segment]:
    """Yields the finished segments of a shard."""
    for number in itertools.count():
        if not (path := folder / f"{number}.npz").exists():
            return
        with np.load(path) as stored:
            segment = Segment(path.with_suffix(""), stored["entries"], **json.loads(stored["note"].tobytes()))
        yield segment


class ShardJob(NamedTuple):
    shard: Shard[Piece | Candidate]
    folder: Path
    source: str
    limit: int | None
    """No more of the shard's tokens than this are needed."""
    least_documents: int
    """At least this many documents are read, whatever the limit."""


def tokenise_shard(tokenizer: Tokenizer, job: ShardJob, show: Callable[[int, int], None] | None = None) -> None:
    """Finishes a shard's segments. `show` gets the bytes read and the tokens made so far."""
    number = entries = tokens = 0
    for segment in segments(job.folder):
        if segment.last:
            return
        number, entries, tokens = (
            number + 1,
            entries + len(segment.entries),
            tokens + int(segment.entries["tokens"].sum()),
        )
    job.folder.mkdir(parents=True, exist_ok=True)
    tally, documents, surplus = Tally(), 0, 0
    with _Writer(tokenizer, job, tally, number, tokens) as writer:
        try:
            for index, item in enumerate(_items(job, tokenizer, tally)):
                ends = isinstance(item, Candidate) or item.ends
                documents += ends
                if index >= entries:
                    writer.add(item)
                    if show and not index % 64:
                        show(tally.bytes_read, writer.tokens)
                    # `Assembler` stops at the end of the batch in which the budget is spent, which lies before this.
                    surplus += len(item.text) if writer.has_enough and isinstance(item, Piece) else 0
                    if surplus > BATCH_CHARACTERS and documents + (not ends) >= job.least_documents:
                        break
        except UserError:  # The text before a fault may fill the budget, or be kept until an outage is over.
            writer.commit(last=False)
            raise
        writer.commit(last=True)


def _items(job: ShardJob, tokenizer: Tokenizer, tally: Tally) -> Iterator[Piece | Candidate]:
    """Yields the shard's candidates, and its training text in parts that can be encoded on their own."""
    for kind, group in itertools.groupby(job.shard.read(tally), type):
        items: Iterator[Any] = group
        yield from items if kind is Candidate else in_parts(items, tokenizer, job.source)


class _Writer(contextlib.ExitStack):
    """Encodes each batch in a thread while the next is read, and closes a segment whenever it is full."""

    def __init__(self, tokenizer: Tokenizer, job: ShardJob, tally: Tally, number: int, tokens: int) -> None:
        super().__init__()
        self._tokenizer, self._job, self._tally, self._number, self.tokens = tokenizer, job, tally, number, tokens
        self._threads = self.enter_context(concurrent.futures.ThreadPoolExecutor(2))
        self._encoding: tuple[np.ndarray, concurrent.futures.Future] | None = None
        self._batch: list[tuple[int, ...]] = []
        self._pieces: list[Piece] = []
        self._batch_characters = 0
        self._begin()

    @property
    def has_enough(self) -> bool:
        return self._job.limit is not None and self.tokens >= self._job.limit

    def add(self, item: Piece | Candidate) -> None:
        if self._characters >= SEGMENT_CHARACTERS:
            self.commit(last=False)
            self._begin()
        if isinstance(item, Candidate):
            size = store(item.document, self._text)
            self._batch.append((0, 0, True, item.hashed, size, *self._tally.faulty_rows))
        else:
            size = len(item.text)
            self._batch.append((0, size, item.ends, 0, 0, *self._tally.faulty_rows))
            self._pieces.append(item)
        self._characters += size
        self._batch_characters += size
        if self._batch_characters >= BATCH_CHARACTERS:
            self._flush()

    def commit(self, last: bool) -> None:
        if not (last or self._batch or self._encoding):
            return
        self._flush()
        self._collect()
        for file in (self._ids, self._text):
            file.flush()
            os.fsync(file.fileno())
            file.close()
        for before in self._job.shard.stamps:
            if stamps([Path(before[0])]) != [before]:
                raise SourceChangedError(before[0])
        note = {"checksum": self._checksum, "last": last, "faulty_rows": self._tally.faulty_rows}
        encoded = json.dumps(note | {"warnings": self._tally.warnings()}).encode()
        with replacing(self._job.folder / f"{self._number}.npz") as record:
            np.savez(record, entries=np.concatenate(self._entries), note=np.frombuffer(encoded, np.uint8))
        self._number += 1

    def _begin(self) -> None:
        self._ids, self._text = (
            self.enter_context((self._job.folder / f"{self._number}.{kind}").open("wb")) for kind in ("ids", "text")
        )
        self._entries: list[np.ndarray] = []
        self._checksum = self._characters = 0

    def _flush(self) -> None:
        texts, ends = [piece.text for piece in self._pieces], [piece.ends for piece in self._pieces]
        if self.has_enough:  # The rest is only read, to find the candidates in it.
            texts, ends = [""] * len(texts), [False] * len(ends)
        encoding = np.array(self._batch, ENTRY), self._threads.submit(self._tokenizer.encode_joined, texts, ends)
        self._batch, self._pieces, self._batch_characters = [], [], 0
        self._collect()
        self._encoding = encoding

    def _collect(self) -> None:
        if self._encoding:
            entries, future = self._encoding
            ids, lengths = future.result()
            entries["tokens"][entries["bytes"] == 0] = lengths
            self._entries.append(entries)
            self._ids.write(ids.data)
            self._checksum, self.tokens, self._encoding = (
                zlib.crc32(ids.data, self._checksum),
                self.tokens + len(ids),
                None,
            )
