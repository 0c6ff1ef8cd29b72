"""Studies whose runs are written straight into a real MLflow store, with values that the tests choose."""

import contextlib
import csv
import io
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from lit_tidegsa.study.jobs import Jobs, data_tag
from lit_tidegsa.study.plan import make_plan
from lit_tidegsa.study.report.publish import publish
from lit_tidegsa.study.results import gather
from lit_tidegsa.study.spec import read_study
from lit_tidegsa.tracking.store import Ending, Row, Store
from lit_tidegsa.tracking.tags import GROUP_TAG, ROLE_TAG, SEEDS_TAG, STUDY_KEY_TAG, TUNED_TAG

SHARED = {
    "model.arch.d_model": 16,
    "model.arch.n_layers": 1,
    "model.arch.n_heads": 2,
    "data.tokenizer": "bytes",
    "data.seq_len": 32,
    "data.batch_size": 4,
    "trainer.max_steps": 40,
}


@dataclass
class Report:
    text: str
    folder: Path

    def read(self, name):
        return (self.folder / name).read_text(encoding="utf-8")

    def records(self, table):
        with (self.folder / "tables" / f"{table}.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    @property
    def figures(self):
        return {path.stem for path in self.folder.glob("figures/*.svg")}


class Lab:
    """A folder with a store."""

    def __init__(self, folder):
        self.folder, self.store, self.count = folder, Store(), 0

    def study(self, arms, **spec):
        """An arm given as None gets a learning rate of its own, so that it shares no run and no cost differs."""
        self.count += 1
        arms = {
            name: {"set": {"model.optim.lr": 1e-3 * (1 + index)}} if arm is None else arm
            for index, (name, arm) in enumerate(arms.items())
        }
        path = self.folder / f"study-{self.count}.yaml"
        path.write_text(
            yaml.safe_dump({"set": SHARED, "arms": arms, "tune": False, **spec}, sort_keys=False), encoding="utf-8"
        )
        return read_study(path)

    def run(self, study, outcomes, trials=None, params=None):
        """`outcomes` lists each arm's seeds, and `trials` its (settings, outcome) pairs.

        An outcome is a final loss, an `Ending`, or None for a run that has not started. `params` is by arm.
        """
        plan, experiment = make_plan(study), self.store.experiment(study.spec.name)
        tags = {data_tag(arm.config.data) for arm in plan.arms.values()}
        for tag in tags:
            self.store.tag_experiment(experiment, tag, json.dumps({"fingerprint": "f00d", "vocab_size": 257}))
        jobs = Jobs(plan, dict.fromkeys(tags, "f00d"), [])
        for name, pairs in (trials or {}).items():
            for job, (tuned, outcome) in zip(jobs.tuning(plan.arms[name]), pairs, strict=True):
                if outcome is not None:
                    self._record(study, experiment, job, tuned, outcome, {})
        jobs.update(self.store.runs(experiment))
        for name, by_seed in outcomes.items():
            for job, outcome in zip(jobs.final(plan.arms[name]), by_seed, strict=True):
                if outcome is not None:
                    self._record(study, experiment, job, job.tuned, outcome, (params or {}).get(name, {}))
        return study

    def results(self, arms, outcomes, params=None, **spec):
        return gather(self.run(self.study(arms, **spec), outcomes, params=params), self.store)

    def publish(self, study, **options):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            publish([study], **options)
        (page,) = [line for line in output.getvalue().splitlines() if line.endswith("report.html")]
        return Report(output.getvalue(), Path(page).parent)

    def _record(self, study, experiment, job, tuned, outcome, params):
        tags = {ROLE_TAG: "final" if job.trial is None else "tuning", STUDY_KEY_TAG: job.key}
        tags |= {"seed": str(job.seed)}
        tags |= {GROUP_TAG: job.group, TUNED_TAG: json.dumps(tuned), SEEDS_TAG: json.dumps(sorted(study.spec.seeds))}
        run_id = self.store.new_run(experiment, job.name, tags | ({"size": study.size} if study.size else {}))
        if params:
            self.store.log(run_id, params)
        if isinstance(outcome, Ending):
            self.store.end(run_id, outcome, "train/loss is nan at step 7" if outcome == Ending.DIVERGED else "<oom>")
            return
        last, rows = job.arm.config.trainer.max_steps, []
        for step in range(last // 4, last + 1, last // 4):
            logged = {"val/loss": outcome + last / step - 1, "train/loss": outcome + (last / step) ** 0.25}
            logged["train/seconds"] = step * (1 + job.seed) / 10
            rows += [Row(key, value, 0, step) for key, value in logged.items()]
        scores = {"test/loss": outcome, "test/accuracy": 1 / outcome, "train/flops": outcome * 1e13}
        scores |= {f"test/loss_decile_{decile}": outcome * (10 - decile) for decile in range(10)}
        self.store.log_rows(run_id, rows + [Row(key, value, 0, last) for key, value in scores.items()])
        self.store.end(run_id, Ending.COMPLETED)


@contextlib.contextmanager
def _inside(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name in ("MLFLOW_TRACKING_URI", "FORCE_COLOR", "TTY_COMPATIBLE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def shared_lab(tmp_path_factory, empty_store):
    folder = tmp_path_factory.mktemp("reports")
    (folder / "mlruns").mkdir()
    shutil.copy(empty_store, folder / "mlruns")
    with _inside(folder):
        return Lab(folder)


@pytest.fixture
def lab(shared_lab):
    with _inside(shared_lab.folder):
        yield shared_lab


@dataclass
class Known:
    study: object
    losses: dict
    report: Report


@pytest.fixture(scope="session")
def known(shared_lab):
    """A tuned study with two sizes run and a third not, in which every verdict occurs. It is published once."""
    losses = {
        "dense": [3.512, 3.498, 3.531, 3.505],
        "tide": [3.301, 3.296, 3.311, 3.310],
        "wide": [3.495, 3.410, 3.552, 3.447],
        "normed": [3.514, 3.497, 3.534, 3.504],
    }
    arms = {
        "dense": {},
        "tide": {"set": {"model.arch.tide.banks": 2}},
        "wide": {"match": {"arm": "tide", "equal": "params", "vary": "model.arch.mlp_hidden"}},
        "normed": {"set": {"model.arch.embedding_norm": False}},
    }
    tune = {"trials": 3, "space": {"model.optim.lr": {"low": 1e-3, "high": 1e-1, "log": True}}}
    sizes = {"short": {}, "long": {"trainer.max_steps": 80, "tune": None, "seeds": [0, 1]}}
    sizes["paper"] = {"data.tokenizer": "a-file-that-is-not-here/tokenizer.json"}
    tried = {10**-2.5: 3.7, 10**-1.5: 3.6, 0.08: 3.9}
    trials = {name: [({"model.optim.lr": lr}, loss) for lr, loss in tried.items()] for name in arms}
    trials["wide"][2] = ({"model.optim.lr": 0.08}, Ending.DIVERGED)
    trials["tide"][2] = ({"model.optim.lr": 0.08}, Ending.PRUNED)
    with _inside(shared_lab.folder):
        study = shared_lab.study(arms, name="known", seeds=[0, 1, 2, 3], margin=0.02, tune=tune, sizes=sizes)
        shared_lab.run(study, losses, trials)
        shared_lab.run(read_study(study.path, "long"), {"dense": [3.1, 3.2], "tide": [3.0, 3.05]})
        return Known(study, losses, shared_lab.publish(study))


@pytest.fixture(scope="session")
def hostile(shared_lab):
    """A published study whose names mean something to every format. Its `losses` are by those names."""
    names = [
        "_first & 50% #1",
        "<script>console.error('run')</script>",
        r"$\frac{$ ~^ \input{x}",
        "=1+1",
        "[bold]a|b[/red] *c* :smile:",
        "two\nlines \x1b[2J",
    ]
    losses = {name: [3 - 0.1 * place + 0.01 * seed * place for seed in range(2)] for place, name in enumerate(names)}
    with _inside(shared_lab.folder):
        study = shared_lab.study(dict.fromkeys(names), name="../../<i>up</i>: a\\b?", seeds=[0, 1])
        return Known(study, losses, shared_lab.publish(shared_lab.run(study, losses)))
