"""Putting questions to a model, and counting its answers."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from lit_tidegsa.evaluate.subject import Subject
from lit_tidegsa.ops.loss import nats_and_hits

_Z = 1.959964
"""Half of a 95% interval, in standard deviations."""


class Cell(NamedTuple):
    """One difficulty."""

    pairs: int
    length: int


class DoesNotFit(Exception):
    """A cell has no examples. The message says why."""


class Quiz(NamedTuple):
    """One sequence, with one or more answers of one or more tokens."""

    inputs: np.ndarray
    places: np.ndarray
    """[scored]: where a token of an answer is due."""
    owners: np.ndarray
    """[scored]: the number of the answer that it belongs to."""
    targets: np.ndarray
    """[versions, scored]: the right tokens, then any that were right until they were overwritten."""
    depths: np.ndarray
    """[answers]: how far into the sequence each was stated, from 0 to 1."""


class Form(Protocol):
    """A task, as one model can be asked it."""

    description: str
    identity: object
    """Plain data that decides its examples."""
    values: int
    """The number of possible answers."""
    examples: int
    """A cell, by default."""
    pairs: tuple[int, ...]
    lengths: tuple[int, ...]
    """With `pairs`, the cells that `accuracy` stands for by default."""
    other_pairs: tuple[int, ...]
    other_lengths: tuple[int, ...]
    """These show how it carries over to other difficulties."""

    def chance(self, pairs: int) -> float: ...

    def quiz(self, cell: Cell, index: int) -> Quiz:
        """Raises `DoesNotFit`."""


@dataclass(frozen=True)
class Marks:
    """An entry for each answer, in each array."""

    right: np.ndarray
    stale: np.ndarray
    """NaN where no overwritten value was looked for."""
    nats: np.ndarray
    chances: np.ndarray
    depths: np.ndarray
    sequences: np.ndarray
    """The number of its sequence in its cell."""

    @classmethod
    def pooled(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate(arrays) for arrays in zip(*(vars(part).values() for part in parts), strict=True)))

    def where(self, kept: np.ndarray) -> Self:
        return type(self)(*(array[kept] for array in vars(self).values()))

    def summary(self) -> dict[str, float]:
        found = {"accuracy": self.right, "chance": self.chances, "stale": self.stale, "loss": self.nats}
        return {name: float(array.mean()) for name, array in found.items() if not np.isnan(array).all()}

    def interval(self) -> tuple[float, float]:
        """Wilson's, counting sequences and not answers, since the answers of one sequence may fail together."""
        share, spread = float(self.right.mean()), _Z**2 / len(np.unique(self.sequences))
        reach = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
        low, high = ((share + spread / 2 + sign * reach) / (1 + spread) for sign in (-1, 1))
        return min(max(low, 0.0), share), max(min(high, 1.0), share)


@torch.no_grad()
def mark(subject: Subject, quizzes: list[Quiz], first: int, chance: float) -> Marks:
    """An answer is right if greedy decoding would give every token of it. `first` is the number of the first quiz."""
    model, device = subject.model, subject.device
    # Filler at the end of a row cannot reach an earlier place.
    inputs = pad_sequence([torch.from_numpy(quiz.inputs) for quiz in quizzes], batch_first=True).to(device)
    rows = np.repeat(np.arange(len(quizzes)), [len(quiz.places) for quiz in quizzes])
    hidden = model.hidden(inputs)[torch.from_numpy(rows), torch.from_numpy(np.concatenate([q.places for q in quizzes]))]

    answers = np.array([len(quiz.depths) for quiz in quizzes])
    owners = np.concatenate([quiz.owners for quiz in quizzes]) + (answers.cumsum() - answers)[rows]
    nats, given = [], []
    for targets in np.concatenate([quiz.targets for quiz in quizzes], axis=1):
        losses, hits = nats_and_hits(hidden, model.head_weight, torch.from_numpy(targets).to(device))
        nats.append(np.bincount(owners, losses.double().cpu().numpy()))
        given.append(np.bincount(owners, ~hits.cpu().numpy()) == 0)
    right, *old = given
    return Marks(
        right=right,
        stale=np.any(old, axis=0) if old else np.full(len(right), np.nan),
        nats=nats[0],
        chances=np.full(len(right), chance),
        depths=np.concatenate([quiz.depths for quiz in quizzes]),
        sequences=first + np.repeat(np.arange(len(quizzes)), answers),
    )
