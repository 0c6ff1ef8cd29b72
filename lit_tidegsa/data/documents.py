"""A document is a string, or a plain-text file too long to hold, which is read again each time it is needed."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

HELD_CHARACTERS = 1_000_000
"""A plain-text file up to this long is a string."""


@dataclass(frozen=True)
class LongText:
    blocks: Callable[[], Iterator[str]]
    """Starts a pass over the text. It shares its reader's file, so it is valid only until the next document is read."""

    def isspace(self) -> bool:
        return all(block.isspace() for block in self.blocks())


Document = str | LongText


def stretches(document: Document) -> Iterator[tuple[str, bool]]:
    """The text a block at a time, and whether each block is the last."""
    if isinstance(document, str):
        yield document, True
        return
    blocks = document.blocks()
    previous = next(blocks, "")
    for block in blocks:
        yield previous, False
        previous = block
    yield previous, True


def measure(document: Document) -> tuple[int, int]:
    """A 64-bit hash of the text's UTF-8, and its length."""
    hashed, length = hashlib.blake2b(digest_size=8), 0
    for block, _ in stretches(document):
        hashed.update(encoded := block.encode())
        length += len(encoded)
    return int.from_bytes(hashed.digest()), length
