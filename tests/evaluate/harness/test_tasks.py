"""`tidegsa eval --tasks`: names, local files, own tasks and suites."""

import gzip
import importlib
import json
import logging
import math
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("lm_eval")

from lit_tidegsa.data.tokenizer import ready_made
from lit_tidegsa.evaluate import perplexity
from lit_tidegsa.evaluate.finding import Finding
from lit_tidegsa.evaluate.harness import ruler, tasks
from lit_tidegsa.evaluate.harness.adapter import Adapter
from lit_tidegsa.evaluate.harness.measuring import HarnessSettings, measure, summarise
from lit_tidegsa.evaluate.harness.rows import read_rows
from lit_tidegsa.evaluate.harness.selection import TaskChoice, select
from lit_tidegsa.evaluate.harness.suites import SUITES
from lit_tidegsa.evaluate.loading import open_subject
from lit_tidegsa.evaluate.publish import EXPERIMENT
from lit_tidegsa.evaluate.rendering import files_of
from lit_tidegsa.util.errors import UserError

OWN = """\
task: mine
dataset_path: json
dataset_kwargs: {{data_files: {{train: {0}, test: {0}}}}}
training_split: train
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: "{{{{choices.text}}}}"
doc_to_target: "{{{{choices.label.index(answerKey)}}}}"
metric_list: [{{metric: acc}}]
"""


def write_rows(path, rows):
    Path(path).write_text("\n".join(map(json.dumps, rows)))
    return path


def test_every_suite_names_tasks_and_metrics_that_lm_eval_has():
    assert {name: len(suite.tasks) for name, suite in SUITES.items()} == {
        "zero-shot": 10,
        "retrieval": 6,
        "ruler": 13,
        "longbench": 14,
    }
    for name, suite in SUITES.items():
        assert [choice.name for choice in select([name])[0]] == list(suite.tasks)
        for task, metric in suite.tasks.items():
            config = tasks.config_of(TaskChoice(task), resolved=False)
            assert name in ("ruler", "retrieval") or metric in [one["metric"] for one in config["metric_list"]], task


def test_local_copies_are_logged_under_names_that_the_arguments_give(project, llama, made_up_data):
    piqa, state = f"piqa={made_up_data}/piqa/valid.jsonl", (random.getstate(), np.random.get_state()[1].tolist())
    generator = torch.get_rng_state()
    whole = project("eval", llama, "--tasks", piqa, "--json").json["tasks"]["piqa"]
    part = project("eval", llama, "--tasks", piqa, "--limit", 5, "--context", 16, "--json").json["tasks"]["piqa"]
    assert state == (random.getstate(), np.random.get_state()[1].tolist()) and generator.equal(torch.get_rng_state())
    assert (whole["items"], whole["cut"], part["items"]) == (12, 0, 5) and part["cut"] > 0
    assert whole["acc_stderr"] == pytest.approx(math.sqrt(whole["acc"] * (1 - whole["acc"]) / 11))
    (run,) = project.runs(EXPERIMENT)
    named = {"eval/piqa.local": whole, "eval/piqa.local.context_16.limit_5": part}
    assert run.metrics == {f"{key}/{name}": value for key, found in named.items() for name, value in found.items()}
    (folder,) = Path("mlruns/artifacts").glob("*/artifacts/eval")
    items = [json.loads(line) for line in (folder / "piqa.local.items.jsonl").read_text().splitlines()]
    labels = map(int, (made_up_data / "piqa/valid-labels.lst").read_text().split())
    chosen = [int(item["responses"][1][0] > item["responses"][0][0]) for item in items]
    assert whole["acc"] == pytest.approx(np.mean([one == label for one, label in zip(chosen, labels, strict=True)]))
    assert (folder / "piqa.local.png").exists()


def test_a_task_or_group_of_ones_own(project, llama, made_up_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # `datasets` reads the brackets in the project's name as a pattern.
    Path("own").mkdir()
    Path("own/mine.yaml").write_text(OWN.format(made_up_data / "arc_easy/validation.jsonl"))
    Path("own/other.yaml").write_text("include: mine.yaml\ntask: other\ndoc_to_text: id")
    Path("own/both.yaml").write_text("group: both\ntask: [mine, other]\naggregate_metric_list: [{metric: acc}]")
    found = project("eval", llama, "--tasks", "own/mine.yaml,own/both.yaml", "--json", "--no-log", "--out", "out").json
    mine, both = found["tasks"]["mine"], found["tasks"]["both"]
    assert both["mine/acc"] == mine["acc"] and both["acc"] == pytest.approx((mine["acc"] + both["other/acc"]) / 2)
    assert Path("out/eval/both.local.png").exists() and (mine["items"], both["items"]) == (12, 24)
    subject, choice = open_subject(llama), TaskChoice("mine", Path("own/mine.yaml"))
    plain, shown, again = (measure(subject, choice, HarnessSettings(shots=shots)) for shots in (None, 2, 2))
    assert shown.key == "eval/mine.local.shots_2" and plain.inputs != shown.inputs == again.inputs


def test_the_manuals_task_scores_the_same_through_lm_evals_own_entry_point(subject, tmp_path):
    import lm_eval

    page = (Path(__file__).parents[3] / "docs/evaluation.md").read_text(encoding="utf-8")
    (definition := tmp_path / "capitals.yaml").write_text(page.split("```yaml")[1].split("```")[0])
    rows = [{"country": "a", "cities": ["Paris", "stone light 42"], "answer": answer} for answer in (0, 0, 1)]
    (choice,), _ = select([f"{definition}={write_rows(tmp_path / 'rows.jsonl', rows)}"])
    theirs = lm_eval.simple_evaluate(
        model=Adapter(subject),
        tasks=list(tasks.load(choice)["tasks"].values()),
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
    )["results"]["capitals"]
    ours = measure(subject, choice, HarnessSettings()).metrics
    assert (ours["acc"], ours["acc_stderr"]) == pytest.approx((theirs["acc,none"], theirs["acc_stderr,none"]))
    assert ours["acc"] == pytest.approx(2 / 3)


def test_lm_evals_own_names_and_tags_read_their_data_sets(subject, made_up_data, monkeypatch):
    import datasets

    rows, asked = datasets.Dataset.from_list(read_rows(made_up_data / "arc_easy/validation.jsonl", "")), []
    splits = {"train": rows, "validation": rows, "test": rows.select(range(3))}
    monkeypatch.setattr(datasets, "load_dataset", lambda path, name: asked.append(name) or splits)
    easy, tag = (measure(subject, choice, HarnessSettings()) for choice in select(["arc_easy", "ai2_arc"])[0])
    assert (easy.key, easy.metrics["items"], asked) == ("eval/arc_easy", 3, ["ARC-Easy", "ARC-Challenge", "ARC-Easy"])
    assert tag.metrics["arc_challenge/acc_norm"] == easy.metrics["acc_norm"]


def test_mistakes_are_named_and_a_failure_loses_no_other_task(project, llama, made_up_data):
    row = {"goal": "a", "sol1": "note", "sol2": "river"}
    write_rows("bare.jsonl", [row])
    write_rows("hidden.jsonl", [row | {"label": 0}, row | {"label": -1}])
    write_rows("ragged.jsonl", [row | {"label": 0}, {"label": 0}])
    project.write("broken.jsonl", '{"text": "a"}\n{"text"\n')
    project.write("broken.yaml", "task: [")
    for words, said in {
        "piqaa": "Did you mean piqa?",
        "zzzzzz": "zero-shot",
        "piqa=absent.jsonl": "absent.jsonl",
        "piqa piqa=bare.jsonl": "two forms",
        "piqa=bare.jsonl": "bare-labels.lst",
        "piqa=hidden.jsonl": "row 2",
        "piqa=ragged.jsonl": "'goal'",
        "piqa=hidden.jsonl --shots 1": "no few-shot examples",
        "lambada_openai=broken.jsonl": "broken.jsonl, line 2",
        "lambada_openai=bare.jsonl": "'text' is undefined",
        "ai2_arc=bare.jsonl": "is a group",
        "broken.yaml": "broken.yaml",
        "ruler --lengths 512": "at least 1024",
        "piqa --pairs 2": "recall",
    }.items():
        assert said in project.refused("eval", llama, "--tasks", *words.split()), words
    good = f"arc_easy={made_up_data}/arc_easy/validation.jsonl"
    outcome = project("eval", llama, "--tasks", "sciq", good, "--json", "--no-log")
    assert (outcome.code, list(json.loads(outcome.out)["tasks"])) == (2, ["arc_easy"]) and "sciq=FILE" in outcome.err


def test_rows_are_the_same_in_every_format(tmp_path):
    import pyarrow.parquet

    rows = [{"text": "007", "choices": {"label": [1]}}, {"text": "2020-01-01 \u2028 NA", "choices": {"label": [0]}}]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1), encoding="utf-16")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "b.parquet")
    write_rows(tmp_path / "c.jsonl", rows)
    (tmp_path / "d.parquet.gz").write_bytes(gzip.compress((tmp_path / "b.parquet").read_bytes()))
    (tmp_path / "joined.jsonl").write_bytes(b"\n".join(json.dumps(row).encode("utf-8-sig") for row in rows))
    for name in ("a.json", "b.parquet", "c.jsonl", "d.parquet.gz", "joined.jsonl"):
        assert read_rows(tmp_path / name, "task") == rows


def test_a_null_among_texts_is_named(tmp_path, caplog):
    rows = [{"goal": "a", "note": None}, {"goal": None, "note": None}]
    assert read_rows(write_rows(tmp_path / "rows.jsonl", rows), "task") == rows
    assert "row 2: 'goal' is null" in caplog.text and "'note'" not in caplog.text


@pytest.mark.parametrize("label", [1.0, "1"])
def test_a_label_of_another_type_is_refused_with_the_remedy(subject, tmp_path, label):
    rows = write_rows(tmp_path / "rows.jsonl", [{"goal": "a", "sol1": "b", "sol2": "c", "label": label}])
    with pytest.raises(UserError, match=r"row 1: .* a whole number from 0 to 1"):
        measure(subject, TaskChoice("piqa", rows=rows), HarnessSettings())


def test_the_retrieval_suite_shows_each_passage_within_2k(project, llama, monkeypatch):
    """A stand-in answers with the prompt's first word, so the score says whether the passage came."""
    contexts = set()

    def first_words(self, requests):
        contexts.add(self.context)
        return [request.args[0].split()[0] for request in requests]

    monkeypatch.setattr(Adapter, "generate_until", first_words)
    pages = write_rows("pages.jsonl", [{"text": "Paris is it. City:", "value": value} for value in ("paris", "Rome")])
    passages = [{"context": "[DOC] Paris is it. It is", "question": "It is", "answers": ["x", "PARIS"]}]
    passages = write_rows("passages.jsonl", passages)
    local = [f"{name}={passages if name.startswith('based') else pages}" for name in SUITES["retrieval"].tasks]
    found = project("eval", llama, "--tasks", "retrieval", *local, "--json", "--no-log").json["tasks"]
    assert [found[name]["contains"] for name in SUITES["retrieval"].tasks] == [0.5] * 3 + [1] * 3
    assert (found["retrieval"], contexts) == ({"mean": 0.75}, {2048})


def test_a_suites_means_need_all_its_tasks():
    choices, _ = select(["ruler"])
    found = {choice.name: Finding("", {"mean": float(index)}) for index, choice in enumerate(choices)}
    suite = summarise("ruler", choices, found, HarnessSettings(limit=9, lengths=(1024, 2048)))
    assert suite.metrics == {"mean": 6, "niah": 2.5, "single": 1, "multikey": 4, "other": 9}
    assert suite.key == "eval/ruler.lengths_1024-2048.limit_9" and "png" in files_of(suite)
    del found["ruler_vt"]
    with pytest.raises(UserError, match="no mean without ruler_vt"):
        summarise("ruler", choices, found, HarnessSettings())


def test_what_a_task_prints_or_warns_of_is_not_shown(capsys, recwarn):
    logger = logging.getLogger("datasets.load")
    before = logger.getEffectiveLevel()
    with tasks.contained(TaskChoice("piqa")):
        print("chatter")
        warnings.warn("a package is slow", stacklevel=1)
        assert not logger.isEnabledFor(logging.WARNING)
    assert capsys.readouterr() == ("", "") and not recwarn and logger.getEffectiveLevel() == before


def test_ruler_reports_the_lengths_that_ran_and_no_others(subject, monkeypatch):
    pytest.importorskip("wonderwords")
    sizes = []

    def right_if_short(self, requests):
        sizes.extend(len(subject.tokenizer.encode([request.args[0]])[0]) for request in requests)
        return [" ".join(one.doc["outputs"]) * (one.doc["max_length"] == 1024) for one in requests]

    monkeypatch.setattr(Adapter, "generate_until", right_if_short)
    finding = measure(subject, TaskChoice("ruler_fwe"), HarnessSettings(limit=2, lengths=(1024, 1536)))
    assert finding.metrics == {"1024": 1, "1536": 0, "mean": 0.5, "items": 4, "cut": 0}
    assert sizes == pytest.approx([1024, 1024, 1536, 1536], rel=0.15) and "png" in files_of(finding)


def test_ruler_says_when_its_generator_drops_items(subject, monkeypatch):
    qa_utils = importlib.import_module("lm_eval.tasks.ruler.qa_utils")  # Loading a task file replaces the module.
    questions = [{"query": "a", "outputs": ["note"], "context": [int(index % 5 > 0)]} for index in range(500)]
    # With ten documents or fewer, lm-eval shuffles them in place, and the questions point to other ones.
    monkeypatch.setattr(qa_utils, "read_squad", lambda: (questions, ["a note", *["#" * 1024] * 10]))
    finding = measure(subject, TaskChoice("ruler_qa_squad"), HarnessSettings(limit=1, lengths=(1024,)))
    assert "only 100 of the 500 items fit" in finding.caption and finding.rows[0]["prompt tokens"] < 400


@pytest.mark.parametrize("name", ["ruler_vt", "ruler_cwe"])
def test_ruler_refuses_a_length_that_its_items_do_not_fit(name):
    """lm-eval's generators hang on the first, and give items with no answer on the second."""
    pytest.importorskip("wonderwords")
    with pytest.raises(UserError, match="do not fit"), tasks.contained(TaskChoice(name)):
        ruler.load(TaskChoice(name), ready_made("bytes"), 1024)


def test_text_opens_each_document_with_the_models_bos_which_is_not_scored(make_llama, tmp_path):
    import transformers

    folder, texts = make_llama(bos=True), ["the river", "a notebook is light"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([[one for text in texts for one in [*tokenizer(text).input_ids, tokenizer.eos_token_id]]])
    labels = ids.masked_fill(ids == tokenizer.bos_token_id, -100)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=labels).loss.item()
    subject, path = open_subject(folder), write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    found = perplexity.measure(subject, perplexity.read_text(subject, str(path), "a")).metrics
    assert (found["loss"], found["tokens"]) == (pytest.approx(expected, rel=1e-5), ids.numel() - 2)
