"""What makes two runs the same run."""

import ast
import functools
import inspect
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from lit_tidegsa.data.config import CORPUS_KEYS
from lit_tidegsa.files import digest
from lit_tidegsa.nn.decoder import keys_read
from lit_tidegsa.nn.mixers.lookup import mixer_class
from lit_tidegsa.train.config import PLACEMENT_KEYS, RunConfig

ARCH = "model.arch."
_TABLE_ROWS = "model.optim.table_rows"
_BANK_GAIN = "model.start.bank_gain"


def deciding_settings(config: RunConfig) -> dict[str, Any]:
    """Less those that place a run, and those of the data, which are compared by their fingerprint instead."""
    aside = PLACEMENT_KEYS | {f"data.{key}" for key in CORPUS_KEYS}
    return {key: value for key, value in config.flat().items() if key not in aside}


def unread_keys(keys: Iterable[str], *configs: RunConfig) -> list[str]:
    """Those of `keys` that are about a part which the model of none of `configs` has."""
    archs = [config.model.arch for config in configs]
    read = {ARCH + key for arch in archs for key in keys_read(arch)}
    read |= {_TABLE_ROWS for arch in archs if arch.tide.banks and arch.tide.tables == "own"}
    read |= {_BANK_GAIN for config in configs if config.model.arch.tide.banks and config.model.start.fingerprint}
    return [key for key in keys if key.startswith((ARCH, _TABLE_ROWS, _BANK_GAIN)) and key not in read]


def settings_key(config: RunConfig) -> str:
    """Stands for the resolved settings that decide a run's result, apart from its seed and its data.

    Settings at their defaults are left out, so that a later release can add one without orphaning stored runs.
    It follows that a default may never change.
    """
    deciding, defaults = deciding_settings(config), _defaults()
    aside = {"seed_everything", *unread_keys(deciding, config)}
    settings = {
        key: value
        for key, value in deciding.items()
        if key not in aside and repr(value) != repr(defaults.get(key))  # 1 step and a share of 1.0 are not the same.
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
