"""Checkpoints, by path or by run id."""

from pathlib import Path

from lit_tidegsa.data.config import BYTE_IDS
from lit_tidegsa.data.tokenizer import Tokenizer
from lit_tidegsa.formats.checkpoint import ENTRY, load_safely, read_checkpoint
from lit_tidegsa.formats.model import Origin, StoredModel
from lit_tidegsa.tracking.tags import ORIGIN_TAG
from lit_tidegsa.util.errors import UserError


class StoredCheckpoint(StoredModel):
    def __init__(self, name: str, path: Path) -> None:
        try:
            self._saved = saved = read_checkpoint(path)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path}: is not a complete checkpoint ({error!r})") from None
        super().__init__(name, saved.config.model.arch, saved.weights, saved.config.data.seq_len)

    def tokenizer(self) -> Tokenizer | None:
        if self._saved.config.data.task_name:
            return None
        entry = load_safely(self._saved.path)[ENTRY]
        try:
            size = BYTE_IDS if entry["tokenizer"] is None else len(self._saved.token_counts)
            return Tokenizer(entry["tokenizer"], entry["end_of_text"], size)
        except Exception as error:  # `tokenizers` raises a bare Exception.
            raise UserError(f"{self.name}: its tokenizer cannot be read ({error!r})") from None

    def tokenizer_source(self) -> str | None:
        data = self._saved.config.data
        return None if data.task_name or data.tokenizer.startswith("bpe:") else data.tokenizer

    def origin(self) -> Origin:
        saved = self._saved
        return Origin(
            config=saved.config,
            token_counts=saved.token_counts.clone(),
            data_fingerprint=saved.data_fingerprint,
            data_seed=saved.data_seed,
            # A study's copy of a run shares the original's checkpoint, and is opened by its own id.
            run_id=self.name if saved.path.parent.name == self.name else saved.run_id,
            step=saved.step,
            row_gradients=saved.row_gradients,
        )


def checkpoint_of(run_id: str) -> Path:
    from lit_tidegsa.tracking.store import Store, last_checkpoint, runs_folder, store_exists

    path = last_checkpoint(run_id)
    if path.is_file():
        return path
    run = Store().run(run_id) if store_exists() else None
    if run is None:
        raise UserError(f"there is no run {run_id} in {runs_folder()}; work in the folder that it was trained in")
    source = run.tags.get(ORIGIN_TAG)
    remedy = f"It used the weights of run {source}" if source else "If it trained elsewhere, name its checkpoint file"
    raise UserError(f"run {run_id} has no checkpoint at {path}. {remedy}")
