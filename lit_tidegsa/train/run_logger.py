"""The Lightning logger that chooses a command's MLflow run, and writes its settings and metrics there."""

import os
import uuid
from collections.abc import Mapping
from typing import Any

import filelock
from lightning.pytorch.loggers import Logger

from lit_tidegsa.config.identity import deciding_settings
from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.data.corpus import Corpus
from lit_tidegsa.formats.checkpoint import Checkpoint
from lit_tidegsa.tracking.outage import patiently
from lit_tidegsa.tracking.spool import Spool, last_logged_step
from lit_tidegsa.tracking.store import Ending, Run, Store, clean_key, named_lock, param_text, runs_folder
from lit_tidegsa.tracking.tags import COMMAND_TAG, ORIGIN_STEP_TAG, ORIGIN_TAG, SETTINGS_TAG, STUDY_KEY_TAG
from lit_tidegsa.train.resume.conflicts import changes
from lit_tidegsa.train.resume.last_run import CHANGED_AT, LastRun
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import StoreError, StoreRefusal, UserError
from lit_tidegsa.util.processes import RUN_VARIABLE, StopRequest
from lit_tidegsa.util.redaction import redacted, without_secrets
from lit_tidegsa.util.yaml_io import dump_yaml


class RunLogger(Logger):
    """Logs to one MLflow run. It drops what it is given until `open` is called, which only rank 0 does."""

    def __init__(self, stop: StopRequest, last_run: LastRun) -> None:
        super().__init__()
        self.stop, self.last_run = stop, last_run
        self.run_id = uuid.uuid4().hex
        self._spool: Spool | None = None
        self._lock: filelock.BaseFileLock | None = None

    @property
    def save_dir(self) -> str:
        return str(runs_folder())

    @property
    def name(self) -> str:
        return "checkpoints"

    @property
    def version(self) -> str:
        return self.run_id

    @property
    def is_refused(self) -> bool:
        """Whether MLflow has refused to take more of this run."""
        return self._spool is not None and self._spool.is_refused

    def open(
        self,
        command: str,
        config: RunConfig,
        corpus: Corpus,
        checkpoint: Checkpoint | None,
        costs: Mapping[str, float],
        tags: Mapping[str, str],
    ) -> None:
        config = RunConfig.from_dict(redacted(config.to_dict()))  # As a checkpoint has it, so that the two compare.
        store, by_sweep = Store(), os.environ.get(RUN_VARIABLE)
        run = patiently(lambda: store.run(by_sweep), self.stop) if by_sweep else self.last_run.run
        if command == "fit" and not (by_sweep or run):
            run = _run_to_continue(store, config, checkpoint)
        found_by = {SETTINGS_TAG: self.last_run.key} if command == "fit" and not by_sweep else {}
        if run is None:
            origin = {ORIGIN_TAG: checkpoint.run_id, ORIGIN_STEP_TAG: str(checkpoint.step)} if checkpoint else {}
            name = config.mlflow.run_name or _name(command, config)
            self.run_id = store.new_run(store.experiment(config.mlflow.experiment), name, origin | found_by)
        else:
            self.run_id = run.id
        self._lock = named_lock(self.run_id)
        try:
            self._lock.acquire(timeout=5)
        except filelock.Timeout:
            raise UserError(f"another process is training run {self.run_id}; wait for it, or stop it") from None

        params = config.flat() | {f"cost.{name}": value for name, value in costs.items()}
        params |= {"data.fingerprint": corpus.fingerprint, "data.tokenizer_fingerprint": corpus.tokenizer_fingerprint}
        params |= {f"data.{split}_tokens": count for split, count in corpus.tokens.items()}
        params |= {f"data.{split}_overlap": share for split, share in corpus.overlap.items()}
        if run and checkpoint and changes(checkpoint, config):
            params[CHANGED_AT] = checkpoint.step
        tags = _with_earlier(tags, run) | found_by | {COMMAND_TAG: command}

        def begin() -> None:
            store.begin(self.run_id)
            self._spool = self._spool or Spool(store, self.run_id)
            store.log(self.run_id, _new_params(params, run), tags)
            store.log_dataset(self.run_id, config.data.source, corpus.fingerprint)
            store.log_text(self.run_id, "config.yaml", dump_yaml(config.to_dict()))
            if definition := corpus.tokenizer_definition:
                store.log_text(self.run_id, "tokenizer.json", definition)

        patiently(begin, self.stop)
        log.info(f"MLflow run {self.run_id} in {store.address}")

    def add_to_tag(self, key: str, value: str) -> None:
        if self._spool is not None:
            store = self._spool.store
            store.log(self.run_id, {}, _with_earlier({key: value}, store.run(self.run_id)))

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._spool is not None:
            self._spool.add(metrics, step or 0)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """`open` records the whole config, of which Lightning would pass a part."""

    def close(self, ending: Ending, cause: str = "") -> bool:
        """Records how the run ended. Returns False if MLflow is out of reach or refuses, and so lacks some of it."""
        spool, self._spool = self._spool, None
        try:
            if spool is not None:
                patiently(spool.close, self.stop)
                patiently(lambda: spool.store.end(self.run_id, ending, without_secrets(cause)), self.stop)
        except (StoreError, StoreRefusal) as error:
            log.error(f"{error}. Resume the run from its checkpoint to complete its record")
            return False
        finally:
            if self._lock is not None:
                self._lock.release()
        return True


def _run_to_continue(store: Store, config: RunConfig, checkpoint: Checkpoint | None) -> Run | None:
    """Returns the checkpoint's MLflow run, unless continuing it would make a row that it has logged untrue."""
    run = store.run(checkpoint.run_id) if checkpoint else None
    if run is None or checkpoint is None or STUDY_KEY_TAG in run.tags:
        return None
    settings = deciding_settings(config)
    as_last_time = all(_latest(run, clean_key(key)) in (None, param_text(value)) for key, value in settings.items())
    if as_last_time and (not changes(checkpoint, config) or _latest(run, CHANGED_AT) == str(checkpoint.step)):
        return run
    return run if last_logged_step(store, run.id) <= checkpoint.step < config.trainer.max_steps else None


def _resumes(run: Run) -> int:
    return len({key.partition(".")[0] for key in run.params if key.startswith("resume")})


def _latest(run: Run, key: str) -> str | None:
    names = [*(f"resume{number}.{key}" for number in range(_resumes(run), 0, -1)), key]
    return next((run.params[name] for name in names if name in run.params), None)


def _new_params(params: dict[str, Any], run: Run | None) -> dict[str, Any]:
    """MLflow refuses to change a param, so a value that differs at the Nth change is logged as `resumeN.KEY`."""
    if run is None:
        return params
    new = {}
    for key, value in params.items():
        old = _latest(run, clean_key(key))
        if old != param_text(value):
            new[key if old is None else f"resume{_resumes(run) + 1}.{key}"] = value
    return new


def _with_earlier(tags: Mapping[str, str], run: Run | None) -> dict[str, str]:
    """A run that was resumed with other code or hardware lists all that it has had."""
    earlier = {key: run.tags[key].split(" + ") for key in tags if run and key in run.tags}
    return {key: " + ".join(dict.fromkeys([*earlier.get(key, []), value])) for key, value in tags.items()}


def _name(command: str, config: RunConfig) -> str:
    arch = config.model.arch
    parts = [] if command == "fit" else [command]
    parts += ["+".join(arch.mixers), *([f"tide-{arch.tide.banks}"] if arch.tide.banks else [])]
    usual = ("swiglu", "muon", "adamw", "wsd", "cosine", "modern")
    named = [arch.mlp, *arch.memories, *(part.name for part in config.model.optim.parts), config.model.recipe]
    parts += [name for name in named if name not in usual]
    return " ".join([*parts, f"seed {config.seed_everything}"])
