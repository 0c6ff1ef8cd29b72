"""What earlier releases stored must open whole. An archive in fixtures/ is never made again; a new format adds one."""

import json
import shutil
import tarfile
from pathlib import Path

import optuna
import pytest
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage

import lit_tidegsa
from lit_tidegsa.train.config import RunConfig

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=["format-1.tar.xz"])
def stored(request, project):
    """A folder in which a tuned study of a model with every part has run. Returns that arm as it was reported then."""
    shutil.rmtree("mlruns")
    with tarfile.open(FIXTURES / request.param) as archive:
        for member in archive:
            if member.isfile():
                Path(member.name).parent.mkdir(parents=True, exist_ok=True)
                Path(member.name).write_bytes(archive.extractfile(member).read())
    return json.loads(Path("report.json").read_text())["arms"]["every-part"]


def test_the_study_still_reports_and_has_nothing_left_to_run(project, stored):
    now = project("report", "study.yaml", "--json").json["arms"]["every-part"]
    assert {key: now[key] for key in stored} == stored
    assert "2 of 2 runs are done" in project("sweep", "study.yaml").err
    artifacts = project.client.list_artifacts(stored["run_ids"]["0"])
    assert {file.path for file in artifacts} == {"config.yaml", "tokenizer.json"}

    storage = JournalStorage(JournalFileBackend("mlruns/optuna.journal"))
    studies = [optuna.load_study(study_name=name, storage=storage) for name in optuna.get_all_study_names(storage)]
    assert [len(study.trials) for study in studies] == [1, 1] and studies[1].best_value == stored["mean"]


def test_the_checkpoint_still_loads_scores_and_resumes(project, stored):
    (path,) = Path("mlruns").rglob("*.ckpt")
    assert lit_tidegsa.load(path)(torch.tensor([[1, 2, 3]])).shape == (1, 3, 270)
    assert project("test", "--ckpt_path", path).code == 0
    assert project.runs("stored")[-1].metrics["test/loss"] == pytest.approx(stored["mean"], abs=1e-5)
    assert project("fit", "--ckpt_path", path, "--trainer.max_steps=8").code == 0
    assert project.runs("stored")[-1].metrics["test/loss"] < stored["mean"]


def test_no_key_has_gone_and_no_default_has_changed(stored):
    """A run's key leaves out the settings at their defaults, so a new default would mix old runs with new ones."""
    then, now = json.loads(Path("defaults.json").read_text()), RunConfig().flat()
    assert {key: now[key] for key in then} == then
