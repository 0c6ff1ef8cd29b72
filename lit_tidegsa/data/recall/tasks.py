"""Examples of the recall tasks. Each is a pure function of its shape, split and name.

    mqar          k1 v1 k2 v2 k3 v3 . k2 . . k3 k2 .        the target at a query is its key's value
    overwrite     k1 v1 k2 v2 k2 v3 k1 v4 . k2 . k1 .       the last value that the key was given
    needle        x x x k1 v1 x x x x x x x x x k1          x is noise
    multi-needle  x k1 v1 x x x k2 v2 x x x x k2 k1

Keys are asked with replacement and no answer is ever shown, so earlier queries say nothing about a later one.
"""

import hashlib
import itertools
from typing import NamedTuple

import numpy as np

from lit_tidegsa.data.recall.config import Shape

FORMAT = 1
"""Goes up whenever the same settings would give other examples."""
BLANK = 0
"""The id of an empty place. It is never an answer."""

_SPLITS = ("val", "test", *["train"] * 6)


class RandomStream:
    """Random numbers that follow from a name alone. Unlike numpy's or Python's, no release can change them."""

    def __init__(self, name: str) -> None:
        self._name, self._calls = name, itertools.count()

    def below(self, limit: int | np.ndarray, count: int) -> np.ndarray:
        stream = hashlib.shake_128(f"{self._name}/{next(self._calls)}".encode()).digest(8 * count)
        return (np.frombuffer(stream, "<i8") & (2**63 - 1)) % limit

    def distinct(self, limit: int, count: int) -> np.ndarray:
        """The first `count` of a shuffled range(limit), by Fisher and Yates's swaps."""
        moved: dict[int, int] = {}
        for place, ahead in enumerate(self.below(limit - np.arange(count), count).tolist()):
            other = place + ahead
            moved[place], moved[other] = moved.get(other, other), moved.get(place, place)
        return np.array([moved[place] for place in range(count)], np.int64)


class Facts(NamedTuple):
    """What an example states and asks, before it is laid out as ids or as text."""

    keys: np.ndarray
    """[pairs × writes], in the order of writing."""
    values: np.ndarray
    asked: np.ndarray
    """[queries]"""
    answers: np.ndarray
    """[writes, queries]: the values that each asked key has had, the latest first."""


class Example(NamedTuple):
    inputs: np.ndarray
    """[length]"""
    answers: np.ndarray
    """[writes, length]: as in `Facts` at each query, and `BLANK` elsewhere. Row 0 is the target."""


def draw_facts(draws: RandomStream, pairs: int, writes: int, queries: int, keys: int, values: int) -> Facts:
    """The writes of all keys are shuffled together, so forgetting all that is old does not pass for overwriting."""
    names, written = draws.distinct(keys, pairs), draws.distinct(values, pairs * writes)
    owners = draws.distinct(pairs * writes, pairs * writes) % pairs
    by_key = written[owners.argsort(kind="stable")].reshape(pairs, writes)
    asked = draws.below(pairs, queries)
    return Facts(names[owners], written, names[asked], by_key[asked].T[::-1])


def example(shape: Shape, split: str, name: str) -> Example:
    """A hash of its ids gives each possible example to one split, so no settings train on a held-out one."""
    for attempt in itertools.count():
        drawn = _draw(shape, RandomStream(f"{split}/{name}/{attempt}"))
        mark = hashlib.blake2b(drawn.inputs.astype("<u4").tobytes(), digest_size=1).digest()[0]
        if _SPLITS[mark % len(_SPLITS)] == split:
            break
    return drawn


def _draw(shape: Shape, draws: RandomStream) -> Example:
    facts = draw_facts(draws, shape.pairs, shape.writes, shape.queries, shape.keys, shape.values)
    first_key, first_value, first_noise = 1, 1 + shape.keys, 1 + shape.keys + shape.values
    order = np.arange(shape.shown)
    if shape.noise:
        inputs = first_noise + draws.below(shape.noise, shape.length)
        # Each needle takes two places, so it pushes the later ones on by one.
        stated = np.sort(draws.distinct(shape.filler + shape.shown, shape.shown)) + order
        asked = np.arange(shape.length - shape.queries, shape.length)
    else:
        inputs = np.full(shape.length, BLANK, np.int64)
        stated = 2 * order
        asked = 2 * shape.shown + draws.distinct(shape.filler + shape.queries, shape.queries)
    inputs[stated], inputs[stated + 1] = first_key + facts.keys, first_value + facts.values
    inputs[asked] = first_key + facts.asked
    answers = np.full((shape.writes, shape.length), BLANK, np.int64)
    answers[:, asked] = first_value + facts.answers
    return Example(inputs, answers)
