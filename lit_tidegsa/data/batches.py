"""Batches. A training batch is a pure function of the seed and the step, and each rank takes a slice of it."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch

from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.corpus import Corpus
from lit_tidegsa.data.recall import tasks
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import SettingError

IGNORE = -100
"""A target that is not scored."""

Row = tuple[np.ndarray, np.ndarray]
"""The inputs and targets of one sequence."""


class Batch(NamedTuple):
    """Inputs and targets, both [rows, seq_len]. A rank with no share of a batch gets one unscored row."""

    inputs: torch.Tensor
    targets: torch.Tensor


def check_supply(corpus: Corpus, config: DataConfig, steps: int) -> None:
    """Refuse a corpus too short for one sequence, and warn if `steps` would repeat it or a setting has no effect."""
    given, defaults = config.flat(), DataConfig().flat()
    if ignored := [f"data.{key}" for key in config.unread if given[key] != defaults[key]]:
        log.warning(f"{config.source} does not read {', '.join(ignored)}")
    if config.chance is not None:
        log.info(f"Chance on {config.source} is an accuracy of {config.chance:.3f}")
        return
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
    """The training split in whole sequences, each seen once per pass, in an order drawn anew for each pass.

    A recall task has no passes: each of its examples is drawn from the seed and its own number.
    """

    def __init__(self, corpus: Corpus, config: DataConfig, seed: int) -> None:
        self.config, self.seed, self.shapes = config, seed, config.shapes
        if not self.shapes:
            self.ids = corpus.ids("train")
            self.sequences = (len(self.ids) - 1) // config.seq_len

    def get(self, step: int, rank: int = 0, world_size: int = 1) -> Batch:
        first, row = step * self.config.batch_size, self._example if self.shapes else self._sequence
        samples = range(first + rank, first + self.config.batch_size, world_size)
        return stacked(list(map(row, samples)), self.config.seq_len)

    def _sequence(self, sample: int) -> Row:
        epoch, index = divmod(sample, self.sequences)
        start = self.config.seq_len * shuffled(index, self.sequences, f"{self.seed}/{epoch}")
        return _shifted(self.ids[start : start + self.config.seq_len + 1])

    def _example(self, sample: int) -> Row:
        drawn = tasks.example(self.shapes[sample % len(self.shapes)], "train", f"{self.seed}/{sample}")
        return answered(drawn.inputs, drawn.answers[0])


class HeldOutBatches:
    """Scores each token of a split, or each answer of a task, exactly once. All ranks have equally many batches."""

    def __init__(self, corpus: Corpus, config: DataConfig, split: str, rank: int = 0, world_size: int = 1) -> None:
        self.ids, self.end_of_text = corpus.ids(split), corpus.end_of_text
        self.config, self.rank, self.world_size = config, rank, world_size
        self.starts = range(0, len(self.ids), config.seq_len * (2 if config.task_name else 1))

    def __len__(self) -> int:
        return -(-len(self.starts) // self.config.batch_size)

    def __getitem__(self, index: int) -> Batch:
        size = self.config.batch_size
        if index >= len(self):
            raise IndexError(index)
        starts = self.starts[index * size : (index + 1) * size][self.rank :: self.world_size]
        return stacked(list(map(self._row, starts)), self.config.seq_len)

    def _row(self, start: int) -> Row:
        stop = start + self.config.seq_len
        if self.config.task_name:
            return answered(self.ids[start:stop], self.ids[stop : stop + self.config.seq_len])
        return _shifted(self.ids[start - 1 : stop] if start else np.append(self.end_of_text, self.ids[:stop]))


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


def _shifted(ids: np.ndarray) -> Row:
    return ids[:-1], ids[1:]


def answered(inputs: np.ndarray, answers: np.ndarray) -> Row:
    """Makes a row from a task's example. Only the answers are scored."""
    return inputs, np.where(answers == tasks.BLANK, IGNORE, answers.astype(np.int64))


def stacked(rows: list[Row], length: int) -> Batch:
    """Stacks rows into a batch. Short rows are padded at their end, and the padding is not scored."""
    inputs = np.zeros((max(1, len(rows)), length), np.int64)
    targets = np.full_like(inputs, IGNORE)
    for index, (seen, wanted) in enumerate(rows):
        inputs[index, : len(seen)], targets[index, : len(wanted)] = seen, wanted
    return Batch(torch.from_numpy(inputs), torch.from_numpy(targets))
