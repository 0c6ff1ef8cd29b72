"""The measurements that a study lists. Each is one `tidegsa eval` or `tidegsa probe` on one task, text or probe.

They are not part of a run's identity. Each has its own key, made from its settings and the content of its files.
"""

import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_tidegsa.data.cache import corpus_key
from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.recall.config import READS as RECALL_TASKS
from lit_tidegsa.data.sources import find_source
from lit_tidegsa.evaluate.harness.selection import select
from lit_tidegsa.evaluate.harness.suites import RULE_VERSIONS, SUITES
from lit_tidegsa.evaluate.options import EVAL_READS, EvalOptions
from lit_tidegsa.evaluate.probes import PROBES, Settings, find_probe
from lit_tidegsa.study.measure.spec import EvalBlock, MeasureSpec, ProbeBlock
from lit_tidegsa.study.metrics import MEASURED
from lit_tidegsa.study.spec import Study
from lit_tidegsa.util.errors import SettingError, UserError, nearest, unreadable
from lit_tidegsa.util.files import digest

_ALWAYS_READ = ("batch_tokens", "dtype")
_TEXT_METRICS = ("loss", "ppl", "bpb", "tokens")
_RECALL_METRICS = ("accuracy", "chance", "loss", "stale")


@dataclass(frozen=True)
class Measurement:
    """One text, task, suite or probe with its settings. Stored studies are found by digests of these fields."""

    kind: str
    """`probe`, or one of `EVAL_READS`."""
    subject: str
    """The probe, task or suite, or the text's name."""
    words: tuple[str, ...]
    """The text's source, the task or the probe. A suite is followed by the local copies of its tasks."""
    flags: dict[str, Any]
    """The options that the study gives and that this measurement reads."""
    label: str | None

    @property
    def command(self) -> str:
        return "probe" if self.kind == "probe" else "eval"

    @property
    def name(self) -> str:
        return self.name_of(f"text/{self.subject}" if self.kind == "text" else self.subject)

    @property
    def names(self) -> list[str]:
        """The prefixes of its metrics' names: its own name and, for a suite, each task's name."""
        return [self.name, *map(self.name_of, self._suite_tasks)]

    def name_of(self, part: str) -> str:
        return f"{self.command}/{part}" + (f".{self.label}" if self.label else "")

    @property
    def options(self) -> EvalOptions | Settings:
        """The options for `evaluate` or `probe`. The `dtype` is left out, since it is an option of the model."""
        flags = {name: value for name, value in self.flags.items() if name != "dtype"}
        if self.kind == "probe":
            return Settings(**flags)
        return EvalOptions.from_dict(flags | {"text" if self.kind == "text" else "tasks": self.words})

    @property
    def tag(self) -> str:
        """The experiment tag under which a sweep records this measurement's key."""
        return f"tidegsa.measure.{digest(dataclasses.asdict(self))}"

    def key(self) -> str:
        """Returns a digest of the settings, of what the files hold now, and of the versions of the scoring rules."""
        flags = {name: value for name, value in self.flags.items() if name != "batch_tokens"}
        if self.kind == "text":
            return digest([self.name, _text_digest(self.words[0]), flags])
        if self.kind == "probe":
            flags |= {"text": _text_digest(flags["text"])} if "text" in flags else {}
            flags |= {"pairs": _file_digest(flags["pairs"])} if "pairs" in flags else {}
        tasks = map(_task_and_file, self.words)
        words = [[_file_digest(task) if _is_yaml(task) else task, rows and _file_digest(rows)] for task, rows in tasks]
        return digest([self.name, words, flags, *self._rule_versions()])

    def _rule_versions(self) -> list[tuple[str, int]]:
        """Returns the version of each task whose scoring rule has changed. A user's YAML file may list such a task."""
        tasks = {*self._suite_tasks}
        for task, _ in map(_task_and_file, self.words):
            text = Path(task).expanduser().read_text(errors="replace") if _is_yaml(task) else task
            tasks.update(re.findall(r"\w+", text))
        return sorted((task, version) for task, version in RULE_VERSIONS.items() if task in tasks)

    def check_inputs(self) -> None:
        """Raises if a task or file does not exist. No text is read."""
        if self.kind in ("ruler", "benchmark"):
            with _plain_errors():
                select(list(self.words), RECALL_TASKS)
        if text := self.words[0] if self.kind == "text" else self.flags.get("text"):
            with _plain_errors():
                find_source(DataConfig(text))
        if self.kind == "probe" and "pairs" in self.flags:
            _file_digest(self.flags["pairs"])

    def check_metric(self, key: str, name: str, metric: str) -> None:
        """Raises if this measurement cannot give `NAME/METRIC`.

        The metrics of lm-eval's tasks are not checked, since only lm-eval knows them.
        """
        if self.kind == "probe":
            if not PROBES[self.subject].gives(metric):
                raise SettingError(key, f"{name} gives no {metric!r}. Its metrics are {PROBES[self.subject].metrics}")
            return
        known: tuple[str, ...] = {"text": _TEXT_METRICS, "recall": _RECALL_METRICS}.get(self.kind, ())
        if self._suite_tasks and name == self.name:
            known = ("mean", *SUITES[self.subject].parts)
        if known and metric.partition(".")[0] not in known:
            raise SettingError(key, f"{name} gives no {metric!r}. {nearest(metric, known)}")

    @property
    def _suite_tasks(self) -> list[str]:
        return list(SUITES[self.subject].tasks) if self.kind != "text" and self.subject in SUITES else []


def listed_in(study: Study) -> list[Measurement]:
    """Returns a study's measurements, and checks that they can give its metrics."""
    spec = study.spec
    try:
        listed = _measurements(spec.measure)
        for key, metric in spec.goal_metrics.items():
            if source := source_of(metric, listed):
                source[0].check_metric(key, source[1], metric.removeprefix(f"{source[1]}/"))
            elif metric.startswith(MEASURED) and listed:
                names = ", ".join(f"{name}/" for one in listed for name in one.names)
                raise SettingError(key, f"nothing under `measure` gives {metric}. Its metrics start with {names}")
    except SettingError as error:
        raise UserError(f"{study.path}: {error}") from None
    return listed


def _measurements(spec: MeasureSpec | None) -> list[Measurement]:
    """Split the blocks into measurements, each with the settings that it reads. No file is opened."""
    found: list[Measurement] = []
    for block in spec.blocks if spec else ():
        place = "measure.eval" if isinstance(block, EvalBlock) else "measure.probe"
        try:
            own = list(_evaluations(block) if isinstance(block, EvalBlock) else _probes(block))
        except UserError as error:
            raise SettingError(place, str(error)) from None
        for flag in block.flags:
            if not any(flag in one.flags for one in own):
                raise SettingError(f"{place}.{flag}", f"has no effect on {', '.join(one.subject for one in own)}")
        found += own
    names = [name for one in found for name in one.names]
    if twice := [name for name in names if names.count(name) > 1]:
        raise SettingError("measure", f"lists {twice[0]} twice; remove one, or put it in a block with a `label`")
    return found


def check_inputs(study: Study, listed: list[Measurement]) -> None:
    for one in listed:
        try:
            one.check_inputs()
        except UserError as error:
            raise UserError(f"{study.path}: measure.{one.command}: {error}") from None


def source_of(metric: str, listed: list[Measurement]) -> tuple[Measurement, str] | None:
    """Returns the measurement that gives a metric, and which of its names the metric starts with."""
    return next(((one, name) for one in listed for name in one.names if metric.startswith(f"{name}/")), None)


def _evaluations(block: EvalBlock) -> Iterator[Measurement]:
    def one(kind: str, subject: str, *words: str) -> Measurement:
        flags = {name: value for name, value in block.flags.items() if name in (*EVAL_READS[kind], *_ALWAYS_READ)}
        return Measurement(kind, re.sub(r"[^\w.\-]", "_", subject), words, flags, block.label)

    for text in block.text:
        yield one("text", text if text.startswith("hf:") else Path(text).name, text)
    in_suites = {task for word in block.tasks if word in SUITES for task in SUITES[word].tasks}
    for word in block.tasks:
        task = _task_and_file(word)[0]
        if "," in task and not _is_yaml(task):
            raise UserError(f"write {word} as a list")
        if word in SUITES:
            copies = [
                other
                for other in block.tasks
                if _task_and_file(other)[0] in SUITES[word].tasks and _task_and_file(other)[1]
            ]
            yield one("ruler" if word == "ruler" else "benchmark", word, word, *copies)
        elif task not in in_suites:
            kind = "recall" if word in RECALL_TASKS else "ruler" if word in SUITES["ruler"].tasks else "benchmark"
            yield one(kind, Path(task).stem if _is_yaml(task) else task, word)


def _probes(block: ProbeBlock) -> Iterator[Measurement]:
    for name in block.names:
        read = (*find_probe(name).reads, "dtype")
        flags = {flag: value for flag, value in block.flags.items() if flag in read}
        yield Measurement("probe", name, (name,), flags, block.label)


def _task_and_file(word: str) -> tuple[str, str]:
    """Split `TASK` or `TASK=FILE` into the task and the file, which may be empty."""
    task, _, rows = word.partition("=")
    return task, rows


def _is_yaml(task: str) -> bool:
    return task.lower().endswith((".yaml", ".yml"))


def _text_digest(source: str) -> str:
    with _plain_errors():
        return corpus_key(DataConfig(source, tokenizer="bytes"))


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Drop the flag or config key from a `SettingError`, since the study file has neither."""
    try:
        yield
    except SettingError as error:
        raise UserError(error.problem) from None


def _file_digest(name: str) -> str:
    try:
        with Path(name).expanduser().open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(name, error) from None
