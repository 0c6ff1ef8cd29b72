"""What makes two runs the same run."""

import ast
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

from lit_tidegsa.config.absent import ARCH, WHEN_ABSENT
from lit_tidegsa.config.provenance import code_digest
from lit_tidegsa.config.run import PLACEMENT_KEYS, RunConfig
from lit_tidegsa.data.config import CORPUS_KEYS
from lit_tidegsa.nn.decoder import keys_read
from lit_tidegsa.nn.parts.lookup import find
from lit_tidegsa.util import user_code
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.files import digest
from lit_tidegsa.util.processes import EXPECTED_VARIABLE

FREQUENCY_KEYS = ("trainer.log_every_n_steps", "trainer.val_check_interval")
"""How often a run logs and validates. That changes no result, unless a callback acts on the logged values."""
INERT_KEYS = (*FREQUENCY_KEYS, "trainer.num_sanity_val_steps", "trainer.detect_anomaly", "trainer.inference_mode")

_OPTIM = "model.optim."
_BANK_GAIN = "model.start.bank_gain"


def shared_settings(config: RunConfig) -> dict[str, Any]:
    """The settings that all ranks of a run must have in common.

    Devices and paths are left out, and data is compared by fingerprint.
    """
    aside = PLACEMENT_KEYS | {f"data.{key}" for key in (*CORPUS_KEYS, "allow_overlap")}
    return {key: value for key, value in config.flat().items() if key not in aside}


def deciding_settings(config: RunConfig) -> dict[str, Any]:
    """The shared settings that can change a result."""
    inert = set(INERT_KEYS) - set(FREQUENCY_KEYS if config.trainer.callbacks else ())
    settings = shared_settings(config) | {f"{ARCH}short_conv": config.model.arch.without_idle_conv().short_conv}
    return {key: value for key, value in settings.items() if key not in inert}


def unread_keys(keys: Iterable[str], *configs: RunConfig) -> list[str]:
    """Returns the keys that have no effect in any of `configs`, because they belong to a part that it lacks."""
    read = {ARCH + key for config in configs for key in keys_read(config.model.arch)}
    unread = set.intersection(*map(_unread_in_training, configs))
    return [key for key in keys if key in unread or (key.startswith(ARCH) and key not in read)]


def _unread_in_training(config: RunConfig) -> set[str]:
    arch = config.model.arch
    banks, optim = arch.tide.banks and arch.tide.tables == "own", config.model.optim.unread()
    optim |= set() if banks else {"table_rows"}
    if arch.tie_embeddings and not (banks or arch.memories or arch.imported_parts):
        optim |= {"table_lr_ratio", "table_weight_decay"}
    adds_banks = arch.tide.banks and config.model.start.fingerprint
    return {_OPTIM + key for key in optim} | (set() if adds_banks else {_BANK_GAIN})


def users_code(config: RunConfig, flags: Iterable[str] = ()) -> dict[str, str]:
    """The source behind the parts, callbacks and plugins that a config, or these flags, name by import path."""
    parts = config.model.imported_parts
    defining = [f"{found.__module__}.{found.__name__}" for found in map(find, parts)]
    in_flags = [path for flag in flags for path in re.findall(r"\w+(?:\.\w+)+", flag.partition("=")[2])]
    objects = _import_paths([config.trainer.callbacks, config.trainer.plugins])
    return user_code.sources([*(part.name for part in parts), *defining, *objects, *in_flags])


def settings_key(config: RunConfig, code: Mapping[str, str] | None = None) -> str:
    """Returns a digest of the settings and the user's code that decide a result, apart from the seed and the data.

    `code` is what `users_code` gave. With it, no module of the user's is needed. A user's module may read any setting
    of the architecture, whatever it declares, so then they all count.
    """
    deciding = deciding_settings(config)
    unread = [] if config.model.arch.imported_parts else unread_keys(deciding, config)
    return digest([_stated(deciding, unread), sorted((users_code(config) if code is None else code).items())])


def format_1_key(config: RunConfig) -> str:
    """The `settings_key` under which MLflow runs of format 1 were stored."""
    shared = shared_settings(config)
    modules = [sys.modules[find(part).__module__] for part in config.model.arch.imported_parts]
    null_options = [key for key, value in shared.items() if value is None and key not in WHEN_ABSENT]
    return digest([_stated(shared, unread_keys(shared, config) + null_options), list(map(_source, modules))])


def _source(module: ModuleType) -> str:
    try:
        return ast.unparse(ast.parse(inspect.getsource(module)))
    except (OSError, TypeError):  # It was shipped without its source.
        return ""


def _stated(settings: Mapping[str, Any], unread: Iterable[str]) -> dict[str, Any]:
    """The settings that a key spells out: those that are read, and differ from what their absence means.

    The recipe's name is not among them, since a resolved config holds each of its values.
    """
    aside = {"seed_everything", "model.recipe", *unread}
    if settings[f"{_OPTIM}table_weight_decay"] == settings[f"{_OPTIM}weight_decay"]:
        aside.add(f"{_OPTIM}table_weight_decay")
    # Values are compared as text, because 1 (a step) and 1.0 (the whole run) differ. A part's option is stated even
    # if it is null, since its absence means the part's own default.
    aside |= {key for key, value in WHEN_ABSENT.items() if repr(settings.get(key)) == repr(value)}
    return {key: value for key, value in settings.items() if key not in aside}


def expectation(key: str, fingerprint: str | None) -> str:
    """What a sweep tells a run about the settings, data and code under which it will file the result."""
    return f"{key} {fingerprint} {code_digest()}"


def check_expected(config: RunConfig, fingerprint: str) -> None:
    """Refuses a sweep's run that is no longer the one that the sweep planned."""
    expected = os.environ.get(EXPECTED_VARIABLE)
    if expected is not None and expected != expectation(settings_key(config), fingerprint):
        raise UserError("its data or code changed after the sweep began; start the sweep again")


def _import_paths(value: Any) -> Iterator[str]:
    """Yields each text that may be an import path: a class, or a function that is passed to one."""
    if isinstance(value, Mapping):
        yield from _import_paths(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _import_paths(item)
    elif isinstance(value, str):
        yield value
