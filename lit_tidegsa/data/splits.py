"""Divides a source's text into training, validation and test. It depends on the text alone, never on a seed."""

import codecs
import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from lit_tidegsa.data.decoding import BLOCK_BYTES
from lit_tidegsa.data.documents import HELD_CHARACTERS, Document, LongText, measure, stretches
from lit_tidegsa.data.readers import Tally
from lit_tidegsa.data.shards import Documents, Shard

SPLITS = ("train", "val", "test")
HELD_OUT = SPLITS[1:]
HELD_OUT_SHARE = 0.05
STREAMED_DOCUMENTS = 100_000
"""As `data.held_out`, a data set on the hub is read this far, since it may be endless."""
ENOUGH_DOCUMENTS = 200
"""With fewer, 5% by hash is so few documents that its size is mostly luck."""

_Read = Callable[[Tally], Iterator[Document]]


class Piece(NamedTuple):
    split: str
    text: str
    ends: bool = True
    """False where the document goes on in another piece, or was cut at a cap. The cut may fall inside a word."""


class Candidate(NamedTuple):
    """A document whose hash marks it for a held-out split. It is trained on if enough others have lower hashes."""

    hashed: int
    document: Document


class HashRule(NamedTuple):
    """Marks a share of all documents for validation, and the next such share for test."""

    lacking: tuple[str, ...]
    share: float

    def split(self, hashed: int) -> str:
        split = {0: "val", 1: "test"}.get(int(hashed / 2**64 / self.share), "train")
        return split if split in self.lacking else "train"

    def deal(self, read: _Read, tally: Tally) -> Iterator[Piece | Candidate]:
        for document in read(tally):
            if self.lacking and self.split(hashed := measure(document)[0]) != "train":
                yield Candidate(hashed, document)
            else:
                yield from whole("train", document)

    def choose(self, hashes: np.ndarray, sizes: np.ndarray, cap: int) -> dict[str, np.ndarray]:
        """Each split's candidates, by index. The lowest hashes are held out, so they sample the whole source."""
        order = hashes.argsort(kind="stable")
        buckets = (hashes[order] / 2.0**64 / self.share).astype(np.int64)
        chosen, spare = {}, [order[:0]]
        for split in self.lacking:
            marked = order[buckets == HELD_OUT.index(split)]
            taken = np.count_nonzero(sizes[marked].cumsum() - sizes[marked] < cap)
            chosen[split], rest = marked[:taken], marked[taken:]
            # A copy of a held-out document must not train.
            spare.append(rest[hashes[rest] != hashes[marked[taken - 1]]] if taken else rest)
        return chosen | {"train": np.concatenate(spare)}


class Splitter:
    """Keeps a source's own splits, and takes those it lacks from its training text."""

    def __init__(self, documents: dict[str, Documents], max_eval_bytes: int, share: float = HELD_OUT_SHARE) -> None:
        self.documents, self.cap = documents, max_eval_bytes
        self.rule = HashRule(tuple(split for split in HELD_OUT if split not in documents), share)
        self.surveyed = 0
        """How many documents it took to see that hashing fills every split. They are read whatever the budget."""
        self.starts: list[int] = []
        """If the text is split by position: the byte at which each shard begins, and then its length."""
        self.survey_tally = Tally()
        self.cut: list[str] = []
        """The source's own splits that went on past the cap."""
        if self.rule.lacking:
            self._survey()

    def _survey(self) -> None:
        """Read until it is clear that hashing fills every split. A source that ends first is split by position."""
        lacking, splits, starts, count = len(self.rule.lacking), set(), [0], 0
        wanted = lacking + (self.rule.share * lacking < 1)
        for shard in self.documents["train"].shards:
            starts.append(starts[-1])
            for document in shard.read(self.survey_tally):
                hashed, size = measure(document)
                splits.add(self.rule.split(hashed))
                starts[-1] += size
                count += 1
                if count >= ENOUGH_DOCUMENTS and len(splits) >= wanted:
                    self.surveyed = count
                    return
        self.starts = starts

    def describe(self) -> str:
        how, lacking = "position" if self.starts else "hash", self.rule.lacking
        made = f"{' and '.join(lacking)} taken by {how}" if lacking else "the source's own splits"
        return f"{made}; {' and '.join(self.cut)} cut at data.max_eval_bytes" if self.cut else made

    def training_shards(self) -> list[Shard[Piece | Candidate]]:
        """The training text, with the candidates among it."""
        shards = self.documents["train"].shards
        deals: list[Callable[..., Iterator[Piece | Candidate]]]
        if self.starts:
            limit = {"train": self._limits()["train"]}
            deals = [functools.partial(_by_position, limit, start) for start in self.starts[:-1]]
        else:
            deals = [self.rule.deal] * len(shards)
        return [
            Shard(functools.partial(deal, shard.read), shard.size, shard.stamps)
            for deal, shard in zip(deals, shards, strict=True)
        ]

    def training_pieces(self) -> Iterator[Piece]:
        """Text that is sure to be in no held-out split, whatever the caps."""
        return (item for shard in self.training_shards() for item in shard.read(Tally()) if isinstance(item, Piece))

    def held_out_pieces(self, tally: Tally) -> Iterator[Piece]:
        """The source's own held-out splits, and those that are taken by position."""
        if self.starts:
            limits = self._limits()
            for shard, (start, stop) in zip(
                self.documents["train"].shards, itertools.pairwise(self.starts), strict=True
            ):
                if stop > limits["train"]:
                    pieces = _by_position(limits, start, shard.read, Tally())
                    yield from (piece for piece in pieces if piece.split != "train")
        for split in HELD_OUT:
            if split in self.documents:
                yield from self._capped(split, self.documents[split](tally))

    def _limits(self) -> dict[str, int]:
        """The byte at which each split ends. The end of the text is held out."""
        length, splits = self.starts[-1], ["train", *self.rule.lacking]
        size = min(int(self.rule.share * length), self.cap)
        return {split: length - size * (len(splits) - number) for number, split in enumerate(splits, 1)}

    def _capped(self, split: str, documents: Iterator[Document]) -> Iterator[Piece]:
        room = self.cap
        for text, last in _all_stretches(documents):
            encoded = text.encode()
            if len(encoded) > room:
                self.cut.append(split)
                yield Piece(split, encoded[:room].decode(errors="ignore"), ends=False)
                return
            room -= len(encoded)
            yield Piece(split, text, ends=last)


def _by_position(limits: dict[str, int], position: int, read: _Read, tally: Tally) -> Iterator[Piece]:
    """Deals out a shard that begins at `position`, for a source with too few documents to split by hash."""
    for text, last in _all_stretches(read(tally)):
        encoded, start = memoryview(text.encode()), 0
        for split, limit in limits.items():
            end = min(len(encoded), limit - position)
            while start < end < len(encoded) and encoded[end] >> 6 == 0b10:  # Inside a character.
                end += 1
            if end > start:
                yield Piece(split, str(encoded[start:end], "utf-8"), ends=last and end == len(encoded))
                start = end
        position += len(encoded)


def only_training(documents: dict[str, Documents]) -> dict[str, Documents]:
    """All the training text, and no held-out text."""
    return {"train": documents["train"]} | dict.fromkeys(HELD_OUT, Documents([]))


def split_to_halve(own: Container[str]) -> str | None:
    """Returns the split of `data.held_out` that gives both validation and test, or None if it has those two itself."""
    if all(split in own for split in HELD_OUT):
        return None
    return next(split for split in reversed(SPLITS) if split in own)


def shared_pieces(own: dict[str, Documents], endless: bool, cap: int, tally: Tally, scratch: Path) -> Iterator[Piece]:
    """Yields the validation and test text of `data.held_out`.

    If it has only one of those splits, that split is halved. If it has neither, all its text is halved.
    """
    if (halved := split_to_halve(own)) is None:
        yield from Splitter(own, cap).held_out_pieces(tally)
        return
    text = own[halved]
    first = Shard(lambda tally: itertools.islice(text(tally), STREAMED_DOCUMENTS if endless else None))
    splitter = Splitter({"train": dataclasses.replace(text, shards=[first])}, cap, share=0.5)
    if splitter.starts:
        tally.add(splitter.survey_tally)
        yield from splitter.held_out_pieces(tally)
        return
    with tempfile.TemporaryFile(dir=scratch) as waiting:
        candidates = (item for item in splitter.rule.deal(first.read, tally) if isinstance(item, Candidate))
        hashes, sizes = np.fromiter(((one.hashed, store(one.document, waiting)) for one in candidates), "2u8").T
        chosen, offsets = splitter.rule.choose(hashes, sizes, cap), sizes.cumsum() - sizes
        for split in HELD_OUT:
            for index in chosen[split]:
                yield from whole(split, read_back(waiting, int(offsets[index]), int(sizes[index])))


def whole(split: str, document: Document) -> Iterator[Piece]:
    return (Piece(split, text, ends=last) for text, last in stretches(document))


def store(document: Document, file: IO[bytes]) -> int:
    """Writes a document for `read_back`, and returns its size."""
    return sum(file.write(text.encode()) for text, _ in stretches(document))


def read_back(file: IO[bytes], start: int, size: int) -> Document:
    def blocks() -> Iterator[str]:
        file.seek(start)
        return codecs.iterdecode(
            (file.read(min(BLOCK_BYTES, size - at)) for at in range(0, size, BLOCK_BYTES)), "utf-8"
        )

    return LongText(blocks) if size > HELD_CHARACTERS else "".join(blocks())


def _all_stretches(documents: Iterable[Document]) -> Iterator[tuple[str, bool]]:
    return (stretch for document in documents for stretch in stretches(document))
