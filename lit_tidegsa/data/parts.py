"""Cuts a stream of text where the tokenizer allows, so that a document of any length takes little memory."""

import re
from collections.abc import Iterable, Iterator

from lit_tidegsa.data.config import BYTE_IDS
from lit_tidegsa.data.limits import MAX_CHARACTERS
from lit_tidegsa.data.splits import Piece
from lit_tidegsa.data.tokenizer import Tokenizer
from lit_tidegsa.util.errors import ChangeASetting

LONGEST_WORD = 100_000
"""Training a BPE takes time that grows with the square of a word's length, so a longer one is learnt in fragments."""
_FRAGMENT = 1000
_RUN = re.compile(r"[^\W\d_]+|\d+|\s+|[^\w\s]+|_+")


def _recut(pieces: Iterable[Piece], tokenizer: Tokenizer, source: str) -> Iterator[Piece]:
    """Joins each document's pieces within a split, and cuts a long one only where that changes no token."""
    held: list[str] = []
    split, length, tried_at = "", 0, 0
    for piece in pieces:
        if held and piece.split != split:
            yield Piece(split, "".join(held), ends=False)
            held, length, tried_at = [], 0, 0
        held.append(piece.text)
        split, length = piece.split, length + len(piece.text)
        if piece.ends:
            yield Piece(split, "".join(held))
            held, length, tried_at = [], 0, 0
        elif length > min(2 * tried_at, MAX_CHARACTERS):  # Doubling keeps text with no place to cut linear in time.
            *parts, rest = tokenizer.parts("".join(held))
            yield from (Piece(split, part, ends=False) for part in parts)
            held, length, tried_at = [rest], len(rest), len(rest)
            if length > MAX_CHARACTERS:
                what = "a document that the tokenizer has to encode in one piece"
                problem = f"{source}: {what} may hold at most {MAX_CHARACTERS:,} characters"
                raise ChangeASetting(problem, "data.text_unit", "set {} to paragraph or line")
    if held:
        yield Piece(split, "".join(held), ends=False)


def in_parts(pieces: Iterable[Piece], tokenizer: Tokenizer, source: str) -> Iterator[Piece]:
    """Yields the text in short parts that give the same tokens when each is encoded on its own."""
    for piece in _recut(pieces, tokenizer, source):
        *first, last = tokenizer.parts(piece.text)
        yield from (Piece(piece.split, text, ends=False) for text in first)
        yield Piece(piece.split, last, piece.ends)


def bpe_sample(pieces: Iterable[Piece], characters: int, source: str) -> Iterator[str]:
    """The first `characters` of the text, cut between words."""
    at_words = Tokenizer(None, BYTE_IDS - 1, BYTE_IDS)
    for piece in _recut(pieces, at_words, source):
        for part in at_words.parts(piece.text[:characters]):
            yield from _without_endless_words(part)
        characters -= len(piece.text)
        if characters <= 0:
            return


def _without_endless_words(text: str) -> Iterator[str]:
    start = 0
    for run in _RUN.finditer(text) if len(text) > LONGEST_WORD else ():
        if run.end() - run.start() > LONGEST_WORD:
            for end in range(run.start() + _FRAGMENT, run.end(), _FRAGMENT):
                yield text[start:end]
                start = end
    yield text[start:]
