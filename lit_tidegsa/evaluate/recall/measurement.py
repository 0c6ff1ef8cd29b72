"""Measures recall accuracy over a grid of pair counts and sequence lengths."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_tidegsa.data.recall import tasks
from lit_tidegsa.data.recall.config import READS
from lit_tidegsa.evaluate.finding import Finding, NotApplicable, varied
from lit_tidegsa.evaluate.recall.figure import draw
from lit_tidegsa.evaluate.recall.in_ids import InIds
from lit_tidegsa.evaluate.recall.in_text import InText
from lit_tidegsa.evaluate.recall.quiz import Cell, DoesNotFit, Form, Marks, mark
from lit_tidegsa.evaluate.scoring import BATCH_TOKENS
from lit_tidegsa.evaluate.subject import Subject
from lit_tidegsa.nn.parts.checks.models import require_causal_model
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import UserError, nearest
from lit_tidegsa.util.files import digest
from lit_tidegsa.util.progress import tracked

TASKS = tuple(READS)

_DEPTHS = 5
_CHANCE = {
    "mqar": "a guess among the values shown",
    "overwrite": "the better of a guess among the key's values and the last value shown",
    "needle": "a blind guess",
    "multi-needle": "a guess among the values shown",
}


def measure(
    subject: Subject,
    name: str,
    *,
    limit: int | None = None,
    pairs: Sequence[int] | None = None,
    lengths: Sequence[int] | None = None,
    batch_tokens: int = BATCH_TOKENS,
) -> Finding:
    """Runs a recall task. Returns `accuracy`, `chance` and `loss` over the main cells, and each cell's accuracy.

    Args:
        limit: The number of examples per cell.
        pairs: With `lengths`, the main cells. By default they are those that the model was trained on, with some
            easier and harder cells beside them; for a model of text, 2 to 16 pairs at up to its context.
    """
    if name not in TASKS:
        raise UserError(f"there is no recall task {name!r}. {nearest(name, TASKS)}")
    for what, numbers in {"limit": [] if limit is None else [limit], "pairs": pairs, "lengths": lengths}.items():
        if min(numbers or [1]) < 1:
            raise UserError(f"{name}: {what} must be at least 1")
    data = subject.config.data if subject.config else None
    form: Form = InIds(name, data) if data and data.task_name else InText(name, subject)
    pairs, lengths = sorted(set(pairs or ())), sorted(set(lengths or ()))
    if pairs and "pairs" not in READS[name]:
        log.warning(f"{name} always has one pair; multi-needle takes a number of them")
        pairs = []
    examples = limit or form.examples
    main, others = _grid(form, name, pairs, lengths)

    marks, left_out = _mark_cells(subject, form, name, main, examples, batch_tokens)
    if not marks:
        raise (UserError if pairs or lengths else NotApplicable)(
            f"{name}: no example fits, not even with {left_out[Cell(main[0].pairs, main[-1].length)]}. "
            "Ask for fewer pairs or a greater length"
        )
    if pairs or lengths:
        for reason in left_out.values():
            log.warning(f"{name}: left out {reason}")
    main = list(marks)
    overall = Marks.pooled(list(marks.values()))
    if not np.isfinite(overall.nats).all():
        raise UserError(f"{subject.name}: its logits on {name} are not finite, so it has no accuracy")
    marks |= _mark_cells(subject, form, name, others, examples, batch_tokens)[0]

    metrics = overall.summary()
    rows = [_row(one, pairs=cell.pairs, length=cell.length, main=cell in main) for cell, one in sorted(marks.items())]
    metrics |= {varied("accuracy", pairs=row["pairs"], length=row["length"]): row["accuracy"] for row in rows}
    deep = _by_depth({cell: marks[cell] for cell in main}) if "noise" in READS[name] else []
    metrics |= {varied("accuracy", depth=row["depth"].removesuffix("%")): row["accuracy"] for row in deep}
    caption = (
        f"{form.description} {examples:,} examples per cell, with 95% intervals. The overall numbers pool the answers "
        f"of the main cells{f'; {len(left_out)} more of those do not fit' if left_out else ''}. "
        f"Chance is {_CHANCE[name]}. Loss is in nats per answer, and a model that ignores the values shown gets at "
        f"least {math.log(form.values):.2f}.{' A stale answer is an overwritten value.' if 'stale' in metrics else ''}"
    )
    key = varied(f"eval/{name}", pairs=_joined(pairs), lengths=_joined(lengths), limit=limit)
    inputs = digest([tasks.FORMAT, form.identity, examples, main])
    return Finding(key, metrics, rows + deep, lambda: draw(name, rows, deep), caption, inputs)


def _grid(form: Form, name: str, pairs: list[int], lengths: list[int]) -> tuple[list[Cell], list[Cell]]:
    """Returns the grid's main cells, which the overall metrics pool, and its other cells."""
    chosen = bool(pairs or lengths)
    main_pairs, other_pairs = (pairs or form.pairs, form.other_pairs) if "pairs" in READS[name] else ((1,), ())
    main_lengths = lengths or form.lengths
    main = set(itertools.product(main_pairs, main_lengths))
    whole = (
        main if chosen else set(itertools.product([*main_pairs, *other_pairs], [*main_lengths, *form.other_lengths]))
    )
    return [Cell(*cell) for cell in sorted(main)], [Cell(*cell) for cell in sorted(whole - main)]


def _mark_cells(
    subject: Subject, form: Form, name: str, cells: list[Cell], examples: int, batch_tokens: int
) -> tuple[dict[Cell, Marks], dict[Cell, str]]:
    """Scores each cell, and returns the marks and the reason why each missing cell was left out.

    A cell is left out if any of its examples does not fit, since scoring only the others would inflate its accuracy.
    """
    marks: dict[Cell, Marks] = {}
    left_out: dict[Cell, str] = {}
    for cell in cells:
        label = f"{cell.pairs} {'pairs' if cell.pairs > 1 else 'pair'} in {cell.length} tokens"
        try:
            quizzes = [form.quiz(cell, index) for index in range(examples)]
        except DoesNotFit as reason:
            left_out[cell] = f"{label} ({reason})"
            continue
        require_causal_model(subject.model, max(cell.length, subject.context))
        size, chance = max(1, batch_tokens // cell.length), form.chance(cell.pairs)
        batches = [
            mark(subject, quizzes[first : first + size], len(marks) * examples + first, chance)
            for first in tracked(range(0, examples, size), f"{name}, {label}")
        ]
        marks[cell] = Marks.pooled(batches)
    return marks, left_out


def _by_depth(marks: dict[Cell, Marks]) -> list[dict[str, Any]]:
    """Returns a row for each band of depth at the greatest length.

    The depth is how far into the sequence the queried needle lies.
    """
    length = max(cell.length for cell in marks)
    pooled = Marks.pooled([one for cell, one in marks.items() if cell.length == length])
    bands = np.minimum(pooled.depths * _DEPTHS, _DEPTHS - 1).astype(int)
    return [
        _row(
            pooled.where(bands == band), length=length, depth=f"{100 * band // _DEPTHS}-{100 * (band + 1) // _DEPTHS}%"
        )
        for band in np.unique(bands)
    ]


def _row(marks: Marks, main: bool | None = None, **place: int | str) -> dict[str, Any]:
    summary, (low, high) = marks.summary(), marks.interval()
    row = place | {"accuracy": summary.pop("accuracy"), "low": low, "high": high} | summary
    return row | {"answers": len(marks.right)} | ({} if main is None else {"main": "yes" if main else "no"})


def _joined(numbers: list[int]) -> str | None:
    return "-".join(map(str, numbers)) or None
