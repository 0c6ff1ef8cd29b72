"""The command line: `lightning`, `tidegsa` and `python -m lit_tidegsa` are this one program.

Each command is a file in this package that parses its arguments and calls a function. It imports that function only
when it runs, because torch takes seconds to import and Lightning longer.
"""

import argparse
import atexit
import contextlib
import gc
import importlib
import sys

from lit_tidegsa import __version__
from lit_tidegsa.util.exits import run_command
from lit_tidegsa.util.processes import collecting_rarely

COMMANDS = {
    "fit": "train one run, then score it on validation and test",
    "validate": "score a checkpoint on the validation split",
    "test": "score a checkpoint on the test split",
    "init": "write the shipped configs/ and sweeps/ into a folder",
    "prepare": "tokenise a config's data ahead of time",
    "check": "test a config's mixers for causality, reported costs and cached decoding, without training",
    "plan": "show a study's arms, costs, matches and number of runs",
    "sweep": "train a study's remaining runs, then report",
    "status": "count a study's runs: done, running, failed and left",
    "report": "compare a study's arms, and write the page, tables and figures",
    "bundle": "write a study's design, numbers and report to a folder that a reviewer can check",
    "ui": "serve the MLflow UI on this folder's runs, on 127.0.0.1",
    "eval": "score a model on text, benchmarks and recall tasks; by default, on its own test split",
    "probe": "look inside a model, and intervene",
    "generate": "continue prompts with a model",
    "export": "write a model as safetensors, with its config and tokenizer",
}
"""Unless it takes a run config, a command has a module of its name, with `add_arguments(parser)` and `run(options)`."""

_TAKE_A_RUN_CONFIG = {"fit": "fit", "validate": "fit", "test": "fit", "prepare": "prepare", "check": "check"}
"""The module of each command that takes a run config. Its `main(command, arguments)` parses with jsonargparse."""

_HOLD_NO_MODEL = ("sweep", "status", "report", "bundle")


def main(arguments: list[str] | None = None) -> int:
    """Returns the exit code: 2 for a user's mistake, and otherwise non-zero for a job that failed or was stopped."""
    if arguments is None:
        atexit.register(gc.freeze)  # Python's last search for garbage would take over a second once torch is loaded.
    return run_command(lambda: _dispatch(sys.argv[1:] if arguments is None else arguments))


def command_parser(command: str) -> argparse.ArgumentParser:
    """Returns the parser of a command that takes no run config."""
    parser = argparse.ArgumentParser(f"tidegsa {command}", description=COMMANDS[command], allow_abbrev=False)
    module = importlib.import_module(f"{__name__}.{command}")
    module.add_arguments(parser)
    parser.set_defaults(run=module.run)
    return parser


def _dispatch(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "tidegsa", description="Matched, multi-seed ablations of language-model architectures.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"lit_tidegsa {__version__}")
    listed = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        listed.add_parser(name, help=summary)
    command, rest = parser.parse_args(arguments[:1]).command, arguments[1:]

    if command not in _TAKE_A_RUN_CONFIG:
        options = command_parser(command).parse_args(rest)
        with collecting_rarely() if command in _HOLD_NO_MODEL else contextlib.nullcontext():
            return options.run(options)
    return importlib.import_module(f"{__name__}.{_TAKE_A_RUN_CONFIG[command]}").main(command, rest)
