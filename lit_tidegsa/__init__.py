"""Matched, multi-seed ablations of language-model architectures."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from lit_tidegsa.nn.decoder import Decoder
    from lit_tidegsa.nn.recipes import Recipe
    from lit_tidegsa.study.tidy import Frames
    from lit_tidegsa.train.module import LanguageModel
    from lit_tidegsa.train.text_data import TextData

__version__ = "0.2.0.dev0"
__all__ = ["LanguageModel", "TextData", "build", "load", "results"]

# The imports are inside the functions so that `tidegsa --help` does not wait for torch.


def __getattr__(name: str) -> Any:
    modules = {"LanguageModel": "lit_tidegsa.train.module", "TextData": "lit_tidegsa.train.text_data"}
    if name not in modules:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(modules[name]), name)


def build(arch: Mapping[str, Any], seed: int = 0, backend: str = "auto", recipe: Recipe = "modern") -> Decoder:
    """A freshly initialised model, from the keys of a run config's `model.arch`. `vocab_size` is required."""
    from lit_tidegsa.nn.config import ArchConfig
    from lit_tidegsa.nn.decoder import Decoder
    from lit_tidegsa.nn.init import initialise

    return initialise(Decoder(ArchConfig.from_dict(arch).with_recipe(recipe), backend), seed)


def load(
    model: str | PathLike[str],
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    trust_code: bool = False,
) -> Decoder:
    """A trained model in eval mode, in fp32 by default.

    `model` is a checkpoint, an MLflow run id, an export, a Hugging Face Llama or Qwen3 (a folder or a hub name) or a
    flash-linear-attention GSA2 folder. One whose parts are import paths needs `trust_code`, as an import runs code.
    """
    from lit_tidegsa.evaluate.loading import load_model

    return load_model(model, trust_code, device, dtype)


def results(study: str | PathLike[str], size: str | Sequence[str] | None = None, metric: str | None = None) -> Frames:
    """Returns a study's `runs`, `curves`, `trials`, `comparisons`, `effects` and `scaling` as pandas DataFrames.

    `study` is a study file, whose runs are read from the working folder's store, or a bundle's folder. `size` and
    `metric` are as for `tidegsa report`.
    """
    from lit_tidegsa.study.tidy import frames

    return frames(Path(study), [size] if isinstance(size, str) else size or (), metric)
