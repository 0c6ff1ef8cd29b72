"""Has workers tokenise the shards, and joins their segments in order into `train.bin`.

The result depends on the entries of the segments and on their order alone. So neither the number of workers nor the
places where segments end can change it.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from lit_tidegsa.data import segments as segment_files
from lit_tidegsa.data.readers import Tally
from lit_tidegsa.data.segments import Segment, ShardJob, segments, tokenise_shard
from lit_tidegsa.data.shards import Shard
from lit_tidegsa.data.splits import Candidate, Piece, read_back, whole
from lit_tidegsa.data.tokenizer import Tokenizer
from lit_tidegsa.data.workers import in_order, worker_count
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.progress import bar

CANDIDATE = np.dtype([("hash", "<u8"), ("bytes", "<u8"), ("file", "<u4"), ("offset", "<u8")])
_IDS_AT_ONCE = 2**18
_CANDIDATE_SHARD_BYTES = 32_000_000

Shards = list[Shard[Piece | Candidate]]


class DamagedSegmentError(UserError):
    """A finished segment is not what was written."""

    exit_code = 1


class Assembler(contextlib.ExitStack):
    """Writes the training split, and gathers the candidates that were read with it."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, source: str, budget: int | None, surveyed: int) -> None:
        super().__init__()
        self.tokens = self.documents = 0
        self.counts, self.hashed, self.tally = np.zeros(tokenizer.size, np.int64), hashlib.sha256(), Tally()
        self._tokenizer, self._source, self._budget, self._surveyed = tokenizer, source, budget, surveyed
        (folder / "train.bin").touch()
        self._file = self.enter_context((folder / "train.bin").open("r+b"))
        self._candidates, self._text_files = [np.zeros(0, CANDIDATE)], list[Path]()
        self._read_tokens = self._read_documents = self._batch_characters = 0
        self._noticed = self._stopped = False

    @property
    def budget_spent(self) -> bool:
        return self.tokens == self._budget

    @property
    def candidates(self) -> np.ndarray:
        return np.concatenate(self._candidates)

    def candidate_shards(self, split: str, candidates: np.ndarray) -> Shards:
        """Reads these candidates back, as text for `split`."""
        numbers = (candidates["bytes"].cumsum() // _CANDIDATE_SHARD_BYTES).astype(np.int64)
        shards: Shards = []
        for part in np.split(candidates, np.flatnonzero(np.diff(numbers)) + 1) if len(candidates) else ():
            files = {number: str(self._text_files[number]) for number in np.unique(part["file"]).tolist()}
            shards.append(Shard(functools.partial(_candidate_pieces, split, files, part), int(part["bytes"].sum())))
        return shards

    def add(self, shards: Shards, work: Path, label: str) -> None:
        """Appends the shards' training text, up to the budget. Their segments are kept under `work`."""
        total, done, start = sum(shard.size for shard in shards), 0, 0
        with bar(label, 1) as show:

            def advance(read: int, made: int) -> None:
                show(max((done + read) / total, (self.tokens + made) / self._budget if self._budget else 0))

            while start < len(shards) and not self._stopped:
                wave = range(start, start := self._wave_end(shards, start, done))
                jobs = (self._job(shards[index], work / str(index)) for index in wave)
                workers = worker_count(len(wave))
                task = functools.partial(tokenise_shard, show=advance if workers == 1 else None)
                with contextlib.closing(in_order(task, self._tokenizer, jobs, workers)) as results:
                    for index, result in zip(wave, results, strict=True):
                        self._take_shard(result, work / str(index))
                        done += shards[index].size
                        advance(0, 0)
                        if self._stopped:
                            break

    def finish(self) -> None:
        self._file.truncate(self.tokens * self._tokenizer.id_type.itemsize)
        os.fsync(self._file.fileno())

    def _wave_end(self, shards: Shards, start: int, size_done: int) -> int:
        """Returns the end of the range of shards that the rest of the budget likely needs. Only those are fetched."""
        if self._budget is None:
            return len(shards)
        wanted = (self._budget - self.tokens) * size_done / max(1, self.tokens)
        sizes = np.cumsum([shard.size for shard in shards[start:]])
        return min(len(shards), start + 1 + int(sizes.searchsorted(wanted)))

    def _job(self, shard: Shard[Piece | Candidate], folder: Path) -> ShardJob:
        limit = None if self._budget is None else self._budget - self.tokens
        return ShardJob(shard, folder, self._source, limit, self._surveyed - self._read_documents)

    def _take_shard(self, result: Callable[[], None], folder: Path) -> None:
        fault, last, faulty_rows = None, None, (0, 0)
        try:
            result()
        except UserError as error:
            fault = error
        for last in segments(folder):
            entries = last.entries[: self._needed(last.entries)]
            self._append(last, entries)
            if self._stopped:
                faulty_rows = (int(entries["skipped"][-1]), int(entries["mended"][-1]))
                break
            faulty_rows = last.faulty_rows
        if fault and not self._stopped:
            raise fault
        if last:
            self.tally.add_warnings(last.warnings)
            self.tally.count_rows(*faulty_rows)

    def _needed(self, entries: np.ndarray) -> int:
        """How many of these entries are read before the budget stops the read.

        The budget is looked at after each batch of text, and the read stops with the document in which that batch
        ends. This decides the candidates, and so the held-out text of every corpus that has a budget.
        """
        if self._budget is None:
            return len(entries)
        for count, (tokens, characters, ends) in enumerate(entries[["tokens", "characters", "ends"]].tolist(), 1):
            self._read_tokens += tokens
            self._read_documents += ends
            self._batch_characters += characters
            if self._batch_characters >= segment_files.BATCH_CHARACTERS:
                self._batch_characters, self._noticed = 0, self._read_tokens >= self._budget
            if self._noticed and self._read_documents + (not ends) >= self._surveyed:
                self._stopped = True
                return count
        return len(entries)

    def _append(self, segment: Segment, entries: np.ndarray) -> None:
        waiting = entries[entries["bytes"] > 0]
        candidates = np.empty(len(waiting), CANDIDATE)
        candidates["hash"], candidates["bytes"] = waiting["hash"], waiting["bytes"]
        candidates["file"], candidates["offset"] = len(self._text_files), waiting["bytes"].cumsum() - waiting["bytes"]
        self._candidates.append(candidates)
        self._text_files.append(text := segment.path.with_suffix(".text"))

        stored = int(segment.entries["tokens"].sum())
        kept = stored if self._budget is None else min(stored, self._budget - self.tokens)
        ended = entries["ends"] & (entries["tokens"] > 0) & (entries["tokens"].cumsum() <= kept)
        if (
            self._copy(segment, stored, kept) != segment.checksum
            or text.stat().st_size != segment.entries["bytes"].sum()
        ):
            raise DamagedSegmentError(f"the unfinished tokens in {segment.path.parent} are damaged; run this again")
        self.tokens, self.documents = self.tokens + kept, self.documents + int(ended.sum())
        if kept == stored:  # `train.bin` stands in for the file from now on, so the tokens need no room twice.
            self._file.flush()
            os.fsync(self._file.fileno())
            segment.path.with_suffix(".ids").unlink(missing_ok=True)

    def _copy(self, segment: Segment, stored: int, kept: int) -> int:
        """Takes the first `kept` ids of a segment, and returns the checksum of them all."""
        id_type, path, checksum = self._tokenizer.id_type, segment.path.with_suffix(".ids"), 0
        self._file.seek(self.tokens * id_type.itemsize)
        with path.open("rb") if path.exists() else contextlib.nullcontext(self._file) as origin:
            for start in range(0, stored, _IDS_AT_ONCE):
                block = origin.read(min(_IDS_AT_ONCE, stored - start) * id_type.itemsize)
                checksum = zlib.crc32(block, checksum)
                ids = np.frombuffer(block, id_type, len(block) // id_type.itemsize)[: max(0, kept - start)]
                self.counts += np.bincount(ids, minlength=len(self.counts))[: len(self.counts)]
                self.hashed.update(ids.data)
                if origin is not self._file:
                    self._file.write(ids.data)
        return checksum


def _candidate_pieces(split: str, files: dict[int, str], candidates: np.ndarray, tally: Tally) -> Iterator[Piece]:
    for number, group in itertools.groupby(candidates[["file", "offset", "bytes"]].tolist(), lambda one: one[0]):
        with open(files[number], "rb", buffering=0) as file:  # noqa: PTH123
            for _, offset, size in group:
                yield from whole(split, read_back(file, offset, size))
                tally.closed_bytes += size
