"""`--ckpt_path=last`: the run that the same command began before, as a job that was requeued needs it."""

from pathlib import Path
from typing import NamedTuple

from lit_tidegsa.data.corpus import Corpus
from lit_tidegsa.files import digest
from lit_tidegsa.train.config import RunConfig
from lit_tidegsa.train.identity import settings_key
from lit_tidegsa.train.tracking import ORIGIN_TAG, SETTINGS_TAG, Ending, Store, last_checkpoint, store_exists

LAST = Path("last")


class Lineage(NamedTuple):
    key: str
    """Stands for the settings, the seed and the data."""
    run_id: str | None = None
    """The run to go on in. It may have been killed before its first checkpoint."""

    @property
    def checkpoint(self) -> Path | None:
        return last_checkpoint(self.run_id) if self.run_id and last_checkpoint(self.run_id).exists() else None


def of(config: RunConfig, corpus: Corpus, flags: list[str], find: bool) -> Lineage:
    """`flags` are those that name callbacks and other objects, which are not in `config` yet."""
    key = digest([settings_key(config), config.seed_everything, corpus.fingerprint, flags])
    if not (find and store_exists()):
        return Lineage(key)
    store = Store()
    experiment = store.find_experiment(config.mlflow.experiment)
    runs = store.runs(experiment[0], key, SETTINGS_TAG) if experiment else []
    if not runs:
        return Lineage(key)
    found = Lineage(key, runs[-1].id)
    # Training again from the first step would leave such a run with rows that are not its own.
    spent = runs[-1].ending not in (None, Ending.STOPPED, Ending.CRASHED) or ORIGIN_TAG in runs[-1].tags
    return Lineage(key) if spent and not found.checkpoint else found
