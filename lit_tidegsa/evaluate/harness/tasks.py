"""Building lm-eval's task objects, and keeping lm-eval from disturbing the rest of the process."""

import contextlib
import functools
import io
import logging
import math
import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import numpy as np
import tqdm  # type: ignore[import-untyped, unused-ignore]
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks.manager import TaskManager, load_yaml

from lit_tidegsa.evaluate.harness import catalogue
from lit_tidegsa.evaluate.harness.rows import read_rows
from lit_tidegsa.evaluate.harness.selection import INSTALL, TaskChoice
from lit_tidegsa.evaluate.harness.suites import RULER_QA
from lit_tidegsa.util.errors import UserError

Grader = Callable[[dict[str, Any], list[str]], dict[str, float]]

_FEWSHOT_SEED = 1234
"""lm-eval's own default, so that the same examples are drawn."""


@contextlib.contextmanager
def contained(choice: TaskChoice) -> Iterator[None]:
    """Runs a task's code quietly and with seeded random generators, and turns its errors into `UserError`.

    Tasks draw from the global generators, so these are seeded as lm-eval seeds them, and restored afterwards.
    `RuntimeError` and `MemoryError` pass through unchanged.
    """
    states = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(1234)
    try:
        with _quietly():
            yield
    except (UserError, RuntimeError, MemoryError):
        raise
    except Exception as error:  # A task is its author's code and templates, so it may raise anything.
        raise UserError(
            f"{choice.name}: {type(error).__name__}: {str(error)[:500]}. {_remedy(choice, error)}"
        ) from None
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silences the output and warnings of tasks and the packages that they import, which a user cannot act on."""
    bars = functools.partialmethod(tqdm.tqdm.__init__, disable=None, leave=False)  # On a terminal only.
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(mock.patch.object(tqdm.tqdm, "__init__", bars))
        for logger in map(logging.getLogger, ("lm_eval", "datasets")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def load(choice: TaskChoice, shots: int | None = None) -> dict[str, Any]:
    """Loads a task or group in the form that `lm_eval.evaluate` takes: the `tasks` and `groups` by name."""
    if choice.rows:
        loaded = {"tasks": {choice.name: on_rows(config_of(choice), read_rows(choice.rows, choice.name))}}
    elif choice.definition:
        loaded = _own(choice.name, choice.definition)
    else:
        folders = catalogue.folders(catalogue.names()[choice.name])
        loaded = TaskManager(include_path=folders, include_defaults=False).load(choice.name)
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False):
            raise UserError(f"{name}: runs code that the model writes, which this command never does")
        apart = task.has_training_docs() or task.fewshot_cfg.split or task.fewshot_cfg.samples
        wanted = (task.config.num_fewshot or 0) if shots is None else shots
        if (wanted and choice.rows) or (shots and not apart):
            raise UserError(f"{name}: has no few-shot examples apart from the scored rows; use --shots 0")
        task.set_config("num_fewshot", wanted)
        task.set_fewshot_seed(_FEWSHOT_SEED)
        if name in RULER_QA and not (choice.definition and choice.name == name):
            task.config.process_results = by_any_answer(task.config.process_results)
    return loaded


def by_any_answer(graded: Grader) -> Grader:
    """Scores RULER's questions as RULER does: 1 if the text has any of the reference answers.

    lm-eval gives the share of them that it has, and −1 for the lengths that the item is not of.
    """
    return lambda row, results: {name: float(math.ceil(share)) for name, share in graded(row, results).items()}


def _own(name: str, definition: Path) -> dict[str, Any]:
    """Loads a user's task or group file. A group's members may be lm-eval's tasks, or those in the files beside it."""
    if "group" not in load_yaml(definition, resolve_func=False):
        return TaskManager(include_defaults=False).load(str(definition.absolute()))
    manager = TaskManager(include_path=[*catalogue.folders([definition]), definition.parent], include_defaults=False)
    if name not in manager.task_index or not definition.samefile(manager.task_index[name].yaml_path):
        raise UserError(f"{definition}: must end in .yaml, and be the only file in its folder to define {name}")
    return manager.load(name)


def config_of(choice: TaskChoice, resolved: bool = True) -> dict[str, Any]:
    """Returns a task's YAML config.

    If `resolved` is false, nothing is imported, and each function is given as its module's path and its name.
    """
    for path in [choice.definition] if choice.definition else sorted(catalogue.names()[choice.name]):
        if path.suffix in (".yaml", ".yml") and load_yaml(path, resolve_func=False).get("task") == choice.name:
            return {key: value for key, value in load_yaml(path, resolve_func=resolved).items() if key != "tag"}
    raise UserError(f"{choice.name}: is a group of tasks; give each of them its own file, as in TASK=FILE")


def on_rows(config: dict[str, Any], rows: list[dict[str, Any]]) -> Any:
    """Builds a task that uses these rows for every split, in place of its data set."""
    dataset = datasets.Dataset.from_list(rows)

    def download(self: Any, *_: Any, **__: Any) -> None:
        self.dataset = defaultdict(lambda: dataset)

    cls = config.get("class", ConfigurableTask)
    if cls is ConfigurableTask and not (config.get("test_split") or config.get("validation_split")):
        config = config | {"test_split": "test"}
    task = type(cls.__name__, (cls,), {"download": download})(config=config)
    task.config.task = config["task"]
    return task


def chance(name: str, task: Any, limit: int | None) -> float | None:
    """Returns the accuracy of random guessing, or None if the task is not multiple choice.

    A row with an invalid label is refused, since lm-eval would count it as a wrong answer.
    """
    if task.OUTPUT_TYPE != "multiple_choice":
        return None
    shares = []
    for index, row in task.doc_iterator(limit=limit):
        gold = task.doc_to_text(row) if task.multiple_input else task.doc_to_target(row)
        choices, golds = task.doc_to_choice(row), gold if isinstance(gold, list) else [gold]
        indices = range(len(choices))
        if any(isinstance(one, float) or one not in (choices if isinstance(one, str) else indices) for one in golds):
            raise UserError(
                f"{name}, row {index + 1}: its answer {gold!r:.40} is none of its {len(choices)} choices; give a "
                f"choice's text, or a whole number from 0 to {len(choices) - 1} with no quotes or decimal point"
            )
        shares.append(len(golds) / len(choices))
    return float(np.mean(shares))


def _remedy(choice: TaskChoice, error: Exception) -> str:
    if isinstance(error, ImportError):
        return f"For the suites' packages, {INSTALL}"
    if choice.rows:
        return f"Check that {choice.rows} has the columns that the task reads"
    if choice.definition:
        return f"Check {choice.definition} and the data that it names"
    return f"If its data cannot be fetched, name a local copy: --tasks {choice.name}=FILE"
