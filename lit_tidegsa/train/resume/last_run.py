"""`--ckpt_path=last`: finds the run that the same command started earlier, so that a requeued job resumes it."""

from pathlib import Path
from typing import Any, NamedTuple

from lit_tidegsa.config.identity import format_1_key, settings_key, users_code
from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.data.corpus import Corpus
from lit_tidegsa.tracking.outage import patiently
from lit_tidegsa.tracking.store import Ending, Run, Store, last_checkpoint, store_exists
from lit_tidegsa.tracking.tags import ORIGIN_TAG, SETTINGS_TAG
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.files import digest

LAST = Path("last")
CHANGED_AT = "settings_changed_at_step"


class WrittenObjects(NamedTuple):
    """The classes that a command names, as it wrote them.

    A run is found by these. Once parsed they include every default, and those change with Lightning's releases.
    """

    values: dict[str, Any]
    """The value of each key that may name a class, by dotted key."""
    flags: list[str]
    """The flags that add to those values, such as `--trainer.callbacks+=X`."""


class LastRun(NamedTuple):
    key: str
    """A digest of the settings, the seed and the data."""
    run: Run | None = None
    """The MLflow run to continue. It may have been killed before its first checkpoint."""

    @property
    def checkpoint(self) -> Path | None:
        return last_checkpoint(self.run.id) if self.run and last_checkpoint(self.run.id).exists() else None


def means_last(ckpt_path: Path | None) -> bool:
    """Whether this is the word `last`, and not a file of that name."""
    return ckpt_path == LAST and not LAST.is_file()


def last_run_key(config: RunConfig, corpus: Corpus, objects: WrittenObjects, format_1: bool = False) -> str:
    """Returns the key with which a run is tagged, so that the same command can find it again."""
    written = config.updated(objects.values)
    settings = format_1_key(written) if format_1 else settings_key(written, users_code(written, objects.flags))
    return digest([settings, config.seed_everything, corpus.fingerprint, objects.flags])


def find_last_run(config: RunConfig, corpus: Corpus, objects: WrittenObjects) -> LastRun:
    """Finds the newest run with this key that has a checkpoint, or else the newest that is unfinished."""
    if config.trainer.logger is False or config.trainer.enable_checkpointing is False:
        raise UserError("--ckpt_path=last finds nothing with trainer.logger or trainer.enable_checkpointing false")
    key, former = last_run_key(config, corpus, objects), last_run_key(config, corpus, objects, format_1=True)
    runs = patiently(lambda: _runs(config.mlflow.experiment, key, former), first_contact=True)
    # A run that began with other settings is not what this command would have given.
    found = [LastRun(key, run) for run in runs if CHANGED_AT not in run.params and ORIGIN_TAG not in run.tags]
    resumable = [one for one in found if one.checkpoint]
    unfinished = [one for one in found if one.run and one.run.ending in (None, Ending.STOPPED, Ending.CRASHED)]
    return (resumable or unfinished or [LastRun(key)])[-1]


def _runs(name: str, key: str, former_key: str) -> list[Run]:
    if not store_exists():
        return []
    store = Store()
    experiment = store.find_experiment(name)
    if experiment is None:
        return []
    stored = [run for run in store.runs(experiment[0], former_key, SETTINGS_TAG) if run.format == 1]
    return stored + store.runs(experiment[0], key, SETTINGS_TAG)
