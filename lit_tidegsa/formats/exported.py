"""Exports: a folder in transformers' layout, and our notes on its training in a file of their own.

`config.json` and the weights alone decide the model, so that it is the same here as in transformers. The notes hold
a seal, which is a hash of the config, the weights and the tokenizer, because another tool may train the model further
and save it in the same place.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from lit_tidegsa import __version__
from lit_tidegsa.config.absent import stored_config
from lit_tidegsa.config.run import OBJECT_KEYS, RunConfig
from lit_tidegsa.data.tokenizer import Tokenizer, ready_made
from lit_tidegsa.formats.folders import Folder, InFolder
from lit_tidegsa.formats.model import Origin, fingerprint_of
from lit_tidegsa.formats.settings import JsonConfig
from lit_tidegsa.nn.config import ArchConfig
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import SettingError, UserError
from lit_tidegsa.util.files import digest
from lit_tidegsa.util.redaction import redacted

FORMAT = 2
"""Format 1 had no recipes, no parts but mixers, and no folded input norm."""
MODEL_TYPE = "lit_tidegsa"
NOTES = "tidegsa.json"
GRADIENTS = "row_gradients.safetensors"
_SAMPLE = "A \u00e9 e\u0301\n"  # A normaliser or an added space would change it.


def config_of(arch: ArchConfig, context: int, packing: str | None) -> dict[str, Any]:
    """Returns the `config.json` for a model that cannot be written as a Llama or a Qwen3."""
    return {
        "model_type": MODEL_TYPE,
        "format": FORMAT,
        "arch": redacted(arch.resolved().to_dict()),
        "tables": packing,
        "max_position_embeddings": context,
    }


def notes_of(config: dict[str, Any], weights_fingerprint: str, tokenizer: Tokenizer | None, origin: Origin) -> Any:
    run_config = None if origin.config is None else redacted(origin.config.to_dict())
    if run_config is not None:
        # An export is for sharing, and loggers and callbacks say nothing about its model.
        run_config["trainer"] = {key: value for key, value in run_config["trainer"].items() if key not in OBJECT_KEYS}
    return {
        "format": FORMAT,
        "written_by": f"lit_tidegsa {__version__}",
        "seal": _seal(config, weights_fingerprint, tokenizer),
        "run_id": origin.run_id,
        "step": origin.step,
        "data_fingerprint": origin.data_fingerprint,
        "data_seed": origin.data_seed,
        "config": run_config,
        "row_gradients": None if origin.row_gradients is None else fingerprint_of(origin.row_gradients),
        "token_counts": None if origin.token_counts is None else origin.token_counts.tolist(),
    }


def read(folder: Folder, config: JsonConfig) -> InFolder:
    _check_format(config)
    arch, packing = config.arch(config.get("arch")), config.get("tables")
    if not isinstance(packing, str | None):
        raise config.refusal("tables", "expected text or null")
    context = config.size("max_position_embeddings")
    config.name_the_rest(())
    return InFolder(folder.name, arch, folder.tensors(), context, packing, folder=folder)


def with_notes(stored: InFolder, config: JsonConfig) -> InFolder:
    return _WithNotes(**vars(stored), config=config.values)


@dataclass
class _WithNotes(InFolder):
    """A model folder that may hold our notes on its training.

    Any folder may, because the export of a dense model is a plain Llama or Qwen3 apart from its notes.
    """

    config: dict[str, Any] = field(kw_only=True)

    def tokenizer_source(self) -> str | None:
        source = super().tokenizer_source()
        return "bytes" if source and _spells_bytes(Path(source)) else source

    def origin(self) -> Origin:
        if not self.folder.has(NOTES):
            return Origin()
        notes = self.folder.settings(NOTES)
        _check_format(notes)
        if not self._is_sealed(notes):
            log.warning(f"{self.name} has changed since it was exported, so its notes on training no longer apply")
            return Origin()
        run = self._run_config(notes)
        return Origin(
            config=run,
            token_counts=self._counts(notes),
            data_fingerprint=_hex(notes, "data_fingerprint"),
            data_seed=_data_seed(notes, run),
            run_id=_hex(notes, "run_id"),
            step=notes.size("step", least=0),
            row_gradients=self._gradients(notes),
        )

    def _run_config(self, notes: JsonConfig) -> RunConfig | None:
        if (config := notes.get("config")) is None:
            return None
        try:
            run = stored_config(config)
        except (SettingError, OverflowError) as error:
            raise UserError(f"{notes.where}: config: is damaged, or from a later release: {error}") from None
        if run.model.arch.parts != self.arch.parts:  # Only the parts in config.json have been trusted.
            return replace(run, model=replace(run.model, arch=self.arch))
        return run

    def _gradients(self, notes: JsonConfig) -> dict[str, torch.Tensor] | None:
        if (fingerprint := notes.get("row_gradients")) is None:
            return None
        path = self.folder.find(GRADIENTS)
        found = {} if path is None else self.folder.mapped(path)
        if fingerprint_of(found) != fingerprint:
            log.warning(f"{self.name}: {GRADIENTS} is missing or has changed, so it counts as never recorded")
            return None
        return {name: tensor.clone() for name, tensor in found.items()}

    def _is_sealed(self, notes: JsonConfig) -> bool:
        try:
            return notes.get("seal") == _seal(self.config, self.fingerprint, self.tokenizer())
        except UserError:  # The tokenizer is broken, and --tokenizer may yet replace it.
            return False

    def _counts(self, notes: JsonConfig) -> torch.Tensor | None:
        if (counts := notes.get("token_counts")) is None:
            return None
        fits = isinstance(counts, list) and len(counts) <= (self.arch.vocab_size or 0)
        if not fits or not all(type(count) is int and 0 <= count < 2**63 for count in counts):
            raise notes.refusal("token_counts", "expected a count for each token id")
        return torch.tensor(counts, dtype=torch.int64)


def _spells_bytes(path: Path) -> bool:
    """Whether a `tokenizer.json` is our byte tokenizer.

    An export writes that one out in full, because transformers has none. Another program may have saved the file again,
    so its text is not compared.
    """
    as_bytes = ready_made("bytes")
    assert as_bytes is not None
    ours = as_bytes.portable_definition()
    try:
        theirs = ready_made(str(path)) if path.stat().st_size < 10 * len(ours) else None
    except SettingError:
        return False
    if theirs is None or theirs.fingerprint != Tokenizer(ours, as_bytes.end_of_text, as_bytes.size).fingerprint:
        return False
    return theirs.size == as_bytes.size and list(theirs.encode([_SAMPLE])[0]) == list(_SAMPLE.encode())


def _hex(notes: JsonConfig, key: str) -> str | None:
    if (value := notes.get(key)) is not None and not (isinstance(value, str) and value.isalnum()):
        raise notes.refusal(key, "expected hex digits or null")
    return value


def _data_seed(notes: JsonConfig, run: RunConfig | None) -> int:
    if type(seed := notes.get("data_seed", run.seed_everything if run else 0)) is not int or seed < 0:
        raise notes.refusal("data_seed", "expected a whole number from 0")
    return seed


def _seal(config: dict[str, Any], weights_fingerprint: str, tokenizer: Tokenizer | None) -> str:
    return digest([config, weights_fingerprint, tokenizer and tokenizer.fingerprint])


def _check_format(settings: JsonConfig) -> None:
    if settings.size("format") > FORMAT:
        raise settings.refusal("format", f"this release reads up to {FORMAT}; upgrade it")
