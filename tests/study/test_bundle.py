"""Results outside the tool: DataFrames, and a bundle that gives the verdicts with nothing else at hand."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import lit_tidegsa
from lit_tidegsa.config.arguments import read_settings
from lit_tidegsa.tracking.store import Ending

THETA, LR = "model.arch.rope_theta", "model.optim.lr"


def loss(config):
    arch, seed = config.model.arch, config.seed_everything
    if (arch.rope_theta, seed) == (3, 1):
        return Ending.DIVERGED
    return 3 - (arch.rope_theta == 2) * (0.5 + seed % 3 / 100) + abs(config.model.optim.lr - 0.01)


@pytest.fixture
def swept(project, study, made_up, monkeypatch):
    """A tuned study with a part of the user's, a diverged seed, and an arm that was dropped after its results."""
    monkeypatch.syspath_prepend(project.folder)
    project.write(
        "bundled_part.py", "from lit_tidegsa.nn.mixers.attention import Attention\nclass Mine(Attention): ..."
    )
    arms = {"dense": {}, "=mine": {"set": {"model.arch.mixers": ["bundled_part.Mine"], THETA: 2}}}
    arms["wild"] = {"set": {THETA: 3}}
    space = {LR: {"choices": [0.01]}, "model.optim.weight_decay": {"choices": [0.3]}}
    shared = {"seeds": [0, 1, 2], "set": {"model.recipe": "classic"}, "tune": {"widen": 0, "space": space}}
    made_up(loss, arms=arms | {"gone": {"set": {THETA: 4}}}, **shared)
    study.write(arms=arms, **shared)
    yield project("report", "study.yaml", "--json").json
    sys.modules.pop("bundled_part", None)


def test_results_and_a_bundle_hold_the_reports_numbers_and_need_nothing_else(project, swept, tmp_path, monkeypatch):
    found = lit_tidegsa.results("study.yaml")
    assert found.runs.groupby("arm")["test/loss"].mean().to_dict() == pytest.approx(
        {name: arm["mean"] for name, arm in swept["arms"].items()}
    )
    assert found.runs.query("ended != 'completed'")[["arm", "seed"]].values.tolist() == [["wild", 1]]
    curve = found.curves.query("arm == '=mine' and seed == 1 and metric == 'val/loss'")
    assert curve[["step", "tokens", "value"]].values.tolist() == [[4, 480, 3.49], [8, 960, 2.49]]
    assert found.trials[["arm", LR, "best"]].values.tolist() == [[name, 0.01, True] for name in swept["arms"]]
    assert found.comparisons["diff"].tolist() == [one["diff"] for one in swept["comparisons"]]
    assert found.effects.empty and "verdict" in found.effects

    folder = tmp_path / "for review" / "bundle"
    assert project("bundle", "study.yaml", folder).code == 0
    assert "is not an empty folder" in project.refused("bundle", "study.yaml", folder)
    assert "class Mine" in (folder / "parts/bundled_part.py").read_text()
    assert json.loads((folder / "report/report.json").read_text()) == swept
    for path in folder.glob("configs/*.yaml"):
        optim = read_settings(["--config", str(path)]).config().model.optim
        assert (optim.lr, optim.table_weight_decay) == (0.01, 0.3)  # Classic tables follow the tuned weight decay.

    monkeypatch.chdir(folder.parent)
    shutil.rmtree(project.folder)
    del sys.modules["bundled_part"]
    assert project("report", "bundle", "--json").json == swept
    assert swept["comparisons"][0]["exploratory_because"] == "gone was dropped after the results"
    assert "=mine is better than dense" in project("report", "bundle").out
    assert [path.name for path in Path.cwd().iterdir()] == ["bundle"] and "bundled_part" not in sys.modules
    assert lit_tidegsa.results("bundle").curves.equals(found.curves)

    # The verdicts come from the seeds' numbers, and not from the stored report.
    scores = folder / "scores.csv"
    scores.write_text(scores.read_text().replace("test/loss,2.49", "test/loss,4.49"))
    assert project("report", "bundle", "--json").json["comparisons"][0]["verdict"] == "inconclusive"
    for damage, words in [(lambda: scores.write_text("a,b\n1,2"), "cannot be read"), (scores.unlink, "is incomplete")]:
        damage()
        outcome = project("report", "bundle")
        assert outcome.code == 2 and words in outcome.err
    assert "no bundle.json" in project("report", ".").err


def test_a_study_with_no_runs_leaves_no_folder(project, study):
    assert "sweep` first" in project.refused("bundle", study.write(), "out") and not Path("out").exists()
