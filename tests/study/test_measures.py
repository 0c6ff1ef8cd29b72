"""Measurements that a study lists, against the same commands run by hand."""

import errno
import importlib
import json
from pathlib import Path
from unittest import mock

import pytest
import torch

from lit_tidegsa.evaluate import perplexity
from lit_tidegsa.evaluate.finding import Finding, NotApplicable
from lit_tidegsa.evaluate.harness.suites import SUITES
from lit_tidegsa.evaluate.options import EvalOptions
from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.study.measure.plan import listed_in
from lit_tidegsa.study.report.answer import answer
from lit_tidegsa.study.report.series import decile_differences
from lit_tidegsa.study.results import gather
from lit_tidegsa.study.spec import read_study
from lit_tidegsa.util.errors import UserError

DENSE = {"dense": {}}
LOSS = "eval/text/notes.txt/loss"
NOTES = {"eval": {"text": ["notes.txt"], "max_bytes": 200}}


@pytest.fixture(autouse=True)
def notes(project, monkeypatch):
    project.write("notes.txt", "the cat sat on the mat\n" * 20)
    monkeypatch.setattr("lit_tidegsa.evaluate.publish.files_of", lambda finding: {})  # Drawing takes the most time.


def by_hand(project, run):
    found = project("eval", run.id, "--text", "notes.txt", "--max-bytes", 200, "--json", "--no-log").json
    return found["text"]["notes.txt"]["loss"]


def values(study, arm="dense", **options):
    return list(study.report(**options)["arms"][arm]["values"].values())


def test_a_measurement_added_to_a_finished_study_is_compared_like_the_loss(project, study, sweep):
    sweep()
    measure = NOTES | {"probe": {"names": ["routing"], "tokens": 96}}
    started = sweep(measure=measure, metric=LOSS)
    assert len(started) == 8 and started[:2] == ["dense seed 0: notes.txt", "dense seed 0: routing"]
    assert sweep(measure=measure, metric=LOSS) == [] and study.status == "4 done, 0 running, 0 failed, 0 left"
    dense, tide = ([by_hand(project, run) for run in study.runs[start::2]] for start in (0, 1))
    (comparison,) = study.report()["comparisons"]
    assert values(study) == dense and comparison["diff"] == pytest.approx((sum(tide) - sum(dense)) / 2)
    assert comparison["p"] is not None

    found = study.report(metric="probe/routing/null")
    assert values(study, "tide", metric="probe/routing/null") == [
        run.metrics["probe/routing.tokens_96/null"] for run in study.runs[1::2]
    ]
    assert found["arms"]["dense"]["failed"] == [] and found["direction"] is None
    assert "probe/routing does not apply: the model has no TIDE banks" in found["comparisons"][0]["reason"]
    results = gather(read_study(Path("study.yaml")), project.store, "probe/routing/null")
    assert answer(results).rest.startswith(
        "Exploratory: Nothing is compared with dense, because probe/routing does not apply"
    )
    assert all(part.reach for part in decile_differences(results, results.comparisons[0]))
    for metric, hint in [("eval/piqa/acc", "under `measure`"), ("eval/text/notes.txt", f"Choose from: .*{LOSS}")]:
        with pytest.raises(UserError, match=hint):
            study.report(metric=metric)
    assert project("plan", "study.yaml", "--json").json["measurements"] == ["eval/text/notes.txt", "probe/routing"]


def test_numbers_from_other_input_never_pass_for_the_listed_ones(project, study, sweep):
    sweep(DENSE, seeds=[0], measure=NOTES, metric=LOSS)
    first = values(study)
    original = Path("notes.txt").read_text()
    project.write("notes.txt", "something else entirely\n" * 20)
    assert study.status == "0 done, 0 running, 0 failed, 1 left"
    assert sweep(DENSE, measure=NOTES, metric=LOSS) == [
        "dense seed 0: notes.txt",
        "dense seed 1",
        "dense seed 1: notes.txt",
    ]
    assert values(study) == [by_hand(project, run) for run in study.runs] and values(study)[0] != first[0]

    # The two runs now have different texts under one name in MLflow.
    arms = {"dense": {}, "tide": {"set": {"model.arch.tide.banks": 2}}}
    sweep(arms, measure=NOTES, metric=LOSS)
    (comparison,) = study.report(metric="eval/text/notes.txt.bytes_200/loss")["comparisons"]
    assert "not measured on the same" in comparison["reason"] and study.report()["comparisons"][0]["p"] is not None

    study.write(measure={"eval": {"text": ["notes.txt"]}}, metric=LOSS)
    assert study.report()["arms"]["dense"]["unmeasured"] == {"0": "eval/text/notes.txt has not been measured yet"}
    project.write("notes.txt", original)
    assert sweep(DENSE, seeds=[0], measure=NOTES, metric=LOSS) == [] and values(study) == first
    Path("notes.txt").unlink()
    assert values(study) == first and study.status == "1 done, 0 running, 0 failed, 0 left"


def test_a_failed_measurement_is_shown_keeps_its_checkpoint_and_is_retried(project, study, sweep, monkeypatch):
    def fail(*_):
        raise RuntimeError("out of memory")

    settings = {"seeds": [0], "measure": NOTES | {"probe": ["routing"]}, "keep_checkpoints": "none"}
    with monkeypatch.context() as patch:
        patch.setattr(perplexity, "measure", fail)
        assert len(sweep(DENSE, code=1, **settings)) == 3
    failure = "dense seed 0: eval/text/notes.txt failed: exit code 1: RuntimeError: out of memory"
    assert failure in project("status", "study.yaml").out and f"{failure}." in study.report()["cautions"]
    assert study.status == "0 done, 0 running, 1 failed, 0 left" and len(values(study)) == 1

    assert sweep(DENSE, **settings) == ["dense seed 0: notes.txt"]
    assert not project.checkpoint(study.runs[0]).exists()
    assert sweep(DENSE, seeds=[0], measure={"probe": ["deciles"]}, code=1) == []
    assert "cannot measure probe/deciles without" in sweep.outcome.err


def test_a_measurement_ends_by_the_type_of_its_error_and_not_by_its_wording(project, study, sweep, monkeypatch):
    settings = {"seeds": [0], "measure": {"probe": ["deciles"]}}
    words = "deciles: not applicable: so it seems\nerror: and a second line"
    monkeypatch.setattr(Bench, "measure", mock.Mock(side_effect=UserError(words)))
    sweep(DENSE, code=1, **settings)
    assert f"dense seed 0: probe/deciles failed: {words}." in study.report()["cautions"]

    monkeypatch.setattr(Bench, "measure", mock.Mock(side_effect=OSError(errno.EDQUOT, "anything")))
    assert sweep(DENSE, code=1, **settings) == ["dense seed 0: deciles"] and "the disk is full" in sweep.outcome.err

    monkeypatch.setattr(Bench, "measure", mock.Mock(side_effect=NotApplicable("it failed")))
    sweep(DENSE, **settings)
    assert "probe/deciles does not apply: it failed" in sweep.outcome.err
    assert not list(Path("mlruns").rglob("*.failure.json"))


def test_a_suite_is_filed_task_by_task_and_fails_with_its_first_cause(project, study, sweep, monkeypatch):
    measuring = pytest.importorskip("lm_eval") and importlib.import_module("lit_tidegsa.evaluate.harness.measuring")
    tasks, broken = list(SUITES["retrieval"].tasks), {"fda"}

    def measure(subject, choice, settings):
        assert subject.model.norm.weight.dtype == torch.float64
        if choice.name in broken:
            raise UserError("fda: cannot be fetched")
        return Finding(settings.key(choice.name, [choice]), {"contains": tasks.index(choice.name)})

    monkeypatch.setattr(measuring, "measure", measure)
    settings = {
        "seeds": [0],
        "measure": {"eval": {"tasks": ["retrieval"], "limit": 3, "dtype": "float64", "label": "a"}},
    }
    sweep(DENSE, code=1, **settings)
    assert "eval/retrieval.a failed: fda: cannot be fetched" in sweep.outcome.err
    broken.clear()
    sweep(DENSE, **settings)
    assert values(study, metric="eval/retrieval.a/mean") == [2.5]
    assert values(study, metric="eval/fda.a/contains") == [2]
    assert study.runs[0].metrics["eval/fda.limit_3.dtype_float64/contains"] == 2


def test_an_early_checkpoint_of_a_run_that_finished_elsewhere_is_not_measured(project, study, sweep):
    sweep(DENSE, seeds=[0])
    path = project.checkpoint(study.runs[0])
    torch.save(torch.load(path) | {"global_step": 4}, path)
    assert sweep(DENSE, seeds=[0], measure=NOTES, code=1) == []
    assert "without its final checkpoint" in sweep.outcome.err


def test_tuning_can_go_by_a_measurement(project, study, sweep):
    tune = {"metric": LOSS, "direction": "maximize", "widen": 0, "space": {"model.optim.lr": {"choices": [1e-4, 1e-2]}}}
    started = sweep(DENSE, seeds=[0], tune=tune, measure=NOTES | {"probe": ["routing"]}, keep_checkpoints="all")
    assert [name for name in started if "routing" in name] == ["dense seed 0: routing"] and len(started) == 7
    *trials, final = study.runs
    best = max(trials, key=lambda run: by_hand(project, run))
    assert final.params["model.optim.lr"] == best.params["model.optim.lr"]


def test_real_children_take_a_recall_task_and_say_where_it_does_not_apply(project, study, forked):
    data = {
        "data.source": "task:mqar",
        "data.seq_len": 64,
        "trainer.limit_test_batches": 1,
        "trainer.limit_val_batches": 1,
    }
    study.write(
        base=[],
        set={"model.arch": {"d_model": 16, "n_layers": 1}, "trainer.max_steps": 2} | data,
        measure={"eval": {"tasks": ["mqar", "needle"], "limit": 4}},
        metric="eval/mqar/accuracy",
    )
    outcome = project("sweep", "study.yaml")
    assert outcome.code == 0 and "eval/needle does not apply" in outcome.err, outcome.err
    (run,), found = study.runs, study.report()
    assert (found["direction"], values(study)) == ("maximize", [run.metrics["eval/mqar.limit_4/accuracy"]])


def test_the_tags_and_keys_that_stored_studies_are_found_by_stay(project, study):
    """A setting that is written at its default counts as given."""
    project.write("rows.csv", "a,b\n")
    usual = {"text_unit": "file", "batch_tokens": 4096, "dtype": "float32"}
    measure = {
        "eval": [
            {"text": ["notes.txt"], "tasks": ["mqar", "ruler"], "max_bytes": 200, "lengths": [2048, 1024]} | usual,
            {"tasks": ["zero-shot", "piqa=rows.csv"], "shots": 0, "label": "cold"},
        ],
        "probe": [
            "routing",
            {"names": ["position", "nearest", "decoding"], "split": "test", "reach": 4, "batch": 1, "words": ["cat"]},
            {"names": ["deciles", "separation"], "text": "notes.txt", "pairs": "rows.csv", "dtype": "bfloat16"},
        ],
    }
    listed = listed_in(read_study(Path(study.write(measure=measure))))
    assert {one.name: (one.tag.removeprefix("tidegsa.measure."), one.key()) for one in listed} == {
        "eval/text/notes.txt": ("796310e3995ca754", "318ee51679e8991b"),
        "eval/mqar": ("98241091591650e6", "d1d3b47ba6187fef"),
        "eval/ruler": ("f9397d19022ee285", "24413f0274adc8a2"),  # Its scoring rules have a second version.
        "eval/zero-shot.cold": ("89a52b45f42e108e", "285296d7d67d66d5"),
        "probe/routing": ("50cdaf440d9984fb", "a2fd21d5160973f8"),
        "probe/position": ("b88c6488b4224978", "e51389b049516a82"),
        "probe/nearest": ("27d456bc3fe5a281", "b731d2065db02e74"),
        "probe/decoding": ("3bd9e37946fedd35", "134c6dc071af4db8"),
        "probe/deciles": ("1ebff93b6da321c5", "fd34f3918b575924"),
        "probe/separation": ("0767c53eaa71ac39", "0fda7c69338d64de"),
    }


def test_each_setting_goes_to_the_measurements_that_read_it(study):
    first = {"tasks": ["zero-shot", "piqa=rows.jsonl", "mqar"], "text": ["a/-b c.txt"], "limit": 5, "pairs": [2, 4]}
    blocks = [first, {"tasks": ["piqa"], "shots": 0, "label": "cold"}]
    listed = listed_in(read_study(Path(study.write(measure={"eval": blocks}))))
    assert {one.name: one.options for one in listed} == {
        "eval/text/-b_c.txt": EvalOptions(text=["a/-b c.txt"]),
        "eval/zero-shot": EvalOptions(tasks=["zero-shot", "piqa=rows.jsonl"], limit=5),
        "eval/mqar": EvalOptions(tasks=["mqar"], limit=5, pairs=[2, 4]),
        "eval/piqa.cold": EvalOptions(tasks=["piqa"], shots=0),
    }
    assert "eval/piqa" in listed[1].names


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"measure": {"probe": ["ruoting"]}}, "Did you mean routing"),
        ({"measure": {"eval": {"task": ["mqar"]}}}, "Did you mean tasks"),
        ({"measure": {"eval": {"tasks": ["mqar"], "shots": 2}}}, "shots: has no effect on mqar"),
        ({"measure": {"eval": {"tasks": ["mqar"], "limit": 0}}}, "limit: must be at least 1"),
        ({"measure": {"probe": {"names": ["deciles"], "against": "other"}}}, "against: is not for a study"),
        ({"measure": {"probe": {"names": ["deciles"], "text": "notes.txt", "split": "val"}}}, "split: is for"),
        ({"measure": {"eval": {"text": ["absent.txt"]}}}, "absent.txt"),
        ({"measure": {"eval": {"tasks": ["mqar,needle"]}}}, "as a list"),
        ({"measure": {"probe": ["routing", {"names": ["routing"], "tokens": 9}]}}, "`label`"),
        ({"metric": "eval/piqa/acc"}, "List it under `measure`"),
        ({"metric": "eval/piqa/acc", "measure": NOTES}, "start with eval/text/notes.txt/"),
        ({"metric": "eval/text/notes.txt/bpb_", "direction": "minimize", "measure": NOTES}, "Did you mean bpb"),
        ({"metric": "probe/routing/loss", "measure": {"probe": ["routing"]}}, "gives no 'loss'"),
        ({"metric": "probe/routing/null", "measure": {"probe": ["routing"]}}, "minimize or maximize"),
        ({"measure": NOTES, "set": {"trainer.enable_checkpointing": False}}, "needs checkpoints"),
        ({"tune": {"metric": LOSS, "prune": True, "space": {"model.optim.lr": {"low": 0, "high": 1}}}}, "a curve"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_plan_catches_a_mistake(project, study, content, words):
    assert words in project.refused("plan", study.write(**content))


def test_measurements_by_two_versions_of_the_code_are_not_compared(project, study, sweep):
    sweep(measure=NOTES, metric=LOSS)
    (tag,) = [tag for tag in study.runs[0].tags if tag.startswith("tidegsa.measured_by.")]
    project.store.log(study.runs[0].id, tags={tag: "another"})
    (comparison,) = study.report()["comparisons"]
    assert comparison["p"] is None and "measured by different versions" in comparison["reason"]
    assert sweep(measure=NOTES, metric=LOSS, code=2) == []
    assert sweep(measure=NOTES, metric=LOSS, flags=["--retrain"]) == ["dense seed 0: notes.txt"]
    assert study.report()["comparisons"][0]["p"]


def test_scores_by_an_earlier_rule_are_measured_again_even_if_old_runs_are_kept(project, study, sweep, monkeypatch):
    pytest.importorskip("lm_eval")
    project.write("rows.jsonl", json.dumps({"context": "a " * 99, "question": "It is", "answers": ["a"]}))
    measure = {"eval": {"tasks": ["based_drop=rows.jsonl"], "context": 64}}
    with monkeypatch.context() as patch:
        patch.setattr("lit_tidegsa.study.measure.plan.RULE_VERSIONS", {})
        sweep(DENSE, seeds=[0], measure=measure)
    assert sweep(DENSE, seeds=[0], measure=measure, flags=["--keep-old-runs"]) == ["dense seed 0: based_drop"]


def test_only_the_measurements_with_a_changed_rule_have_another_key(project, study, monkeypatch):
    project.write("group.yaml", "{group: mine, task: [piqa, fda]}")
    study.write(measure={"eval": {"tasks": ["zero-shot", "retrieval", "ruler", "group.yaml", "needle"]}})
    listed = listed_in(read_study(Path("study.yaml")))
    keys = {one.subject: one.key() for one in listed}
    monkeypatch.setattr("lit_tidegsa.study.measure.plan.RULE_VERSIONS", {})
    assert [one.subject for one in listed if one.key() != keys[one.subject]] == ["retrieval", "ruler", "group"]
