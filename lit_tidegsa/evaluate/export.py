"""Writing a model as a folder that `lit_tidegsa.load` reads, and transformers too if it is a Llama or a Qwen3."""

import contextlib
import dataclasses
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from lit_tidegsa.data.tokenizer import Tokenizer
from lit_tidegsa.evaluate.loading import subject_of
from lit_tidegsa.evaluate.options import ModelOptions
from lit_tidegsa.evaluate.scoring import opening_of
from lit_tidegsa.evaluate.subject import Subject
from lit_tidegsa.evaluate.tables import packed, packing_of, table_bytes
from lit_tidegsa.formats import exported, folding, llama
from lit_tidegsa.formats.folders import WEIGHTS
from lit_tidegsa.formats.model import fingerprint_of
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import UserError


def open_and_export(model: ModelOptions, folder: Path, tables: str | None = None) -> None:
    """Export a stored model, as `tidegsa export` does. `tables` is the form to pack TIDE's tables in, if any."""
    check_free(folder)
    subject = subject_of(model)
    with contextlib.ExitStack() as stack:
        if tables is not None and tables != (already := packing_of(subject.model)):
            if already:
                log.warning(f"the tables are {already} already, so the errors of the two forms add up")
            before = table_bytes(subject.model)
            stack.enter_context(packed(subject.model, tables))
            log.info(f"The tables take {decimal(table_bytes(subject.model))} in place of {decimal(before)}")
        family = export(subject, folder)
    size = decimal(sum(path.stat().st_size for path in folder.iterdir()))
    readers = (
        f"transformers loads it as a {family}" if family else "It is not a Llama or Qwen3, so only lit_tidegsa loads it"
    )
    log.info(f"Wrote {size} to {folder.absolute()}. {readers}")
    if subject.stored_tokenizer is None and subject.config is None:
        log.warning("the model has no tokenizer; --tokenizer adds one to an export")


def check_free(folder: Path) -> None:
    """Refuse a destination that is a file, a folder that is not empty, or the working folder."""
    try:
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise UserError(
                f"{folder} exists and is not an empty folder; an export replaces nothing, so name a new one"
            )
        if folder.resolve() == Path.cwd():
            raise UserError(f"{folder} is the working folder, which an export cannot take the place of; name a new one")
    except (OSError, RuntimeError) as error:
        raise UserError(f"cannot write to {folder}: {error}") from None


def export(subject: Subject, folder: Path) -> str | None:
    """Write the model in its current dtype and with its tables in their current form.

    Returns the name of its family in transformers, or None if it has none.
    """
    check_free(folder)
    model, tokenizer, packing = subject.model, subject.stored_tokenizer, packing_of(subject.model)
    weights, dtype = _separate(model.state_dict()), model.norm.weight.dtype
    if broken := [name for name, tensor in weights.items() if not tensor.isfinite().all()]:
        raise UserError(f"{subject.name}: {broken[0]} is not finite in {dtype}. It diverged, or needs a wider --dtype")
    theirs = llama.config_of(model.arch, subject.context)
    config = theirs or exported.config_of(model.arch, subject.context, packing)
    config["dtype"] = str(dtype).removeprefix("torch.")
    # If these keys were left out, transformers would default to Llama 2's ids.
    config["bos_token_id"] = None if tokenizer is None else [*opening_of(subject), tokenizer.end_of_text][0]
    ends = list(dict.fromkeys([*([tokenizer.end_of_text] if tokenizer else []), *subject.end_ids]))
    config["eos_token_id"] = ends if len(ends) > 1 else next(iter(ends), None)
    exact = packing is None and dtype in (torch.float32, torch.float64)
    origin = subject if exact else dataclasses.replace(subject, run_id=None)
    notes = exported.notes_of(config, fingerprint_of(weights), tokenizer, origin)

    with _appearing(folder) as staging:
        _write_json(staging / "config.json", config)
        (staging / exported.NOTES).write_text(json.dumps(notes), encoding="utf-8")
        if theirs and folding.can_fold(model.arch):
            weights, raw = folding.fold(weights, model.arch.norm_eps)
            _write_tensors(staging / folding.UNFOLDED, raw)
        _write_tensors(staging / WEIGHTS, llama.their_names(weights) if theirs else weights)
        if subject.row_gradients is not None:
            _write_tensors(staging / exported.GRADIENTS, subject.row_gradients)
        if tokenizer is not None:
            # `fit` applies no template, so lm-eval and transformers must apply none to a model that it trained.
            definition = tokenizer.portable_definition(template=subject.config is None)
            (staging / "tokenizer.json").write_bytes(definition.encode())
            _write_json(staging / "tokenizer_config.json", _tokenizer_config(tokenizer, config))
    return llama.FAMILIES.get(config["model_type"])


def _separate(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns contiguous CPU tensors that share no memory.

    safetensors refuses tensors that share memory, as those of a user's mixer may.
    """
    seen, separate = set(), {}
    for name, tensor in weights.items():
        address = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.to("cpu", copy=address in seen).contiguous()
        seen.add(address)
    return separate


def _tokenizer_config(tokenizer: Tokenizer, config: dict[str, Any]) -> dict[str, Any]:
    return {
        # Llama's own tokenizer class would replace the steps in tokenizer.json with its SentencePiece steps.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": tokenizer.spelling(config["bos_token_id"]),
        "eos_token": tokenizer.spelling(tokenizer.end_of_text),
        "model_max_length": config["max_position_embeddings"],
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }


def _write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    save_file(tensors, path, {"format": "pt"})
    shutil.copymode(path.with_name("config.json"), path)  # safetensors lets only the owner read it.


def _write_json(path: Path, data: Any) -> None:
    path.write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")


@contextlib.contextmanager
def _appearing(folder: Path) -> Iterator[Path]:
    """Yields a staging folder beside `folder`, and renames it to `folder` once it is complete and synced to disk.

    The rename fails if `folder` holds a file by then.
    """
    target = folder.resolve()
    staging = target.with_name(f".export-{uuid.uuid4().hex[:8]}.partial")
    try:
        staging.mkdir(parents=True)
        yield staging
        for path in staging.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        staging.rename(target)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write to {folder}: {getattr(error, 'strerror', None) or error}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
