"""Divides token files into training, validation and test, and finds how much text the held-out ids stand for."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np

from lit_tidegsa.data import token_files
from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.scan import checked
from lit_tidegsa.data.sources import Source
from lit_tidegsa.data.spans import Span, between, length
from lit_tidegsa.data.splits import HELD_OUT, HELD_OUT_SHARE, split_to_halve
from lit_tidegsa.data.stamps import seconds_to_settle, stamps
from lit_tidegsa.data.tokenizer import Tokenizer
from lit_tidegsa.util.console import log

_IDS_AT_ONCE = 2**18
_SAMPLED_IDS = 50_000
_LEAST_AGREEMENT = 0.98
"""The share of ids that come back when their text is encoded again. With the wrong tokenizer it is far lower."""
_ROUND_TRIP_TEXT = "Ça va?\n\n  Two  spaces,\ta tab; ﬁ² 語 🙂 OK"


def token_splits(source: Source, held_out: Source | None, tokenizer: Tokenizer) -> dict[str, list[Span]]:
    """The spans of each split that comes from token files."""
    config, splits = source.config, {}
    if source.holds_tokens:
        splits = _own(source, tokenizer)
        if held_out:
            splits = {"train": splits["train"]}
        else:
            # They come from the start, so that they stay the same when more shards are fetched.
            size = int(HELD_OUT_SHARE * length(splits["train"]))
            for split in HELD_OUT:
                if split not in splits:
                    splits[split] = _capped(splits["train"], size, tokenizer, config)
                    splits["train"] = between(splits["train"], length(splits[split]))
                else:
                    splits[split] = _capped(splits[split], None, tokenizer, config)
        splits["train"] = between(splits["train"], 0, config.max_tokens)
    if held_out and held_out.holds_tokens:
        own = _own(held_out, tokenizer)
        if halved := split_to_halve(own):
            text = own[halved]
            own = {"val": between(text, 0, length(text) // 2), "test": between(text, length(text) // 2)}
        splits |= {split: _capped(own[split], None, tokenizer, config) for split in HELD_OUT}
    return splits


def _own(source: Source, tokenizer: Tokenizer) -> dict[str, list[Span]]:
    time.sleep(seconds_to_settle(stamps(source.files)))  # The files are known by their stamps from now on.
    spans = iter(token_files.find_spans(source.files, source.config.token_type, tokenizer.size))
    return {split: list(itertools.islice(spans, len(paths))) for split, paths in source.splits.items()}


def _capped(spans: list[Span], most: int | None, tokenizer: Tokenizer, config: DataConfig) -> list[Span]:
    """The first ids, up to `most` of them and to `max_eval_bytes` of text.

    A split that is cut from training (`most` is given) ends with a document, if that costs less than half of it.
    """
    sizes, room, taken, last_end = tokenizer.text_sizes, config.max_eval_bytes, 0, 0
    for ids in _blocks(between(spans, 0, most), tokenizer):
        totals = sizes[ids].cumsum()
        fitting = int(totals.searchsorted(room, "right"))
        if len(ends := np.flatnonzero(ids[:fitting] == tokenizer.end_of_text)):
            last_end = taken + int(ends[-1]) + 1
        taken, room = taken + fitting, room - int(totals[-1])
        if fitting < len(ids):
            break
    return between(spans, 0, last_end if most is not None and 2 * last_end > taken else taken)


def _blocks(spans: list[Span], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    for span in spans:
        for start in range(0, span.tokens, _IDS_AT_ONCE):
            yield checked(span.part(start, start + _IDS_AT_ONCE).mapped(), span, start, tokenizer.size)


def text_bytes(ids: np.ndarray, tokenizer: Tokenizer, name: str) -> int:
    """The UTF-8 length of the text that some ids were made from, or 0 if that cannot be known."""
    if tokenizer.decode(tokenizer.encode([_ROUND_TRIP_TEXT])[0]) != _ROUND_TRIP_TEXT:
        log.warning(f"{name}: data.tokenizer changes the text that it encodes, so the ids do not tell its length")
        return 0
    sample = list(_documents(ids[:_SAMPLED_IDS], tokenizer))
    again = tokenizer.encode(list(map(tokenizer.decode, sample)))
    stored, encoded = (Counter(map(int, itertools.chain.from_iterable(texts))) for texts in (sample, again))
    # The ends of the sample may cut a word or a character.
    if (stored - encoded).total() > (1 - _LEAST_AGREEMENT) * stored.total() + 4:
        log.warning(
            f"{name}: data.tokenizer would not give these ids for their decoded text, so another tokenizer seems "
            "to have made them. The loss is right all the same, but generated text and benchmarks will not be"
        )
        return 0
    if tokenizer.definition is None or tokenizer.is_byte_level:
        return int(np.bincount(ids, minlength=tokenizer.size) @ tokenizer.text_sizes)
    return sum(len(tokenizer.decode(document).encode()) for document in _documents(ids, tokenizer))


def _documents(ids: np.ndarray, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yields the ids between special tokens."""
    marks = [-1, *np.flatnonzero(tokenizer.text_sizes[ids] == 0), len(ids)]
    return (ids[start + 1 : stop].tolist() for start, stop in itertools.pairwise(marks) if start + 1 < stop)
