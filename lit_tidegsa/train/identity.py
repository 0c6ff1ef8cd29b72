"""What makes two runs the same run."""

import ast
import functools
import inspect
import sys
from types import ModuleType
from typing import Any

from lit_tidegsa.data.config import CORPUS_KEYS
from lit_tidegsa.files import digest
from lit_tidegsa.nn.decoder import keys_read
from lit_tidegsa.nn.mixers.lookup import mixer_class
from lit_tidegsa.train.config import PLACEMENT_KEYS, RunConfig

ARCH = "model.arch."


def settings_key(config: RunConfig) -> str:
    """Stands for the resolved settings that decide a run's result, apart from its seed and its data.

    Settings at their defaults are left out, so that a later release can add one without orphaning stored runs.
    It follows that a default may never change.
    """
    read, defaults = {ARCH + key for key in keys_read(config.model.arch)}, _defaults()
    aside = PLACEMENT_KEYS | {"seed_everything", *(f"data.{key}" for key in CORPUS_KEYS)}
    settings = {
        key: value
        for key, value in config.flat().items()
        if key not in aside
        and (key in read or not key.startswith(ARCH))
        and repr(value) != repr(defaults.get(key))  # 1 step and a share of 1.0 are not the same.
    }
    return digest(
        [settings, [_code(sys.modules[mixer_class(name).__module__]) for name in config.model.arch.imported_mixers]]
    )


@functools.cache
def _defaults() -> dict[str, Any]:
    return RunConfig().flat()


@functools.cache
def _code(module: ModuleType) -> str:
    """The module that defines a user's mixer, less comments and layout, as it was when this process first used it."""
    try:
        return ast.unparse(ast.parse(inspect.getsource(module)))
    except (OSError, TypeError):  # It was shipped without its source.
        return ""
