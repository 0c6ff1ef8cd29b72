"""A split's text as a list of shards, each of which can be read without the others."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from lit_tidegsa.data.documents import Document
from lit_tidegsa.data.readers import Tally
from lit_tidegsa.data.stamps import Stamp, stamps

T = TypeVar("T")

SMALLEST_SHARD = 4_000_000
"""Smaller files are grouped up to this many bytes, since a shard costs a few writes that wait for the disk."""


@dataclass(frozen=True)
class Shard(Generic[T]):
    read: Callable[[Tally], Iterator[T]]
    """Starts a pass over the shard. It is sent to a worker process, so it must pickle."""
    size: int = 1
    """Its size on disk in bytes. Shards whose size is not known count as equal."""
    stamps: list[Stamp] = field(default_factory=list)
    """The state of its local files before they were read."""


@dataclass(frozen=True)
class Documents:
    """The documents of one split."""

    shards: list[Shard[Document]]
    names: list[str] = field(default_factory=list)
    """The files of a data set's split, as the data set names them."""

    def __call__(self, tally: Tally) -> Iterator[Document]:
        """Starts a pass over all the shards."""
        for shard in self.shards:
            yield from shard.read(tally)


def file_shards(files: Iterable[Path], read: Callable[..., Iterator[Document]]) -> list[Shard[Document]]:
    """Groups local files into shards. `read` takes a group's paths and a tally."""
    groups: list[list[tuple[Path, Stamp]]] = []
    sizes: list[int] = []
    for path in files:
        (stamp,) = stamps([path])
        if not groups or sizes[-1] >= SMALLEST_SHARD:
            groups.append([])
            sizes.append(0)
        groups[-1].append((path, stamp))
        sizes[-1] += stamp[1]
    return [
        Shard(functools.partial(read, [path for path, _ in group]), max(1, size), [stamp for _, stamp in group])
        for group, size in zip(groups, sizes, strict=True)
    ]
