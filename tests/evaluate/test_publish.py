"""Findings in a real MLflow store, read back through MLflow's own client."""

import csv
import dataclasses
import json
import math
import multiprocessing
from pathlib import Path

import pytest

import lit_tidegsa
from lit_tidegsa.data.tokenizer import ready_made
from lit_tidegsa.evaluate import perplexity
from lit_tidegsa.evaluate.finding import Finding
from lit_tidegsa.evaluate.publish import EXPERIMENT, Publisher
from lit_tidegsa.evaluate.results import Step, show_finding, take_steps
from lit_tidegsa.evaluate.subject import Subject
from lit_tidegsa.tracking.store import Ending, Row
from lit_tidegsa.util.canvas import new_figure

SCORE = Finding("eval/quiz", {"acc": 0.25}, inputs="these")


def model(seed=0):
    return lit_tidegsa.build({"vocab_size": 8, "d_model": 8, "n_layers": 1, "n_heads": 2}, seed=seed)


@pytest.fixture
def trained(project):
    """A model whose run ended at step 8."""
    store = project.store
    run_id = store.new_run(store.experiment("tidegsa"), "run", {})
    store.log_rows(run_id, [Row("train/loss", 1.0, 0, 8)])
    store.end(run_id, Ending.COMPLETED)
    return Subject("mine", model(), run_id=run_id, step=8)


def publish(subject, findings, out=None):
    """The keys that one command's findings are filed under."""
    return list(map(Publisher(subject, out).publish, findings))


def measured(project, run_id):
    metrics = project.client.get_run(run_id).data.metrics
    return {key: value for key, value in metrics.items() if key != "train/loss"}


def test_numbers_table_and_figure_reach_the_training_run_which_stays_finished(project, trained):
    rows = [{"word": "=1+1", "count": -2}, {"word": "naïve, \n", "share": 0.1 + 0.2}]
    finding = dataclasses.replace(SCORE, rows=rows, draw=lambda: new_figure(1, 1), attached={"items.jsonl": b"{}"})
    assert publish(trained, [finding], Path("out")) == ["eval/quiz"]
    client = project.client
    assert [(one.step, one.value) for one in client.get_metric_history(trained.run_id, "eval/quiz/acc")] == [(8, 0.25)]
    assert client.get_run(trained.run_id).info.status == "FINISHED"
    files = {one.path: one.file_size for one in client.list_artifacts(trained.run_id, "eval")}
    assert set(files) == {f"eval/quiz.{ending}" for ending in ("csv", "png", "pdf", "txt", "items.jsonl")}
    assert files == {name: Path("out", name).stat().st_size for name in files}
    with Path("out/eval/quiz.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.reader(file))
    assert table == [["word", "count", "share"], ["'=1+1", "-2", ""], ["naïve, \n", "", repr(0.1 + 0.2)]]


def test_measuring_again_adds_nothing_and_a_new_value_wins(project, trained):
    publish(trained, [SCORE, SCORE])
    assert len(project.client.get_metric_history(trained.run_id, "eval/quiz/acc")) == 1
    publish(trained, [dataclasses.replace(SCORE, metrics={"acc": 0.125})])
    assert measured(project, trained.run_id) == {"eval/quiz/acc": 0.125}


def test_other_input_weights_or_precision_never_take_the_plain_name(project, trained):
    other = dataclasses.replace(SCORE, metrics={"acc": 0.5}, inputs="those")
    plain, second, again = publish(trained, [SCORE, other, other])
    assert plain == "eval/quiz" != second == again
    assert publish(dataclasses.replace(trained, step=4), [other]) == ["eval/quiz.step_4"]
    assert publish(dataclasses.replace(trained, model=model().bfloat16()), [other]) == ["eval/quiz.dtype_bfloat16"]
    project.store.end(trained.run_id, Ending.STOPPED)
    assert publish(trained, [other]) == ["eval/quiz.step_8"]
    metrics = measured(project, trained.run_id)
    assert metrics.pop("eval/quiz/acc") == 0.25 and list(metrics.values()) == [0.5] * 4


def test_any_name_is_stored_apart_and_inside_the_folder(project, trained):
    keys = [
        "eval/a b",
        "eval/a@b",
        "eval/../../up",
        "eval/日本 %[1]\udcff",
        *(f"eval/{'é' * 90}/" * 3 + n for n in "12"),
    ]
    metrics = {"x y": 1.0, "x,y": 2.0, "x@y": 3.0, "z" * 300: 4.0, "lost": math.inf, "": 5.0}
    filed = publish(trained, [Finding(key, metrics) for key in keys], Path("out"))
    assert len(set(filed)) == len(keys) == len(list(Path("out/eval").rglob("*.csv")))
    assert sorted(measured(project, trained.run_id).values()) == sorted([1, 2, 3, 4, 5] * len(keys))


def test_a_model_from_elsewhere_has_one_run_by_its_weights(project):
    for subject in (Subject("a", model()), Subject("renamed", model(), run_id="0" * 32), Subject("a", model(seed=1))):
        publish(subject, [SCORE])
    assert [run.metrics for run in project.runs(EXPERIMENT)] == [{"eval/quiz/acc": 0.25}] * 2


def test_processes_publish_at_once(project):
    context = multiprocessing.get_context("fork")
    subject, start = Subject("shared", model()), context.Barrier(4)

    def work(index):
        start.wait(120)
        publish(subject, [SCORE, Finding("eval/fought", {"value": index}, inputs=str(index))])

    workers = [context.Process(target=work, args=(index,), daemon=True) for index in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(240)
    assert [worker.exitcode for worker in workers] == [0] * 4
    (run,) = project.runs(EXPERIMENT)
    assert sorted(run.metrics.values()) == [0, 0.25, 1, 2, 3] and "eval/fought/value" in run.metrics
    assert len(project.client.get_metric_history(run.id, "eval/quiz/acc")) == 1


def test_a_broken_store_loses_no_number(project, monkeypatch):
    Path("mlruns/mlflow.db").write_text("not a database" * 100)
    monkeypatch.setattr(
        "lit_tidegsa.evaluate.evaluation.subject_of", lambda _: Subject("a", model(), ready_made("bytes"))
    )
    monkeypatch.setattr(perplexity, "measure", lambda *_: Finding("eval/quiz", {"acc": 0.25, "ppl": math.inf}))
    outcome = project("eval", "a", "--text", "tiny.yaml", "--json", "--out", "out")
    assert outcome.code == 1 and "not fully saved" in outcome.err
    assert json.loads(outcome.out)["text"] == {"tiny.yaml": {"acc": 0.25, "ppl": None}}
    assert "0.25" in Path("out/eval/quiz.csv").read_text(encoding="utf-8")


def test_the_terminal_shows_the_filed_name_and_text_as_text(project, capsys):
    finding = Finding(
        "eval/a b", {"accuracy": 0.0, "accuracy.cell_1": 0.0}, [{"word": "[red]\x1b[2J", "accuracy": 0.0}]
    )
    steps = [Step("one", lambda: finding), Step("two", lambda: dataclasses.replace(finding, key="eval/a_b"))]
    results = take_steps(steps, Publisher(Subject("a", model().double()), Path("out"), logged=False), show_finding)
    assert [one.save_error for one in results] == [None, None]
    shown = capsys.readouterr().out
    assert shown.startswith("eval/a_b.dtype_float64\n") and "[red]\\x1b[2J" in shown and "\naccuracy 0.0000\n" in shown
    assert len(list(Path("out/eval").glob("*.csv"))) == 2 and not project.all_runs()
