"""The settings under `data.task`, and the shape of a recall example that follows from them."""

import math
from dataclasses import dataclass

from lit_tidegsa.util.errors import SettingError
from lit_tidegsa.util.schema import Section, bounded

_ALWAYS = ("keys", "values", "examples")
READS = {
    "mqar": (*_ALWAYS, "pairs", "queries"),
    "overwrite": (*_ALWAYS, "pairs", "queries", "writes"),
    "needle": (*_ALWAYS, "noise"),
    "multi-needle": (*_ALWAYS, "pairs", "queries", "noise"),
}
"""Each task, and the settings that it reads."""

_FEWEST_DISTINCT = 1000


def chance(task: str, pairs: int, writes: int, values: int) -> float:
    """The best accuracy without the skill that a task tests.

    That is a guess among the values shown. In overwrite, it is the better of a guess among the key's own values and
    the last value shown. With one needle there is nothing to tell apart, so it is a guess among all possible values.
    """
    if task == "overwrite":
        return 1 / min(pairs, writes)
    return 1 / (values if task == "needle" else pairs)


@dataclass(frozen=True)
class Shape:
    """One difficulty of one task. Its ids are the blank, then the keys, the values and the noise."""

    task: str
    length: int
    pairs: int
    writes: int
    queries: int
    keys: int
    values: int
    noise: int

    def __post_init__(self) -> None:
        if self.pairs > self.keys:
            raise SettingError("task.keys", f"{self.keys} is too few for {self.pairs} pairs; raise it, or lower pairs")
        if self.shown > self.values:
            raise SettingError(
                "task.values", f"{self.values} is too few for the {self.shown} distinct values of an example; raise it"
            )
        if self.filler < 0:
            raise SettingError(
                "seq_len",
                f"{self.length} is too short: with {self.pairs} pairs, task:{self.task} takes {2 * self.shown} tokens "
                f"and its queries {self.queries}; raise it, or lower data.task.pairs",
            )
        # A lower bound. Without it, a split might have no example at all.
        distinct = math.perm(self.keys, min(self.pairs, 10)) * math.perm(self.values, min(self.shown, 10))
        if distinct * (1 + self.filler) * max(1, self.noise) ** min(self.filler, 10) < _FEWEST_DISTINCT:
            raise SettingError("task.values", "leaves too few different examples to hold any out; raise it, or keys")

    @property
    def shown(self) -> int:
        """The key-value pairs in an example, those that are overwritten included."""
        return self.pairs * self.writes

    @property
    def filler(self) -> int:
        return self.length - 2 * self.shown - self.queries

    @property
    def vocab_size(self) -> int:
        return 1 + self.keys + self.values + self.noise

    @property
    def chance(self) -> float:
        return chance(self.task, self.pairs, self.writes, self.values)


@dataclass(frozen=True)
class TaskConfig(Section):
    """The recall task that `source` names. An example is `seq_len` tokens long."""

    pairs: int | tuple[int, ...] = bounded(8, least=1)
    """Key-value pairs per example. Given a list, the examples cycle through it. task:needle always has one pair."""
    queries: int | None = bounded(None, least=1)
    """Queries per example, drawn with replacement from its keys; by default as many as it has pairs."""
    writes: int = bounded(3, least=2)
    """For task:overwrite, how many values each key is given. The last one is the answer."""
    keys: int = bounded(64, least=1, most=2**20)
    """The number of ids that can be keys."""
    values: int = bounded(64, least=2, most=2**20)
    """The number of ids that can be values."""
    noise: int = bounded(32, least=1, most=2**20)
    """For the needle tasks, the number of ids that the haystack is drawn from."""
    examples: int = bounded(1000, least=1, most=1_000_000)
    """The number of examples in the validation split, and likewise in the test split."""

    def check(self) -> None:
        if not self.mixture:
            raise SettingError("pairs", "needs at least one number")

    @property
    def mixture(self) -> tuple[int, ...]:
        return (self.pairs,) if isinstance(self.pairs, int) else self.pairs

    def shape(self, task: str, pairs: int, length: int) -> Shape:
        """Returns the shape of an example, with a neutral value for each setting that `task` does not read."""
        reads = READS[task]
        return Shape(
            task,
            length,
            pairs,
            writes=self.writes if "writes" in reads else 1,
            queries=(self.queries or pairs) if "queries" in reads else 1,
            keys=self.keys,
            values=self.values,
            noise=self.noise if "noise" in reads else 0,
        )

    def shapes(self, task: str, length: int) -> list[Shape]:
        return [self.shape(task, pairs, length) for pairs in (self.mixture if "pairs" in READS[task] else [1])]
