"""Loss, perplexity and bits per byte on text, scored as `fit` scores its test split.

Each document is followed by an end-of-text token, the documents are joined, and the tokens are cut into windows that
do not overlap. So every token is scored exactly once.
"""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lit_tidegsa.data.cache import load_corpus
from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.documents import Document, stretches
from lit_tidegsa.data.leaks import MAX_OVERLAP, percent
from lit_tidegsa.data.parts import in_parts
from lit_tidegsa.data.readers import Tally, stream_documents
from lit_tidegsa.data.sources import Source, find_source
from lit_tidegsa.data.splits import Piece
from lit_tidegsa.data.tokenizer import ScoredText
from lit_tidegsa.data.trained_on import shares_trained_on
from lit_tidegsa.evaluate.finding import Finding, varied
from lit_tidegsa.evaluate.scoring import BATCH_TOKENS, Window, opening_of, scored_windows
from lit_tidegsa.evaluate.subject import Subject
from lit_tidegsa.nn.parts.checks.models import require_causal_model
from lit_tidegsa.train.seen_text import held_out_overlap, seen_corpora
from lit_tidegsa.util.canvas import COLOURS, GREY, key, legend, panels
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import ChangeASetting, SettingError, UserError
from lit_tidegsa.util.progress import bar

_PARTS_AT_ONCE = 256
_FLAGS = {"data.text_column": "--text-column", "data.text_unit": "--text-unit"}


@dataclass(frozen=True)
class Text:
    key: str
    name: str
    ids: np.ndarray
    """The token ids. The first one is context only, and is not scored."""
    size: int
    """The text's size in bytes of UTF-8."""
    fingerprint: str
    opening: tuple[int, ...] = ()
    """The ids that precede each document. They are not scored either."""
    lossy: bool = False
    """Whether tokenising lost some of the text."""
    overlap: float | None = None
    """The share of the text that the model was trained on, if that is known."""


def read_text(
    subject: Subject,
    source: str,
    name: str,
    column: str | None = None,
    unit: Any = None,
    max_bytes: int | None = None,
) -> Text:
    """Reads and tokenises a file, folder or glob, or the test split of an `hf:` data set. `name` goes into the key."""
    tokenizer, starts = subject.tokenizer, True
    tally, read, ids = Tally(), ScoredText(tokenizer), []
    opening = tuple(one for one in opening_of(subject) if one != tokenizer.end_of_text)
    try:
        config = DataConfig(source, text_column=column or "text", text_unit=unit or "file")
        if config.task_name:
            raise UserError(f"{source} is not text; use --tasks {config.task_name}")
        found = find_source(config)
        parts, stored = in_parts(_pieces(_documents(found, config, tally), max_bytes), tokenizer, source), found.size
        with bar(f"Tokenising {source}", 1 if stored or max_bytes else None) as show:
            while batch := list(itertools.islice(parts, _PARTS_AT_ONCE)):
                pieces: list[Any] = []
                for (_, text, ends), encoded in zip(batch, tokenizer.encode([one.text for one in batch]), strict=True):
                    pieces += [opening * starts, encoded, [tokenizer.end_of_text] * ends]
                    starts = ends
                    read.add(text, encoded, ends)
                ids.append(np.concatenate([np.asarray(piece, np.int32) for piece in pieces]))
                show(max(tally.bytes_read / stored if stored else 0, read.size / max_bytes if max_bytes else 0))
    except SettingError as error:
        raise UserError(f"{_FLAGS.get(error.key, '--text')}: {error.problem}") from None
    except ChangeASetting as error:
        raise UserError(error.naming(_FLAGS.get(error.key, error.key))) from None
    tally.report(_FLAGS)
    if not read.size:
        raise UserError(f"{source}: holds no text to score")
    varied_key = varied(f"eval/text/{name}", column=column, unit=unit, bytes=max_bytes)
    whole = np.concatenate([np.array([] if opening else [tokenizer.end_of_text], np.int32), *ids])
    return Text(varied_key, source, whole, read.size, read.digest, opening, read.lossy)


def with_overlap(subject: Subject, texts: list[Text]) -> list[Text]:
    """Returns the texts, each with the share of it that occurs in the model's training text.

    One pass over the training text serves them all.
    """
    if not texts or not (seen := seen_corpora(subject.config, subject.data_fingerprint)):
        return texts
    shares = shares_trained_on([text.ids[~np.isin(text.ids, text.opening)] for text in texts], subject.tokenizer, seen)
    return [dataclasses.replace(text, overlap=share) for text, share in zip(texts, shares, strict=True)]


def own_test_split(subject: Subject) -> Text:
    """Returns the model's own test split: the tokens that `fit` scored at the end of training."""
    if subject.config is None or subject.config.data.task_name:
        raise UserError(f"{subject.name}: has no test text of its own; say what to measure with --text or --tasks")
    source = subject.config.data.source
    corpus = load_corpus(subject.config.data)
    if corpus.fingerprint != subject.data_fingerprint:
        raise UserError(f"{source} has changed since {subject.name} was trained on it; name some text with --text")
    ids = np.append(np.int32(corpus.end_of_text), corpus.ids("test"))
    overlap = held_out_overlap(corpus, seen_corpora(subject.config, corpus.fingerprint)) or corpus.overlap
    name, size = subject.config.data.held_out or source, corpus.text_bytes["test"]
    return Text("eval/test", name, ids, size, corpus.fingerprint, lossy=corpus.lossy, overlap=overlap["test"])


def measure(subject: Subject, text: Text, context: int | None = None, batch_tokens: int = BATCH_TOKENS) -> Finding:
    """Scores a text, and returns a finding whose table has the loss by position.

    The metrics are `loss` in nats per token, `ppl`, `bpb`, `tokens` and, if there is any, `overlap`.
    """
    length = min(context or subject.context, len(text.ids) - 1)
    require_causal_model(subject.model, length)
    pieces = (text.ids[start : start + length + 1] for start in range(0, len(text.ids) - 1, length))
    windows = [Window(ids, len(ids) - 1) for ids in pieces]
    sums, counts = np.zeros(length), np.zeros(length, np.int64)
    for index, nats, _ in scored_windows(subject, windows, batch_tokens, text.name):
        kept = ~np.isin(windows[index].ids[1:], text.opening)
        sums[: len(nats)] += nats * kept
        counts[: len(nats)] += kept
    count = int(counts.sum())
    loss = float(sums.sum()) / count
    metrics = {
        "loss": loss,
        "ppl": math.inf if loss > 700 else math.exp(loss),
        # Token files may not tell their size, and are then lossy.
        "bpb": loss * count / math.log(2) / max(1, text.size),
        "tokens": count,
    }
    if text.lossy:
        del metrics["bpb"]
        log.warning(f"{text.name}: has no bpb, since the tokenizer drops, normalises or does not know some characters")
    if text.overlap:
        metrics["overlap"] = text.overlap
        log.log(logging.WARNING if text.overlap > MAX_OVERLAP else logging.INFO, f"{text.name}: {_seen(text.overlap)}")
    edges = [0, *(2**power for power in range((length - 1).bit_length())), length]
    rows: list[dict[str, Any]] = [
        {"from position": start + 1, "to": stop, "targets": targets, "loss": float(sums[start:stop].sum()) / targets}
        for start, stop in itertools.pairwise(edges)
        if (targets := int(counts[start:stop].sum()))
    ]
    caption = (
        f"{text.name}: {text.size:,} bytes in {count:,} tokens, with one end-of-text token per document. Each is "
        f"scored once, in windows of {length:,} tokens that do not overlap. Loss is in nats per token. "
        f"{_seen(text.overlap)}"
    )
    return Finding(
        varied(text.key, context=context),
        metrics,
        rows,
        lambda: _draw(text.name, rows, loss),
        caption,
        text.fingerprint,
    )


def _seen(overlap: float | None) -> str:
    if overlap is None:
        return "It is not known whether the model was trained on this text."
    if not overlap:
        return "None of this text was found in the model's training text."
    harm = ", so these are not held-out scores" if overlap > MAX_OVERLAP else ""
    return f"Of this text, {percent(overlap)} is in the model's training text{harm}."


def _documents(source: Source, config: DataConfig, tally: Tally) -> Iterator[Document]:
    if source.holds_tokens:
        raise UserError(f"{config.source}: holds tokens, and only text can be scored here")
    if not source.splits:
        splits = source.open()
        split = next(split for split in ("test", "val", "train") if split in splits)
        log.info(f"Reading the {split} split of {config.source}")
        yield from splits[split](tally)
    else:
        for path in source.files:
            yield from stream_documents(path, config, tally)


def _pieces(documents: Iterable[Document], room: int | None) -> Iterator[Piece]:
    """Yields the text in pieces, up to `room` bytes if given. A truncated document is not marked as ended."""
    for text, ends in itertools.chain.from_iterable(map(stretches, documents)):
        if room is not None:
            raw = text.encode()
            text, ends, room = raw[:room].decode(errors="ignore"), ends and len(raw) <= room, room - len(raw)
        yield Piece("test", text, ends)
        if room is not None and room <= 0:
            return


def _draw(name: str, rows: list[dict[str, Any]], loss: float) -> Figure:
    figure, (axes,) = panels([[name]], "position in the window", "loss (nats per token)")
    axes.stairs([row["loss"] for row in rows], [0.5, *(row["to"] for row in rows)], baseline=None, color=COLOURS[0])
    axes.axhline(loss, color=GREY, linestyle="--", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.set_xticks([row["to"] for row in rows[:: 1 + len(rows) // 9]])
    by_position, overall = key(linestyle="-", color=COLOURS[0]), key(linestyle="--", color=GREY)
    legend(figure, [(by_position, "by position"), (overall, f"all tokens: {loss:.4f}")])
    return figure
