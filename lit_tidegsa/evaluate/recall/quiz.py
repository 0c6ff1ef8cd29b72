"""Poses recall questions to a model, and scores its answers."""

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
    """One difficulty level of the grid."""

    pairs: int
    length: int


class DoesNotFit(Exception):
    """A cell's examples cannot be built. The message says why."""


class Quiz(NamedTuple):
    """One sequence, with one or more answers of one or more tokens."""

    inputs: np.ndarray
    places: np.ndarray
    """[scored]: the positions at which the model must predict a token of an answer."""
    owners: np.ndarray
    """[scored]: the index of the answer that each of those tokens belongs to."""
    targets: np.ndarray
    """[versions, scored]: the right tokens, then any that were right until they were overwritten."""
    depths: np.ndarray
    """[answers]: how far into the sequence each answer was stated, from 0 to 1."""


class Form(Protocol):
    """A recall task in the form that a given model can take: in ids or in text."""

    description: str
    identity: object
    """Plain data that decides its examples."""
    values: int
    """The number of possible answers."""
    examples: int
    """The default number of examples per cell."""
    pairs: tuple[int, ...]
    lengths: tuple[int, ...]
    """With `pairs`, the default main cells, which `accuracy` pools."""
    other_pairs: tuple[int, ...]
    other_lengths: tuple[int, ...]
    """With `other_pairs`, further cells that show how the model generalises to other difficulties."""

    def chance(self, pairs: int) -> float: ...

    def quiz(self, cell: Cell, index: int) -> Quiz:
        """Builds one of a cell's examples. Raises `DoesNotFit` if it cannot."""


@dataclass(frozen=True)
class Marks:
    """The scores of a set of answers. Each array has one entry per answer."""

    right: np.ndarray
    stale: np.ndarray
    """Whether the model gave an overwritten value. It is NaN where no such value was looked for."""
    nats: np.ndarray
    chances: np.ndarray
    depths: np.ndarray
    sequences: np.ndarray
    """The number of the answer's sequence. Cells that are pooled must not share a number."""

    @classmethod
    def pooled(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate(arrays) for arrays in zip(*(vars(part).values() for part in parts), strict=True)))

    def where(self, kept: np.ndarray) -> Self:
        return type(self)(*(array[kept] for array in vars(self).values()))

    def summary(self) -> dict[str, float]:
        found = {"accuracy": self.right, "chance": self.chances, "stale": self.stale, "loss": self.nats}
        return {name: float(array.mean()) for name, array in found.items() if not np.isnan(array).all()}

    def interval(self) -> tuple[float, float]:
        """Returns the 95% Wilson interval of the accuracy.

        Its sample size is the number of sequences, not of answers, since the answers in one sequence may fail together.
        """
        share, spread = float(self.right.mean()), _Z**2 / len(np.unique(self.sequences))
        reach = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
        low, high = ((share + spread / 2 + sign * reach) / (1 + spread) for sign in (-1, 1))
        return min(max(low, 0.0), share), max(min(high, 1.0), share)


@torch.no_grad()
def mark(subject: Subject, quizzes: list[Quiz], first: int, chance: float) -> Marks:
    """Scores a batch of quizzes, whose sequences are numbered from `first`.

    An answer is right if greedy decoding would give every token of it.
    """
    model, device = subject.model, subject.device
    # The model is causal, so padding at the end of a row cannot affect an earlier position.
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
