"""The one module that talks to MLflow: a SQLite store under `./mlruns`, or the server in `MLFLOW_TRACKING_URI`."""

import contextlib
import enum
import json
import logging
import os
import re
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast
from urllib.parse import quote, unquote, urlsplit

import filelock
import requests

from lit_tidegsa.tracking import bulk
from lit_tidegsa.tracking.failures import InvalidValue, explained
from lit_tidegsa.tracking.stopping import BoundedClient
from lit_tidegsa.tracking.tags import (
    CAUSE_TAG,
    ENDED_TAG,
    FORMAT_TAG,
    STUDY_KEY_TAG,
)
from lit_tidegsa.util.errors import StoreRefusal, UserError
from lit_tidegsa.util.redaction import redacted, without_secrets

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # The default takes minutes to report a wrong address.
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

from mlflow import MlflowClient, entities
from mlflow.exceptions import MlflowException

logging.getLogger("mlflow").setLevel(logging.WARNING)

FORMAT = 2


class Ending(enum.StrEnum):
    """How a run ended. MLflow's own status cannot tell these apart."""

    COMPLETED = "completed"
    EARLY = "ended-early"
    DIVERGED = "diverged"
    PRUNED = "pruned"
    STOPPED = "stopped"
    CRASHED = "crashed"


_STATUS = {Ending.COMPLETED: "FINISHED", Ending.EARLY: "FINISHED", Ending.PRUNED: "KILLED", Ending.STOPPED: "KILLED"}


class Row(NamedTuple):
    key: str
    value: float
    milliseconds: int
    step: int


@dataclass(frozen=True)
class Run:
    id: str
    experiment_id: str
    tags: dict[str, str]
    params: dict[str, str]
    metrics: dict[str, float]
    """Each metric's value at its last step."""

    @property
    def format(self) -> int:
        return int(self.tags.get(FORMAT_TAG, FORMAT))

    @property
    def ending(self) -> Ending | None:
        """How the run ended. It is None while the run goes on, and after a kill that left no time to record it."""
        return Ending(self.tags[ENDED_TAG]) if self.tags.get(ENDED_TAG) in list(Ending) else None


def runs_folder() -> Path:
    return Path.cwd() / "mlruns"


def named_lock(name: str) -> filelock.BaseFileLock:
    """A lock among the processes that share `./mlruns`. The system frees it when its holder dies."""
    return filelock.FileLock(runs_folder() / "locks" / f"{name}.lock")


def run_folder(run_id: str) -> Path:
    """Where a run keeps its checkpoint and the metrics that MLflow does not have yet."""
    return runs_folder() / "checkpoints" / run_id


def last_checkpoint(run_id: str) -> Path:
    return run_folder(run_id) / "last.ckpt"


def uses_server() -> bool:
    """Whether the store is reached over a network, and so may be down for a while."""
    return urlsplit(os.environ.get("MLFLOW_TRACKING_URI", "")).scheme not in ("", "file", "sqlite")


def store_exists() -> bool:
    return bool(os.environ.get("MLFLOW_TRACKING_URI")) or (runs_folder() / "mlflow.db").exists()


class Store:
    """Reads and writes runs. Opening the local store makes it if need be, and repairs its paths if it has moved."""

    def __init__(self) -> None:
        self.root = runs_folder()
        self.root.mkdir(exist_ok=True)
        database = self.root / "mlflow.db"
        self.uri = os.environ.get("MLFLOW_TRACKING_URI") or _sqlite_uri(database)
        self.is_server = urlsplit(self.uri).scheme.startswith(("http", "databricks"))
        self._database = database if self.uri == _sqlite_uri(database) else None
        with named_lock("store"), self._explained():
            if self._database:
                if not database.exists():
                    _create(database)
                _relocate(database, (self.root / "artifacts").as_uri())
            client = MlflowClient(self.uri)
        self._client = cast(MlflowClient, BoundedClient(client, self.address)) if uses_server() else client

    def find_experiment(self, name: str) -> tuple[str, dict[str, str]] | None:
        """Returns the experiment's id and tags, or None if there is none of this name."""
        with self._explained():
            found = self._client.get_experiment_by_name(name)
        if found is not None and found.lifecycle_stage == "deleted":
            raise UserError(
                f"the MLflow experiment {name!r} was deleted, and MLflow keeps its name taken. Choose another name, "
                f"or run `mlflow experiments restore -x {found.experiment_id}` with MLFLOW_TRACKING_URI={self.address}"
            )
        return None if found is None else (found.experiment_id, found.tags)

    def experiment(self, name: str) -> str:
        """The id of an experiment, which is made if need be."""
        with named_lock("store"), self._explained():
            if self.find_experiment(name) is None:
                location = None if self.is_server else (self.root / "artifacts").as_uri()
                # Without this kind, the UI opens on its pages for LLM traces.
                tags = {"mlflow.experimentKind": "custom_model_development"}
                try:
                    return self._client.create_experiment(name, location, tags)
                except MlflowException as error:
                    if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another machine was quicker.
                        raise
            found = self.find_experiment(name)
            assert found is not None
            return found[0]

    def tag_experiment(self, experiment_id: str, key: str, value: str) -> None:
        with self._explained():
            self._client.set_experiment_tag(experiment_id, key, value)

    def new_run(self, experiment_id: str, name: str, tags: Mapping[str, str]) -> str:
        with self._explained():
            tags = {FORMAT_TAG: str(FORMAT), **tags}
            return self._client.create_run(experiment_id, tags=tags, run_name=name[:250]).info.run_id

    def new_folder_run(self, experiment_id: str, name: str, tags: Mapping[str, str]) -> str:
        """Makes a run that trains nothing, and only holds other runs or files."""
        run_id = self.new_run(experiment_id, name, tags)
        with self._explained():
            self._client.set_terminated(run_id)
        return run_id

    def run(self, run_id: str) -> Run | None:
        """Returns the run, or None if it is not in this store or was deleted."""
        with self._explained():
            try:
                found = self._client.get_run(run_id)
            except MlflowException as error:
                if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                    return None
                raise
        return None if found.info.lifecycle_stage == "deleted" else _run(found)

    def runs(self, experiment_id: str, key: str | None = None, tag: str = STUDY_KEY_TAG) -> list[Run]:
        """Returns an experiment's runs, oldest first. Given a `key` of hex digits, only those whose `tag` is that."""
        where = f"tags.`{tag}` = '{key}'" if key else ""
        with self._explained():
            if self._database and not key:
                stored = bulk.read_runs(self._database, experiment_id)
                return [_readable(Run(run_id, experiment_id, *data)) for run_id, data in stored.items()]
            found = _all_pages(self._client.search_runs, [experiment_id], where, order_by=["start_time ASC"])
            return list(map(_run, found))

    def runs_elsewhere(self, experiment_id: str, params: Mapping[str, str]) -> list[Run]:
        """Returns the runs of all other experiments that have these params, oldest first. No value may hold a quote."""
        where = " and ".join(f"params.`{key}` = '{value}'" for key, value in params.items())
        with self._explained():
            others = [one.experiment_id for one in _all_pages(self._client.search_experiments)]
            others = [one for one in others if one != experiment_id]
            found = _all_pages(self._client.search_runs, others, where, order_by=["start_time ASC"]) if others else []
        readable = [one for one in found if int(one.data.tags.get(FORMAT_TAG, FORMAT)) <= FORMAT]
        return list(map(_run, readable))

    def copy_record(self, run: Run, to_id: str) -> None:
        """Gives another run the metrics at every step, the inputs and the artifacts of this one."""
        with self._explained(), tempfile.TemporaryDirectory() as folder:
            metrics = [one for key in run.metrics for one in self._client.get_metric_history(run.id, key)]
            self._client.log_batch(to_id, [entities.Metric(x.key, x.value, x.timestamp, x.step) for x in metrics])
            if inputs := self._client.get_run(run.id).inputs:
                self._client.log_inputs(to_id, inputs.dataset_inputs)
            # A team's artifacts may be on a disk that this machine lacks. They are no part of the result.
            with contextlib.suppress(MlflowException, OSError):
                self._client.log_artifacts(to_id, self._client.download_artifacts(run.id, "", folder))

    def log_dataset(self, run_id: str, source: str, fingerprint: str) -> None:
        """Records the training data as the run's input, which MLflow shows in its Dataset column."""
        name = redacted(source)[-500:]
        dataset = entities.Dataset(name, fingerprint[:36], "local", json.dumps({"uri": name}))
        context = entities.InputTag("mlflow.data.context", "training")
        with self._explained():
            self._client.log_inputs(run_id, [entities.DatasetInput(dataset, [context])])

    def delete(self, run_id: str) -> None:
        with self._explained():
            self._client.delete_run(run_id)

    def history(self, run_id: str, key: str) -> dict[int, float]:
        """A metric's values by step, in order. Of two at one step, the later counts, as in `Run.metrics`."""
        with self._explained():
            found = self._client.get_metric_history(run_id, key)
        return {one.step: one.value for one in sorted(found, key=lambda one: (one.step, one.timestamp))}

    def histories(self, run_ids: Sequence[str], key: str) -> dict[str, dict[int, float]]:
        """Each run's `history`."""
        if self._database:
            with self._explained():
                return bulk.read_histories(self._database, run_ids, key)
        return {run_id: self.history(run_id, key) for run_id in run_ids}

    def log(self, run_id: str, params: Mapping[str, Any] | None = None, tags: Mapping[str, str] | None = None) -> None:
        named = [entities.Param(clean_key(key), param_text(value)) for key, value in (params or {}).items()]
        labels = [entities.RunTag(clean_key(key), param_text(value)[:5000]) for key, value in (tags or {}).items()]
        with self._explained():
            self._client.log_batch(run_id, params=named, tags=labels)

    def log_rows(self, run_id: str, rows: Sequence[Row]) -> None:
        """Logs all the rows or none. `InvalidValue` means that the fault is in a row, and not with the run."""
        try:
            with self._explained():
                self._client.log_batch(run_id, metrics=[entities.Metric(*row) for row in rows])
        except InvalidValue:
            if self.run(run_id) is None:
                raise StoreRefusal(
                    f"the MLflow run {run_id} was deleted. `mlflow runs restore --run-id {run_id}` with "
                    f"MLFLOW_TRACKING_URI={self.address} brings it back"
                ) from None
            raise

    def log_scores(self, run_id: str, scores: Mapping[str, float], step: int) -> dict[str, float]:
        """Makes these the run's values at `step`, and returns the different ones that they replace.

        MLflow cannot delete a value. It takes the one with the latest time, and clocks differ between machines.
        """
        rows: list[Row] = []
        replaced: dict[str, float] = {}
        with self._explained():
            known = self._client.get_run(run_id).data.metrics
            for key, value in scores.items():
                history = self._client.get_metric_history(run_id, key) if key in known else []
                last = max((one for one in history if one.step == step), key=lambda one: one.timestamp, default=None)
                if last is None or last.value != value:
                    rows.append(Row(key, value, max(time.time_ns() // 10**6, last.timestamp + 1 if last else 0), step))
                    replaced |= {key: last.value} if last else {}
            self.log_rows(run_id, rows)
        return replaced

    def log_text(self, run_id: str, name: str, text: str) -> None:
        with self._explained():
            self._client.log_text(run_id, text, name)

    def log_folder(self, run_id: str, folder: Path) -> None:
        self._client.log_artifacts(run_id, str(folder))

    def begin(self, run_id: str) -> None:
        self.log(run_id, tags={ENDED_TAG: "not-yet", CAUSE_TAG: ""})
        with self._explained():
            self._client.update_run(run_id, status="RUNNING")

    def end(self, run_id: str, ending: Ending, cause: str = "") -> None:
        with self._explained():
            self._client.set_terminated(run_id, _STATUS.get(ending, "FAILED"))
        self.log(run_id, tags={ENDED_TAG: ending.value, CAUSE_TAG: cause})

    @property
    def address(self) -> str:
        """The store's URI with any secret masked."""
        return without_secrets(self.uri)

    def serve(self, port: int) -> NoReturn:
        """Replaces this process with the MLflow UI for this store, on 127.0.0.1."""
        # The server's Python warnings are about its own dependencies.
        environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PYTHONWARNINGS": "ignore"}
        environment |= {"MLFLOW_REGISTRY_STORE_URI": self.uri, **os.environ}
        environment["MLFLOW_BACKEND_STORE_URI"] = self.uri  # On the command line, other users could read a password.
        command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
        command += ["--workers", "1", "--uvicorn-opts", "--log-level warning", "--no-serve-artifacts"]
        command += ["--default-artifact-root", (self.root / "artifacts").as_uri()]
        os.execve(sys.executable, command, environment)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns the errors of MLflow and SQLite into ours, which name the store and hold no secret."""
        try:
            yield
        except (MlflowException, sqlite3.Error, requests.RequestException) as error:
            raise explained(error, self.address) from None


def clean_key(key: str) -> str:
    """Replaces the characters that MLflow refuses in the name of a metric, param or tag."""
    return re.sub(r"[^\w\-./: ]", "_", key)[:250]


def param_text(value: Any) -> str:
    return (redacted(value) if isinstance(value, str) else json.dumps(redacted(value)))[:6000]


def _all_pages(search: Callable[..., Any], *arguments: Any, **options: Any) -> list[Any]:
    found = list(page := search(*arguments, **options))
    while page.token:
        found += (page := search(*arguments, page_token=page.token, **options))
    return found


def _run(run: entities.Run) -> Run:
    return _readable(Run(run.info.run_id, run.info.experiment_id, run.data.tags, run.data.params, run.data.metrics))


def _readable(run: Run) -> Run:
    if run.format > FORMAT:
        raise UserError(f"the MLflow run {run.id} was written by a later release of lit_tidegsa; upgrade it")
    return run


def _sqlite_uri(path: Path) -> str:
    return "sqlite:///" + re.sub("[%?#]", lambda match: quote(match[0]), str(path))


def _create(database: Path) -> None:
    """Makes the database under another name and renames it, so that a kill meanwhile leaves no broken store."""
    partial = database.with_name(f"mlflow.db.{os.getpid()}.partial")
    for stale in database.parent.glob("mlflow.db.*.partial*"):
        stale.unlink()
    MlflowClient(_sqlite_uri(partial))
    partial.rename(database)


def _relocate(database: Path, artifacts: str) -> None:
    """Repairs MLflow's absolute artifact paths after a move: those in any `mlruns/artifacts` now point at this one."""
    with contextlib.closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        for (old,) in connection.execute("SELECT DISTINCT artifact_location FROM experiments").fetchall():
            if old != artifacts and old.startswith("file:") and unquote(old).endswith("/mlruns/artifacts"):
                connection.execute(
                    "UPDATE runs SET artifact_uri = :new || '/' || run_uuid || '/artifacts' WHERE experiment_id IN "
                    "(SELECT experiment_id FROM experiments WHERE artifact_location = :old)",
                    {"old": old, "new": artifacts},
                )
                connection.execute(
                    "UPDATE experiments SET artifact_location = ? WHERE artifact_location = ?", (artifacts, old)
                )
