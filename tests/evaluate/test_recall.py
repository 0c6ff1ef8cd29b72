"""The recall evaluations, on stand-in models whose right scores are known."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
import torch.nn.functional as F
from scipy import stats

from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.data.tokenizer import Tokenizer, ready_made, train_bpe
from lit_tidegsa.evaluate.finding import NotApplicable
from lit_tidegsa.evaluate.recall import TASKS, in_text, measure
from lit_tidegsa.evaluate.subject import Subject
from lit_tidegsa.nn.config import ArchConfig
from lit_tidegsa.util.canvas import house_style
from lit_tidegsa.util.errors import UserError

KEYS, VALUES, IDS = range(1, 17), range(17, 57), 89


class StandIn:
    """A model that gives a logit of 20 to the id that `rule` picks from the ids so far."""

    arch, backend = ArchConfig(), "auto"

    def __init__(self, rule, size):
        self.rule, self.head_weight, self.rows = rule, 20 * torch.eye(size), []
        self.norm = SimpleNamespace(weight=self.head_weight)

    def hidden(self, inputs):
        self.rows += inputs.tolist()
        picked = [[self.rule(row[: end + 1]) for end in range(len(row))] for row in inputs.tolist()]
        return F.one_hot(torch.tensor(picked), len(self.head_weight)).float()


def recalling(pick=-1, window=10**6):
    def rule(ids):
        seen = ids[-window:]
        own = [value for key, value in itertools.pairwise(seen) if key == ids[-1] and value in VALUES]
        return own[pick] if own else 0

    return rule


def last_value(ids):
    return next((token for token in reversed(ids) if token in VALUES), 0)


def trained_on(task, rule, seq_len=32, **settings):
    settings = {"keys": len(KEYS), "values": len(VALUES), "pairs": 4} | settings
    config = RunConfig.from_dict({"data": {"source": f"task:{task}", "seq_len": seq_len, "task": settings}})
    return Subject("stand-in", StandIn(rule, IDS), context=seq_len, config=config)


def reader(tokenizer, pick=-1, context=256, spoil=False):
    """Answers a question from the text before it, a token at a time."""

    def rule(ids):
        if not re.search(r"is( \d{0,3})?$", tokenizer.decode(ids[-8:])):
            return 0
        text = tokenizer.decode(ids[1:])
        if not (asked := re.search(r"code for (\w+) is( \d*)?$", text)):
            return 0
        codes = re.findall(rf"for {asked[1]} (?:is|was changed to) (\d{{4}})\.", text)
        if not codes:
            return 0
        code = int(codes[pick]) ^ spoil
        return int([*tokenizer.encode([f"{text[: asked.end(1)]} is {code}"])[0], *[0] * 4][len(ids) - 1])

    return Subject("reader", StandIn(rule, tokenizer.size), tokenizer, context)


@pytest.fixture(scope="module")
def bpe():
    """Its codes take from two to five tokens."""
    return train_bpe(360, [" ".join([*in_text.FILLER, "The code for is was changed to 12 345 67 89"]) * 3])


@pytest.mark.parametrize("task", TASKS)
def test_a_dict_gets_full_marks_in_every_cell_and_the_figure_shows_them(task):
    finding = measure(trained_on(task, recalling()), task, limit=6)
    assert finding.key == f"eval/{task}.limit_6"
    assert {value for name, value in finding.metrics.items() if name.startswith("accuracy")} == {1.0}
    assert finding.metrics["chance"] == pytest.approx({"overwrite": 1 / 3, "needle": 1 / 40}.get(task, 1 / 4))
    assert finding.metrics["loss"] < 1e-5 and finding.metrics.get("stale") == (0 if task == "overwrite" else None)
    cells = {(row["pairs"], row["length"]): row["main"] for row in finding.rows if "pairs" in row}
    assert [cell for cell, main in cells.items() if main == "yes"] == [(1 if task == "needle" else 4, 32)]
    assert {length for _, length in cells} == {16, 32, 64, 128} and (8, 16) not in cells
    with house_style():
        panels = finding.draw().axes
    assert len(panels) == (3 if task == "multi-needle" else 2)


def test_the_last_value_scores_chance_with_an_interval_that_counts_sequences():
    finding = measure(trained_on("mqar", last_value), "mqar", pairs=[8, 2], limit=300)
    assert finding.key == "eval/mqar.pairs_2-8.limit_300"
    for row in finding.rows:
        assert row["low"] < row["chance"] == 1 / row["pairs"] < row["high"]
        assert row["answers"] == 300 * row["pairs"]
        assert row["loss"] == pytest.approx(20 * (1 - row["accuracy"]), abs=1e-4)
    assert finding.metrics["chance"] == pytest.approx(2 / 10)
    assert finding.metrics["accuracy"] == pytest.approx(
        np.average([r["accuracy"] for r in finding.rows], weights=[2, 8])
    )

    (row,) = measure(trained_on("mqar", last_value, queries=1), "mqar", pairs=[2], limit=50).rows
    wilson = stats.binomtest(round(50 * row["accuracy"]), 50).proportion_ci(method="wilson")
    assert (row["low"], row["high"]) == pytest.approx(tuple(wilson))


def test_a_model_that_never_erases_gives_stale_answers():
    finding = measure(trained_on("mqar", recalling(pick=0)), "overwrite", lengths=[40], limit=10)
    assert (finding.metrics["accuracy"], finding.metrics["stale"]) == (0, 1)
    assert "trained on task:mqar" in finding.caption


def test_a_window_finds_only_the_deep_needles():
    metrics = measure(trained_on("needle", recalling(window=21), seq_len=51), "needle", lengths=[20, 51]).metrics
    assert [metrics[f"accuracy.depth_{depth}-{depth + 20}"] for depth in (0, 20, 40, 80)] == [0, 0, 0, 1]
    assert metrics["accuracy.pairs_1.length_20"] == 1
    assert metrics["accuracy.pairs_1.length_51"] == pytest.approx(19 / 49, abs=0.08)


def test_a_depths_interval_counts_the_sequences_of_every_cell():
    subject = trained_on("multi-needle", last_value, queries=1)
    depths = [row for row in measure(subject, "multi-needle", pairs=[2, 3, 4], limit=30).rows if "depth" in row]
    assert sum(row["answers"] for row in depths) == 90
    for row in depths:
        wilson = stats.binomtest(round(row["answers"] * row["accuracy"]), row["answers"]).proportion_ci(method="wilson")
        assert (row["low"], row["high"]) == pytest.approx(tuple(wilson))


def test_the_batch_size_changes_nothing():
    one, many = (measure(trained_on("overwrite", last_value), "overwrite", limit=7, batch_tokens=n) for n in (1, 100))
    assert (one.rows, one.inputs) == (many.rows, many.inputs)


@pytest.mark.parametrize("task", TASKS)
def test_a_reader_gets_full_marks_in_text_of_the_length_asked(task, bpe):
    for tokenizer in (ready_made("bytes"), bpe):
        subject = reader(tokenizer)
        assert measure(subject, task, pairs=[2], lengths=[330], limit=5, batch_tokens=1).metrics["accuracy"] == 1
        assert all(330 - max(map(len, in_text.FILLER)) < len(row) <= 330 for row in subject.model.rows)
        assert measure(reader(tokenizer, spoil=True), task, pairs=[2], lengths=[330], limit=3).metrics["accuracy"] == 0


def test_in_text_the_first_code_is_wrong_once_it_is_changed(bpe):
    assert measure(reader(bpe, pick=0), "overwrite", pairs=[2], limit=5).metrics["accuracy"] == 0


def test_every_tokenizer_gets_the_same_facts(bpe):
    facts = []
    for tokenizer in (ready_made("bytes"), bpe):
        subject = reader(tokenizer)
        measure(subject, "multi-needle", pairs=[3], lengths=[200], limit=4, batch_tokens=1)
        facts.append([re.findall(r"for (\w+) is( \d{4}\.)?", tokenizer.decode(row)) for row in subject.model.rows])
    assert facts[0] == facts[1] and len({str(one) for one in facts[0]}) == 4
    assert len(set(in_text.KEYS)) == 128 and not set(in_text.KEYS) & set(re.findall(r"\w+", str(in_text.FILLER)))


def test_cells_that_do_not_fit_the_context_are_left_out():
    finding = measure(reader(ready_made("bytes"), context=192), "mqar", limit=2)
    assert [(row["pairs"], row["length"]) for row in finding.rows] == [(2, 96), (2, 192), (4, 192)]
    assert "9 more of those do not fit" in finding.caption


def test_what_would_be_meaningless_is_refused():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "<eos>": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    with pytest.raises(NotApplicable, match="cannot spell"):  # Every code would be "?", and so always right.
        measure(reader(Tokenizer(words.to_str(), 2, 3)), "needle")
    with pytest.raises(NotApplicable, match=r"never seen\. This model can take mqar and overwrite"):
        measure(trained_on("mqar", last_value), "needle")
    with pytest.raises(NotApplicable, match="no example fits, not even with 2 pairs in 24 tokens"):
        measure(reader(ready_made("bytes"), context=24), "mqar")
    with pytest.raises(UserError, match="knows 16 keys"):
        measure(trained_on("mqar", last_value), "mqar", pairs=[17], lengths=[99])
    with pytest.raises(UserError, match="no tokenizer"):
        measure(Subject("bare", StandIn(last_value, IDS)), "mqar")
    broken = trained_on("mqar", last_value)
    broken.model.head_weight.fill_(torch.nan)
    with pytest.raises(UserError, match="not finite"):
        measure(broken, "mqar", limit=2)
