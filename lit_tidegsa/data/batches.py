"""Batches. A training batch is a pure function of the seed and the step, and each rank takes a slice of it."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch

from lit_tidegsa.console import log
from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.corpus import Corpus
from lit_tidegsa.errors import SettingError

IGNORE = -100
"""A target that is not scored."""


class Batch(NamedTuple):
    """Both [rows, seq_len]. A rank with no share of a batch has one row in which nothing is scored."""

    inputs: torch.Tensor
    targets: torch.Tensor


def check_supply(corpus: Corpus, config: DataConfig, steps: int) -> None:
    """Refuse a corpus too short for one sequence, and warn if `steps` would repeat it."""
    sequences = (corpus.tokens["train"] - 1) // config.seq_len
    if sequences < 1:
        raise SettingError(
            "data.seq_len",
            f"{config.seq_len} is too long for the {corpus.tokens['train']} training tokens of {config.source}",
        )
    if steps * config.batch_size > sequences:
        log.warning(
            f"the run repeats data: it trains on {steps * config.batch_size * config.seq_len:,} tokens and "
            f"{config.source} gives {corpus.tokens['train']:,} ({steps * config.batch_size / sequences:.2f} passes). "
            "Arms with more capacity may memorise them"
        )


class TrainingBatches:
    """The training split in whole sequences, each seen once a pass, in an order drawn anew for each pass."""

    def __init__(self, corpus: Corpus, config: DataConfig, seed: int) -> None:
        self.ids, self.config, self.seed = corpus.ids("train"), config, seed
        self.sequences = (len(self.ids) - 1) // config.seq_len

    def get(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        length, first = self.config.seq_len, step * self.config.batch_size
        rows = []
        for sample in range(first + rank, first + self.config.batch_size, world_size):
            epoch, index = divmod(sample, self.sequences)
            start = length * shuffled(index, self.sequences, f"{self.seed}/{epoch}")
            rows.append(self.ids[start : start + length + 1])
        return _batch(rows, length)


class HeldOutBatches:
    """Scores each token of a split exactly once. Every rank has the same number of batches."""

    def __init__(self, corpus: Corpus, config: DataConfig, split: str, rank: int = 0, world_size: int = 1) -> None:
        self.ids, self.end_of_text = corpus.ids(split), corpus.end_of_text
        self.config, self.rank, self.world_size = config, rank, world_size
        self.starts = range(0, len(self.ids), config.seq_len)

    def __len__(self) -> int:
        return -(-len(self.starts) // self.config.batch_size)

    def __getitem__(self, index: int) -> Batch:
        size, length = self.config.batch_size, self.config.seq_len
        if index >= len(self):
            raise IndexError(index)
        rows = [
            self.ids[start - 1 : start + length] if start else np.append(self.end_of_text, self.ids[:length])
            for start in self.starts[index * size : (index + 1) * size][self.rank :: self.world_size]
        ]
        return _batch(rows, length)


def shuffled(index: int, size: int, key: str) -> int:
    """Where a permutation of range(size), chosen by `key`, sends `index`.

    A Feistel network, applied until it lands in range. Unlike a stored permutation it takes no memory, and no
    library's release can change it.
    """
    half = max(3, ((size - 1).bit_length() + 1) // 2)  # Narrower halves mix poorly.
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(8):
            noise = hashlib.blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        index = left << half | right
        if index < size:
            return index


def _batch(rows: list[np.ndarray], length: int) -> Batch:
    inputs = np.zeros((max(1, len(rows)), length), np.int64)
    targets = np.full_like(inputs, IGNORE)
    for index, row in enumerate(rows):
        inputs[index, : len(row) - 1], targets[index, : len(row) - 1] = row[:-1], row[1:]
    return Batch(torch.from_numpy(inputs), torch.from_numpy(targets))
