"""Running lm-eval's tasks, and turning what it returns into findings."""

import json
import math
import statistics
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import lm_eval

from lit_tidegsa.evaluate.finding import Finding, varied
from lit_tidegsa.evaluate.harness import figures, passages, ruler, tasks
from lit_tidegsa.evaluate.harness.adapter import Adapter
from lit_tidegsa.evaluate.harness.rows import Rows
from lit_tidegsa.evaluate.harness.selection import TaskChoice
from lit_tidegsa.evaluate.harness.suites import RULER_LENGTHS, SUITES, usual_context
from lit_tidegsa.evaluate.scoring import BATCH_TOKENS
from lit_tidegsa.evaluate.subject import Subject
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.files import digest

_RULER_ITEMS = 500


@dataclass(frozen=True)
class HarnessSettings:
    """The settings of an lm-eval run. None marks a default. Other values go into the key, except `batch_tokens`."""

    limit: int | None = None
    shots: int | None = None
    context: int | None = None
    lengths: tuple[int, ...] = ()
    batch_tokens: int = BATCH_TOKENS

    def key(self, name: str, choices: list[TaskChoice]) -> str:
        generated = any(choice.is_ruler for choice in choices)
        lengths = "-".join(map(str, self.lengths)) if generated and self.lengths else None
        local = ".local" if any(choice.is_local for choice in choices) else ""
        return varied(f"eval/{name}{local}", shots=self.shots, context=self.context, lengths=lengths, limit=self.limit)


def measure(subject: Subject, choice: TaskChoice, settings: HarnessSettings) -> Finding:
    """Runs one task, and returns its metrics under lm-eval's names. A group's members give `MEMBER/METRIC`."""
    if choice.is_ruler:
        return _ruler(subject, choice, settings)
    context = settings.context or usual_context(choice.name) or subject.context
    adapter = Adapter(subject, context, settings.batch_tokens)
    with tasks.contained(choice):
        rows, items, results = _run(adapter, tasks.load(choice, settings.shots), choice.name, settings.limit)
    if not rows:
        raise UserError(f"{choice.name}: gives no numbers; check its metric_list")
    done, total = (sum(one[count] for one in results["n-samples"].values()) for count in ("effective", "original"))
    metrics: dict[str, float] = {}
    for row in rows:
        name = row["metric"] if row.get("task", choice.name) == choice.name else f"{row['task']}/{row['metric']}"
        metrics |= {name: row["value"]} | ({} if row["stderr"] is None else {f"{name}_stderr": row["stderr"]})
    key = settings.key(choice.name, [choice])
    origin = f" of {choice.rows or choice.definition}" if choice.is_local else ""
    caption = (
        f"{'All' if done == total else f'The first {done:,} of the'} {total:,} items{origin}, through lm-eval "
        f"{lm_eval.__version__}, with a context of {context:,} tokens.{_cuts(adapter, key, choice.name)}"
    )
    asked = [[item["arguments"], item["target"]] for samples in results["samples"].values() for item in samples]
    inputs = digest(repr([asked, choice.definition and choice.definition.read_bytes()]))
    metrics |= {"items": done, "cut": adapter.cut}
    return Finding(key, metrics, rows, lambda: figures.by_metric(key, rows), caption, inputs, _as_file(items))


def summarise(name: str, choices: list[TaskChoice], found: Mapping[str, Finding], settings: HarnessSettings) -> Finding:
    """Returns a suite's means, in which every task has the same weight."""
    suite, table = SUITES[name], []
    if missing := [task for task in suite.tasks if task not in found]:
        raise UserError(f"{name}: has no mean without {', '.join(missing)}")
    for task, metric in suite.tasks.items():
        if metric not in found[task].metrics:
            raise UserError(f"{name}: has no mean, since your {task} lacks the metric {metric}")
        for shown in (metric, *(one for one in suite.also_shown.get(task, ()) if one in found[task].metrics)):
            same: Any = next((row for row in found[task].rows if row.get("metric") == shown), {})
            counted = {"in mean": "yes" if shown == metric else "no"} if suite.also_shown else {}
            table.append({"task": task, "metric": shown, "value": found[task].metrics[shown]} | same | counted)
    values = {task: found[task].metrics[metric] for task, metric in suite.tasks.items()}
    parts = {"mean": list(values), **suite.parts}
    metrics = {part: statistics.fmean(values[task] for task in members) for part, members in parts.items()}
    key = settings.key(name, [choice for choice in choices if choice.name in suite.tasks])
    caption = f"Each mean weights its tasks equally. {name} is the customary set of tasks, and a paper may use another."
    inputs = digest([found[task].inputs for task in suite.tasks])
    return Finding(key, metrics, table, lambda: figures.by_task(key, table, metrics["mean"]), caption, inputs)


def _ruler(subject: Subject, choice: TaskChoice, settings: HarnessSettings) -> Finding:
    if settings.shots:
        raise UserError(f"{choice.name}: has no few-shot examples apart from the scored rows; leave out --shots")
    # Some generators overshoot their length by a few tokens, and truncating the prompt could remove the needle.
    adapter = Adapter(subject, settings.context or sys.maxsize, settings.batch_tokens)
    rows: Rows = []
    items: Rows = []
    lacks = []
    for length in settings.lengths or RULER_LENGTHS:
        with tasks.contained(choice):
            loaded = ruler.load(choice, subject.tokenizer, length)
            (row,), some, results = _run(adapter, loaded, choice.name, settings.limit)
        prompts = subject.tokenizer.encode([item["arguments"][0][0] for item in results["samples"][choice.name]])
        sizes = {"length": length, "prompt tokens": round(statistics.fmean(map(len, prompts))), "items": len(some)}
        rows.append(sizes | {"value": row["value"], "stderr": row["stderr"]})
        if (fitted := results["n-samples"][choice.name]["original"]) < _RULER_ITEMS:
            lacks.append(f"At {length:,} tokens, only {fitted} of the {_RULER_ITEMS} items fit.")
            log.warning(f"{choice.name}: {lacks[-1]}")
        items += [{"length": length, **item} for item in some]
    key = settings.key(choice.name, [choice])
    metrics = {str(row["length"]): row["value"] for row in rows}
    metrics |= {"mean": statistics.fmean(metrics.values()), "items": len(items), "cut": adapter.cut}
    caption = (
        f"Items from the generators of lm-eval {lm_eval.__version__}, sized by the model's tokenizer. "
        f"The model's own context is {subject.context:,} tokens.{_cuts(adapter, key, choice.name)}"
    )
    caption = " ".join([caption, *lacks])
    return Finding(key, metrics, rows, lambda: figures.by_length(key, rows), caption, attached=_as_file(items))


def _run(adapter: Adapter, loaded: dict[str, Any], asked: str, limit: int | None) -> tuple[Rows, Rows, Any]:
    """Runs lm-eval, and returns a row for each metric, a row for each item, and lm-eval's own results."""
    chances = {name: tasks.chance(name, task, limit) for name, task in loaded["tasks"].items()}
    # lm-eval's bootstrap starts a process on every core, and the standard error of a mean needs no bootstrap.
    results = lm_eval.evaluate(lm=adapter, task_dict=loaded, limit=limit, bootstrap_iters=0)
    rows, items = [], []
    for name, scores in results["results"].items():
        member = {} if list(results["results"]) == [asked] else {"task": name}
        samples = results["samples"].get(name, [])
        for named, value in scores.items():
            metric, comma, kept_by = named.rpartition(",")
            if comma and isinstance(value, Real) and not metric.endswith("_stderr"):
                each = [sample[metric] for sample in samples if sample["filter"] == kept_by and metric in sample]
                row = {"metric": metric if kept_by == "none" else f"{metric}.{kept_by}", "value": float(value)}
                guess = {"chance": chances[name]} if chances.get(name) and metric.startswith("acc") else {}
                rows.append(member | row | {"stderr": _error_of_mean(each, float(value))} | guess)
        for sample in samples:
            answers = {"item": sample["doc_id"], "target": sample["target"], "responses": sample["filtered_resps"]}
            items.append(member | answers | {metric: sample[metric] for metric in sample["metrics"]})
    return rows, items, results


def _error_of_mean(values: list[Any], aggregate: float) -> float | None:
    """Returns the standard error of the mean of `values`, or None if `aggregate` is not their plain mean."""
    try:
        numbers = [float(value) for value in values]
    except (TypeError, ValueError):
        return None
    if len(numbers) < 2 or not math.isfinite(aggregate) or not math.isclose(sum(numbers) / len(numbers), aggregate):
        return None
    return statistics.stdev(numbers) / math.sqrt(len(numbers))


def _cuts(adapter: Adapter, key: str, task: str) -> str:
    if not adapter.cut:
        return ""
    lost = "part of their passage" if passages.has_passage(task) else "their start"
    said = f"{adapter.cut:,} of {adapter.requests:,} requests lost {lost}, to fit {adapter.context:,} tokens"
    log.warning(f"{key}: {said}; --context sets that length")
    return f" {said}."


def _as_file(items: Rows) -> dict[str, bytes]:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return {"items.jsonl": "".join(json.dumps(item, default=plain) + "\n" for item in items).encode()}
