"""Filing findings in MLflow, under names that no other measurement of that run can share."""

import functools
import math
import re
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from lit_tidegsa import __version__
from lit_tidegsa.config.provenance import code_digest
from lit_tidegsa.evaluate.finding import Finding, varied
from lit_tidegsa.evaluate.rendering import files_of
from lit_tidegsa.evaluate.subject import Subject
from lit_tidegsa.formats.model import fingerprint_of
from lit_tidegsa.tracking.store import Ending, Run, Store, named_lock
from lit_tidegsa.tracking.tags import INPUTS_TAG, MEASURED_BY_TAG, MODEL_TAG, ORIGIN_TAG
from lit_tidegsa.util.console import log, printable
from lit_tidegsa.util.errors import StoreError, UserError
from lit_tidegsa.util.files import digest, replacing
from lit_tidegsa.util.redaction import without_secrets

EXPERIMENT = "tidegsa-models"
"""Holds a run for each measured model that has none from training."""

_LONGEST_PART, _LONGEST_KEY, _LONGEST_METRIC = 100, 190, 240
"""In bytes. MLflow takes names of 250 characters, and a tag's prefix and the endings of a key need room."""


class Publisher:
    """Saves one model's findings to its MLflow run if `logged`, and to the folder `out` if there is one."""

    def __init__(self, subject: Subject, out: Path | None = None, logged: bool = True) -> None:
        self.subject, self.out, self.logged = subject, out, logged
        self._inputs: dict[str, str] = {}
        if out:
            try:
                out.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=out).close()
            except OSError as error:
                raise UserError(f"--out: cannot write to {out}: {error.strerror}") from None

    def publish(self, finding: Finding) -> str:
        """Save a finding, and return the key that it was filed under.

        Raises `StoreError` if MLflow does not take it. The files in `out` are written all the same.
        """
        key = _within(_cleaned(finding.key + _departures(self.subject)), _LONGEST_KEY)
        inputs = digest([finding.key, finding.inputs])
        try:
            key = self._log_numbers(finding, key, inputs) if self.logged else self._free(key, inputs)
        finally:
            files = self._files(finding) if self.logged or self.out else {}
            if self.out:
                _write(self.out, key, files)
        if self.logged:
            self._log_files(key, files)
        return key

    @functools.cached_property
    def store(self) -> Store:
        try:
            return Store()
        except OSError as error:
            raise StoreError(f"cannot open the MLflow store: {error}") from None

    @functools.cached_property
    def run_id(self) -> str:
        """The run that trained the model if the store has it. Otherwise a run for this model, created if needed."""
        subject, store = self.subject, self.store
        if subject.run_id and store.run(subject.run_id):
            return subject.run_id
        identity, experiment = _identity(subject), store.experiment(EXPERIMENT)
        with named_lock(identity):
            for run in store.runs(experiment):
                if run.tags.get(MODEL_TAG) == identity:
                    return run.id
            origin = {ORIGIN_TAG: subject.run_id} if subject.run_id else {}
            return store.new_folder_run(experiment, printable(subject.name), {MODEL_TAG: identity, **origin})

    def _free(self, key: str, inputs: str) -> str:
        """Returns `key`, with a digest added if it already stands for other input."""
        if self._inputs.setdefault(key, inputs) == inputs:
            return key
        log.warning(f"{key} already holds a result for other input, so this is filed as {key}.{inputs[:8]}")
        return f"{key}.{inputs[:8]}"

    def _locked(self) -> AbstractContextManager[object]:
        return named_lock(f"measured-{self.run_id}")

    def _log_numbers(self, finding: Finding, key: str, inputs: str) -> str:
        store, step = self.store, self.subject.step
        with self._locked():
            run = store.run(self.run_id)
            if run is None:
                raise StoreError(f"the MLflow run {self.run_id} has been deleted")
            if self._is_midway(run):
                key = varied(key, step=step)
            self._inputs[key] = run.tags.get(INPUTS_TAG + key, inputs)
            key = self._free(key, inputs)
            store.log(run.id, tags={INPUTS_TAG + key: inputs, MEASURED_BY_TAG + key: code_digest(measuring=True)})
            replaced = store.log_scores(run.id, _scores(finding, key), step)
        if replaced:
            name, old = next(iter(replaced.items()))
            more = f", and {len(replaced) - 1} more" if len(replaced) > 1 else ""
            log.warning(f"replaced earlier values that differ: {name} was {old:.8g}{more}")
        return key

    def _is_midway(self, run: Run) -> bool:
        """Whether the weights are not the run's final ones, and so must not use the final metrics' names."""
        if MODEL_TAG in run.tags:
            return False
        last = max(self.store.history(run.id, "train/loss"), default=None)
        return run.ending not in (Ending.COMPLETED, Ending.EARLY) or last != self.subject.step

    def _files(self, finding: Finding) -> dict[str, bytes]:
        origin = f"{self.subject.name}, step {self.subject.step}; lit_tidegsa {__version__}"
        return files_of(finding) | {"txt": f"{printable(finding.caption)}\n\n{printable(origin)}\n".encode()}

    def _log_files(self, key: str, files: dict[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as staging, self._locked():
            _write(Path(staging), key, files)
            try:
                self.store.log_folder(self.run_id, Path(staging))
            except Exception as error:  # Each artifact store has its own errors.
                raise StoreError(f"MLflow has the numbers but no files: {without_secrets(str(error))}") from None


def _departures(subject: Subject) -> str:
    """Returns a key suffix for how the model is run, if that is not the default. Only the dtype can differ."""
    dtype = subject.model.norm.weight.dtype
    return varied("", dtype=None if dtype == torch.float32 else str(dtype).removeprefix("torch."))


def _identity(subject: Subject) -> str:
    """Returns a digest of the model's content, since its folder may be renamed or written again."""
    weights = fingerprint_of(subject.model.state_dict())
    tokenizer = subject.stored_tokenizer and subject.stored_tokenizer.fingerprint
    return digest([weights, subject.model.arch.to_dict(), tokenizer, subject.context])


def _scores(finding: Finding, key: str) -> dict[str, float]:
    scores: dict[str, float] = {}
    for name, value in finding.metrics.items():
        if not math.isfinite(value):  # MLflow would store infinity as a large number.
            log.warning(f"{key}/{printable(name)} is {value}, so it is not logged")
        elif (cleaned := _within(f"{key}/{_cleaned(name)}", _LONGEST_METRIC)) in scores:
            scores[f"{cleaned}.{digest(name)[:8]}"] = float(value)
        else:
            scores[cleaned] = float(value)
    return scores


def _cleaned(key: str) -> str:
    """Make a key fit to name both a metric and a file: `eval/mqar:pairs=8` becomes `eval/mqar.pairs_8`."""
    parts = (re.sub(r"[^\w.\-]|^\.|^$", "_", re.sub("[:,]", ".", part)) for part in key.split("/"))
    return "/".join(_within(part, _LONGEST_PART) for part in parts)


def _within(name: str, most: int) -> str:
    if len(name.encode()) <= most:
        return name
    return f"{name.encode()[: most - 9].decode(errors='ignore')}_{digest(name)[:8]}"


def _write(folder: Path, key: str, files: dict[str, bytes]) -> None:
    try:
        for extension, content in files.items():
            with replacing(folder / f"{key}.{extension}") as file:
                file.write(content)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error}") from None
