"""What `tidegsa report` prints, writes and logs, on ordinary studies and awkward ones."""

import html
import io
import json
import re
import subprocess
import sys
from urllib.parse import parse_qs

import pytest
from mlflow import MlflowClient
from rich.console import Console

from lit_tidegsa.study.report import series
from lit_tidegsa.study.report.links import CURVES, LOCAL_UI, TABLE, ui_address
from lit_tidegsa.study.report.publish import publish
from lit_tidegsa.study.report.terminal import print_findings, print_places
from lit_tidegsa.study.results import LIMITS, gather
from lit_tidegsa.tracking.store import Ending, Store
from lit_tidegsa.util.errors import UserError


def viewed(lab, study, link):
    """The runs that MLflow finds for the saved view behind a link, in the view's order."""
    experiment, tags = lab.store.find_experiment(study.spec.name)
    key = parse_qs(link.partition("?")[2])["viewStateShareKey"][0]
    state = json.loads(json.loads(tags[f"mlflow.sharedViewState.{key}"])["state"])
    assert f"/experiments/{experiment}/runs" in link
    return MlflowClient(lab.store.uri).search_runs([experiment], state["searchFilter"], order_by=[state["orderByKey"]])


def links_in(report):
    return [html.unescape(link) for link in re.findall('<a href="(.*?)"', report.read("report.html"))]


def test_every_table_and_figure_is_written(known):
    report = known.report
    tables = {path.name for path in report.folder.glob("tables/*")}
    names = ("arms", "comparisons", "costs", "failures", "sizes", "trained")
    assert tables == {f"{name}.{suffix}" for name in names for suffix in ("md", "tex", "csv")}
    assert {name.split("-")[0] for name in report.figures} == {"forest", "sizes", "loss", "deciles", "tuning"}
    assert all((report.folder / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF") for name in report.figures)
    assert [(one["arm"], one["run"]) for one in report.records("failures")] == [("wide", "trial 2 (lr=0.08)")]
    assert all(limit not in report.text and limit in report.read("report.html") for limit in LIMITS)


def test_the_links_find_a_row_per_arm_its_mean_curves_and_the_final_runs(lab, known):
    table, curves, finals = (viewed(lab, known.study, link) for link in links_in(known.report))
    assert [(run.info.run_name, run.data.params["verdict"]) for run in table] == [
        ("dense (short)", "baseline"),
        ("tide (short)", "better"),
        ("wide (short)", "inconclusive"),
        ("normed (short)", "equivalent"),
        ("wide (short)", "worse"),
    ]
    assert table[1].data.metrics["diff"] == pytest.approx(-0.207) and table[1].data.params["mean"] == "3.3045"
    assert [run.info.run_id for run in curves] == [run.info.run_id for run in table[:4]]
    curve = lab.store.history(curves[1].info.run_id, "mean val/loss")
    assert curve == pytest.approx({step: 3.3045 + 40 / step - 1 for step in (10, 20, 30, 40)})
    arms = gather(known.study, lab.store).arms.values()
    assert {run.info.run_id for run in finals} == {run.id for arm in arms for run in arm.runs.values()}


def test_a_later_report_replaces_only_the_rows_that_changed(lab):
    study = lab.run(lab.study({"a": None, "b": None}), {"a": [3.0, 3.1, 3.2], "b": [2.0, 2.11, None]})
    link = links_in(lab.publish(study))[0]
    before = viewed(lab, study, link)
    assert links_in(lab.publish(lab.run(study, {"b": [None, None, 2.19]})))[0] == link
    after = viewed(lab, study, link)
    assert [[run.data.params["verdict"] for run in runs] for runs in (before, after)] == [
        ["baseline", "inconclusive"],
        ["baseline", "better"],
    ]
    assert before[0].info.run_id == after[0].info.run_id


def test_the_report_says_what_was_trained_and_fits_a_screen(lab, known):
    for text in (known.report.text, known.report.read("report.html")):
        for fact in ("builtin:python", "bytes (257 ids)", "1 layer of attention, width 16", "40 steps of 4×32"):
            assert fact in text
        assert "modern (muon, wsd, tuned learning rate)" in text
        assert "tide.banks=2" in text and re.search(r"mlp_hidden=\d+", text)
    console = Console(file=io.StringIO(), width=120, force_terminal=True, color_system=None)
    print_findings(console, gather(known.study, lab.store))
    print_places(
        console, known.report.folder / "report.html", dict(zip((TABLE, CURVES), links_in(known.report), strict=False))
    )
    assert len(console.file.getvalue().splitlines()) <= 40
    assert max(len(line) for line in known.report.text.splitlines() if line.startswith("http")) < 130


def test_json_is_alone_and_imports_nothing_that_draws(lab, known):
    program = (
        "import sys; from lit_tidegsa.cli import main; code = main(sys.argv[1:]); "
        "sys.exit(code or sorted({'matplotlib', 'lightning'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", program, "report", known.study.path, "--json"], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads(json.dumps(gather(known.study, lab.store).to_json()))


@pytest.mark.parametrize("which", ["known", "hostile"])
def test_80_columns_cut_no_number(lab, request, which):
    study = request.getfixturevalue(which)
    results = gather(study.study, lab.store)
    console = Console(file=io.StringIO(), width=80, force_terminal=True, color_system=None)
    print_findings(console, results)
    narrow = console.file.getvalue()
    assert max(map(len, narrow.splitlines())) <= 80
    for line in study.report.text.splitlines():
        if " vs " in line:
            assert " ".join(line.split()[-5:]) in " ".join(narrow.split())


@pytest.mark.parametrize(
    ("uri", "address"),
    [
        ("sqlite:////data/mlruns/mlflow.db", LOCAL_UI),
        ("postgresql://me:secret@db.invalid/runs", LOCAL_UI),
        ("https://me:se/cr@et@mlflow.invalid:8443/team/", "https://mlflow.invalid:8443/team"),
        ("https://me:se#cr?et@mlflow.invalid", "https://mlflow.invalid"),
        ("http://secret@mlflow.invalid?token=secret", "http://mlflow.invalid"),
        ("http://mlflow.invalid/a?token=se@cret", "http://mlflow.invalid/a"),
        ("databricks://profile", None),
    ],
)
def test_links_hold_no_password(uri, address):
    assert ui_address(uri) == address


def test_one_arm_and_any_metric_share_one_report_run(lab):
    study = lab.run(lab.study({"only": {}}), {"only": [3.0, 3.2, 3.4]})
    report = lab.publish(study)
    assert "only has a mean test/loss of 3.200 over 3 seeds" in report.text
    assert report.figures == {"loss"}
    other = lab.publish(study, metric="train/flops")
    assert "3.200e+13" in other.text
    assert other.folder != report.folder

    runs = lab.store.runs(lab.store.experiment(study.spec.name))
    (run,) = [run for run in runs if run.tags["role"] == "report"]
    assert run.metrics == {}
    client = MlflowClient(lab.store.uri)
    folders = [one.path for one in client.list_artifacts(run.id)]
    assert [name.rpartition("-")[0] for name in folders] == ["test-loss", "train-flops"]
    assert f"{folders[0]}/report.html" in [one.path for one in client.list_artifacts(run.id, folders[0])]


def test_one_seed_gives_no_interval_and_no_verdict(lab):
    report = lab.publish(lab.run(lab.study({"a": None, "b": None}, seeds=[7]), {"a": [3.0], "b": [2.0]}))
    assert "b against a is inconclusive (test/loss -1.000): one seed shows no spread;" in report.text
    (record,) = report.records("comparisons")
    assert (record["ci_low"], record["p"], report.records("arms")[0]["sd"]) == ("", "", "")


def test_a_metric_to_maximize(lab):
    study = lab.run(lab.study({"a": None, "b": None}), {"a": [4.0, 4.1, 4.05], "b": [2.0, 2.02, 2.01]})
    report = lab.publish(study, metric="test/accuracy", direction="maximize")
    assert "b is better than a (test/accuracy +0.25" in report.text
    assert "higher is better" in report.text
    assert "right favours the first arm" in report.read("figures/forest.svg")


def test_failed_and_unfinished_runs_are_shown_and_give_no_verdict(lab):
    outcomes = {
        "base": [3.0, 3.1, 3.2],
        "unstable": [2.0, Ending.DIVERGED, 2.21],
        "broken": [Ending.CRASHED] * 3,
        "slow": [2.5, Ending.STOPPED, None],
        "waiting": [None] * 3,
    }
    study = lab.run(lab.study(dict.fromkeys(outcomes)), outcomes)
    report = lab.publish(study)
    assert "The study is unfinished: 10 of 15 final runs have ended. No arm is shown to be better" in report.text
    assert "$^{3}$ slow has finished 1 of 3 seeds" in report.read("tables/comparisons.tex")
    assert "- unstable seed 1: diverged: train/loss is nan at step 7" in report.text
    assert "- broken seeds 0, 1, 2: crashed: <oom>" in report.text
    assert "slow has finished 1 of 3 seeds" in report.text
    assert "crashed: &lt;oom&gt;" in report.read("report.html")
    assert "unstable (2 of 3 seeds)" in report.read("figures/loss.svg")
    for figure in ("forest", "deciles"):
        assert all(text in report.read(f"figures/{figure}.svg") for text in ("base (2 of 3 seeds)", "no interval"))
    assert {(one["verdict"], one["ci_low"]) for one in report.records("comparisons")} == {("inconclusive", "")}
    results = gather(study, lab.store)
    assert {part.reach for part in series.decile_differences(results, results.comparisons[0])} == {None}


def test_a_later_report_drops_files_that_no_longer_apply(lab):
    study = lab.run(lab.study({"a": {}}, seeds=[0]), {"a": [Ending.CRASHED]})
    report = lab.publish(study)
    assert "a has no finished run" in report.text
    assert (report.figures, len(report.records("failures"))) == (set(), 1)
    lab.publish(lab.run(study, {"a": [3.0]}))
    assert not list(report.folder.glob("tables/failures.*"))


def test_a_study_that_failed_in_tuning(lab):
    space = {
        "model.optim.betas": {"choices": [[0.9, 0.95], [0.8, 0.99]]},
        "model.optim.warmup": {"low": 0, "high": 0.2},
    }
    study = lab.study({"a": None, "b": None}, tune={"trials": 2, "space": space})
    tried = [dict(zip(space, values, strict=True)) for values in [([0.9, 0.95], 0.05), ([0.8, 0.99], 0.15)]]
    trials = {"a": [(tried[0], 3.0), (tried[1], None)], "b": [(one, Ending.DIVERGED) for one in tried]}
    report = lab.publish(lab.run(study, {}, trials))
    assert "b seeds 0, 1, 2: not run: no tuning trial gave a value" in report.text
    assert [name.split("-")[0] for name in report.figures] == ["tuning", "tuning"]


def test_25_arms(lab):
    outcomes = {f"arm-{n}": [3 - n / 50 + seed * (1 + n % 3) / 500 for seed in range(3)] for n in range(25)}
    report = lab.publish(lab.run(lab.study(dict.fromkeys(outcomes)), outcomes))
    assert len(report.records("comparisons")) == 24
    assert all(f">{name}<" in report.read("figures/loss.svg") for name in outcomes)
    assert len(" ".join(report.text.splitlines()[2:4])) < 500
    assert len(report.text.splitlines()) < 2 * 25 + 20


def test_a_store_that_refuses_the_files_costs_only_the_artifacts(lab, monkeypatch):
    def refuse(*_):
        raise PermissionError("https://me:secret@mlflow.invalid is read-only")

    warnings = []
    monkeypatch.setattr(Store, "log_folder", refuse)
    monkeypatch.setattr("lit_tidegsa.util.console.log.warning", warnings.append)
    report = lab.publish(lab.run(lab.study({"a": {}}, seeds=[0]), {"a": [Ending.CRASHED]}))
    assert (report.folder / "report.html").exists()
    assert warnings == ["the report is not in MLflow: https://***@mlflow.invalid is read-only"]


def test_a_study_with_no_runs_is_told_to_sweep(lab):
    with pytest.raises(UserError, match="Run `tidegsa sweep` first"):
        publish([lab.study({"a": {}})])
