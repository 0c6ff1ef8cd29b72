"""`--ckpt_path=last`: the run that the same command began before, as a job that was requeued needs it."""

from pathlib import Path
from typing import NamedTuple

from lit_tidegsa.data.corpus import Corpus
from lit_tidegsa.errors import UserError
from lit_tidegsa.files import digest
from lit_tidegsa.train.config import RunConfig
from lit_tidegsa.train.identity import settings_key
from lit_tidegsa.train.outage import patiently
from lit_tidegsa.train.tracking import ORIGIN_TAG, SETTINGS_TAG, Ending, Run, Store, last_checkpoint, store_exists

LAST = Path("last")
CHANGED_AT = "settings_changed_at_step"


class Lineage(NamedTuple):
    key: str
    """Stands for the settings, the seed and the data."""
    run: Run | None = None
    """The one to go on in. It may have been killed before its first checkpoint."""

    @property
    def checkpoint(self) -> Path | None:
        return last_checkpoint(self.run.id) if self.run and last_checkpoint(self.run.id).exists() else None


def of(config: RunConfig, corpus: Corpus, flags: list[str], find: bool) -> Lineage:
    """`flags` are those that name callbacks and other objects, which are not in `config` yet."""
    key = digest([settings_key(config), config.seed_everything, corpus.fingerprint, flags])
    if not find:
        return Lineage(key)
    if config.trainer.logger is False or config.trainer.enable_checkpointing is False:
        raise UserError("--ckpt_path=last finds nothing with trainer.logger or trainer.enable_checkpointing false")
    runs = patiently(lambda: _runs(config.mlflow.experiment, key), first_contact=True)
    # A run that began with other settings is not what this command would have given.
    found = [Lineage(key, run) for run in runs if CHANGED_AT not in run.params and ORIGIN_TAG not in run.tags]
    saved = [one for one in found if one.checkpoint]
    unfinished = [one for one in found if one.run and one.run.ending in (None, Ending.STOPPED, Ending.CRASHED)]
    return (saved or unfinished or [Lineage(key)])[-1]


def _runs(name: str, key: str) -> list[Run]:
    if not store_exists():
        return []
    store = Store()
    experiment = store.find_experiment(name)
    return store.runs(experiment[0], key, SETTINGS_TAG) if experiment else []
