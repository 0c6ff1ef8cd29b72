"""Arguments that several commands share, and flags that are made from an options class."""

from __future__ import annotations

import argparse
import ast
import dataclasses
import inspect
import itertools
import typing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from lit_tidegsa.cli import COMMANDS
from lit_tidegsa.evaluate.options import ModelOptions
from lit_tidegsa.util.errors import SettingError, UserError
from lit_tidegsa.util.schema import Section, alternatives

if TYPE_CHECKING:
    from lit_tidegsa.config.layers import LayeredSettings
    from lit_tidegsa.study.spec import Study

S = TypeVar("S", bound=Section)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print only JSON")


def add_study(parser: argparse.ArgumentParser, meaning: str = "a study file, such as sweeps/quickstart.yaml") -> None:
    parser.add_argument("study", type=Path, metavar="STUDY.yaml", help=meaning)
    parser.add_argument(
        "--size",
        action="append",
        metavar="NAME",
        help="one of the study's sizes, by default the first or all of its ladder; repeatable",
    )


def read_sizes(options: argparse.Namespace) -> list[Study]:
    """Read the study that `add_study`'s arguments name, once for each size."""
    from lit_tidegsa.study import spec

    sizes = spec.read_sizes(options.study, options.size or ())
    check_json(options, sizes)
    return sizes


def check_json(options: argparse.Namespace, sizes: list[Study]) -> None:
    from lit_tidegsa.study.spec import is_ladder

    if len(sizes) > 1 and getattr(options, "json", False) and not is_ladder(sizes):
        raise UserError("--json describes one size or the whole ladder; give --size once")


def read_config(command: str, arguments: list[str], section: str) -> tuple[LayeredSettings, bool]:
    """Returns the run config that `prepare` or `check` is given, and whether --json is among the arguments.

    `--help` describes the keys under `section`.
    """
    from jsonargparse import ArgumentParser

    from lit_tidegsa.config.arguments import PARSER_OPTIONS, ConfigArguments

    parser = ArgumentParser(f"tidegsa {command}", description=COMMANDS[command], print_config=None, **PARSER_OPTIONS)
    add_json(parser)
    reader = ConfigArguments(parser, arguments, section)
    options, _ = reader.parse()
    settings = reader.settings
    if settings.values.get("model.start.source"):  # Its architecture and tokenizer are the defaults.
        from lit_tidegsa.train.warm_start import on_top_of_source

        settings = on_top_of_source(settings)
    return settings, options.json


def add_model(parser: argparse.ArgumentParser, **defaults: str) -> None:
    changes = {name: {"default": value} for name, value in defaults.items()}
    add_options(parser, ModelOptions, tokenizer={"metavar": "NAME"}, **changes)


def add_options(parser: argparse.ArgumentParser, kind: type[Section], **changes: dict[str, Any]) -> None:
    """Add a flag for each field of `kind`, or a positional argument if the field has no default.

    `changes` holds, by field, further keywords for `add_argument`.
    """
    meanings, hints = field_docstrings(kind), kind.types()
    for field in dataclasses.fields(kind):
        keywords: dict[str, Any] = {"help": meanings[field.name]} | _keywords(hints[field.name])
        if field.default is dataclasses.MISSING:
            parser.add_argument(field.name, metavar=field.name.upper(), **keywords)
            continue
        if field.default:
            keywords |= {"default": field.default, "help": f"{keywords['help']} By default %(default)s."}
        parser.add_argument(_flag(field.name), **keywords | changes.get(field.name, {}))


def read_options(kind: type[S], options: argparse.Namespace, **changes: Any) -> S:
    """Build `kind` from the flags that `add_options` made for it. The class checks the values."""
    values = {field.name: getattr(options, field.name) for field in dataclasses.fields(kind)} | changes
    try:
        return kind(**{name: value for name, value in values.items() if value is not None})
    except SettingError as error:
        raise UserError(f"{_flag(error.key)}: {error.problem}") from None


def field_docstrings(kind: type) -> dict[str, str]:
    """Returns the string that follows each field of a class. Python drops those, so they are read from the source."""
    (definition,) = ast.parse(inspect.getsource(kind)).body
    found = {}
    for pair in itertools.pairwise(typing.cast(ast.ClassDef, definition).body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = text
    return found


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _keywords(hint: Any) -> dict[str, Any]:
    """Returns the keywords of `add_argument` that read a value of this type."""
    kind = alternatives(hint)[0]
    if typing.get_origin(kind) is tuple:
        return {"nargs": "+", "action": "extend"} | _keywords(typing.get_args(kind)[0])
    if typing.get_origin(kind) is Literal:
        return {"choices": typing.get_args(kind)}
    if kind is bool:
        return {"action": "store_true"}
    return {"type": int, "metavar": "N"} if kind is int else {}
