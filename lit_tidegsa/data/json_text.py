"""Reads the objects of a JSON file: one per line, or the items of an array that need not fit in memory.

Arrays are read with `json`'s `raw_decode`. ijson would refuse NaN, name no line, and turn half of a surrogate pair
into other text without an error.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from lit_tidegsa.data.decoding import blocks_of, lines_of
from lit_tidegsa.data.limits import MAX_CHARACTERS, too_long
from lit_tidegsa.util.errors import UserError

_SPACE = re.compile(r"[ \t\n]*")
_LONGEST_WORD = 16
"""A literal or an escape that the end of a block cuts in two is reported no further than this before the end."""
_TOO_LARGE = "a number is too long, or the nesting too deep"


class Members(tuple[tuple[str, Any], ...]):
    """The keys and values of a JSON object, with any repeated key that a dict would drop."""

    def __repr__(self) -> str:
        return repr(dict(self))


def read_objects(file: IO[bytes], name: str, kind: type = dict) -> Iterator[tuple[str, Any]]:
    """Yields each object's place, such as "line 7", and the object as a `kind`. A blank line gives None."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=None if kind is dict else kind)

    def checked(place: str, value: Any) -> tuple[str, Any]:
        if not isinstance(value, kind):
            raise UserError(f'{name}, {place}: expected an object such as {{"text": "..."}}, got {value!r:.40}')
        return place, value

    rest = blocks_of(file, name)
    first = next(rest, "")
    blocks = itertools.chain([first], rest)
    if first.lstrip("\ufeff \t\n").startswith("["):
        for number, item in enumerate(_array_items(blocks, name, decoder), 1):
            yield checked(f"item {number}", item)
        return
    for number, line in enumerate(lines_of(blocks, name), 1):
        line = line.removeprefix("\ufeff")  # Files joined with `cat` carry a byte-order mark at each seam.
        if line.strip():
            yield checked(f"line {number}", _parse_line(line.rstrip("\n"), name, number, decoder))
        else:
            yield f"line {number}", None


def _parse_line(text: str, name: str, line: int, decoder: json.JSONDecoder) -> Any:
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as error:
        raise _invalid(name, line, f"{error.msg}: column {error.colno}") from None
    except (ValueError, RecursionError):
        raise _invalid(name, line, _TOO_LARGE) from None


def _array_items(blocks: Iterator[str], name: str, decoder: json.JSONDecoder) -> Iterator[Any]:
    """Yields the items of the array that opens in the first block."""
    text = next(blocks)
    at, line, count, closed = text.index("[") + 1, 1, 0, False
    while not closed:
        try:
            items, at, closed = _next_item(text, at, decoder, first=not count)
        except json.JSONDecodeError as error:
            unfinished = error.msg.startswith("Unterminated") or error.pos > len(text) - _LONGEST_WORD
            if unfinished and len(text) - at > MAX_CHARACTERS:
                raise too_long(f"{name}, item {count + 1}", "an item") from None
            # The text is doubled each time, or a long item would be parsed once for every block.
            more = _take(blocks, min(len(text) - at, MAX_CHARACTERS - len(text) + at)) if unfinished else ""
            if not more:
                raise _invalid(name, line + error.lineno - 1, f"{error.msg}: item {count + 1}") from None
            text, at, line = text[at:] + more, 0, line + text.count("\n", 0, at)
        except (ValueError, RecursionError):
            raise _invalid(name, line + text.count("\n", 0, _skip(text, at)), _TOO_LARGE) from None
        else:
            count += 1
            yield from items
    line += text.count("\n", 0, at)
    for block in itertools.chain([text[at:]], blocks):
        line += block.count("\n", 0, end := _skip(block, 0))
        if end < len(block):
            raise _invalid(name, line, "more follows the end of the array")


def _next_item(text: str, at: int, decoder: json.JSONDecoder, first: bool) -> tuple[list[Any], int, bool]:
    """Returns the item at `at` (none in an empty array), where the next begins, and whether the array has closed."""
    at = _skip(text, at)
    if first and text.startswith("]", at):
        return [], at + 1, True
    item, at = decoder.raw_decode(text, at)
    at = _skip(text, at)
    if not text.startswith((",", "]"), at):
        raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
    return [item], at + 1, text[at] == "]"


def _skip(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def _take(blocks: Iterator[str], characters: int) -> str:
    taken = []
    for block in blocks:
        taken.append(block)
        if (characters := characters - len(block)) < 0:
            break
    return "".join(taken)


def _invalid(name: str, line: int, problem: str) -> UserError:
    return UserError(
        f"{name}, line {line}: not valid JSON ({problem}); the file must hold one whole object per line, or one "
        "array of objects, so correct or remove this line"
    )
