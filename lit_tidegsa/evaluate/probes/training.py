"""Each row's updates and gradient energy in training (arXiv:2605.06216, table 1 and proposition 3.2)."""

import numpy as np
import torch

from lit_tidegsa.data.batches import TrainingBatches
from lit_tidegsa.evaluate.finding import NotApplicable
from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.evaluate.probes.figures import Panel, figure, series
from lit_tidegsa.evaluate.probes.result import DECILE_AXIS, Result, Row, banded, by_group
from lit_tidegsa.train.scores import BANDS, DECILES, UNSEEN


def updates(bench: Bench) -> Result:
    subject, groups, counts = bench.subject, bench.groups(), bench.counts
    if subject.config is None or not subject.step:
        raise NotApplicable("the model has no lit_tidegsa training steps to replay")
    assert counts is not None
    batches = TrainingBatches(bench.text.corpus, subject.config.data, subject.data_seed)
    touched = np.zeros(len(groups), np.int64)
    for step in bench.tracked(range(subject.step)):
        touched[batches.get(step).inputs.numpy()] += 1  # An id that repeats within a step adds 1 once.

    size, seen, f = subject.config.tokens_per_step, groups != UNSEEN, counts.double() / counts.sum()
    by_row = {
        "frequency": f,
        "steps": torch.from_numpy(touched),
        "expected": -subject.step * (size * (-f).log1p()).expm1(),
        "occurrences": subject.step * size * f,
        "untouched": torch.from_numpy(touched == 0),
    }
    types = by_group(seen, groups)
    sums = {name: by_group(values * seen, groups) for name, values in by_row.items()}
    rows = _rows(types, sums)
    metrics = banded("steps", sums["steps"], types) | banded("expected", sums["expected"], types)
    lines = {"steps": "counted", "expected": "τ (1 − (1 − f)^BT)", "occurrences": "occurrences, τ f BT"}
    shares = [{"decile": row["decile"], "share": row["steps"] / row["expected"]} for row in rows]
    panels = [
        Panel(series(rows, "decile", lines), "decile", "value", DECILE_AXIS, "steps per row", "line", log="y"),
        Panel(shares, "decile", "share", DECILE_AXIS, "counted / expected", from_zero=True),
    ]
    caption = (
        f"Means over each decile's rows, from a replay of the run's τ = {subject.step:,} batches of BT = {size:,} "
        "tokens. The formula assumes independent positions, but words come in bursts, which lowers the count."
    )
    metrics["untouched"] = float(sums["untouched"].sum() / types.sum())
    return Result(metrics, rows, figure(*panels), caption, subject.data_fingerprint)


def gradients(bench: Bench) -> Result:
    stored = bench.subject.row_gradients
    if stored is None or not stored["steps"]:
        raise NotApplicable("no gradients were recorded in training; train with model.probe_gradients: true")
    groups, steps = bench.groups(), int(stored["steps"])
    seen = groups != UNSEEN
    energies = {f"bank_{bank}": energy for bank, energy in enumerate(stored["row_energy"])}
    totals = {"banks": stored["row_energy"].sum(0)} if energies else {}
    if stored["input_energy"].any():
        totals["input"] = stored["input_energy"]
    types = by_group(seen, groups)
    sums = {name: by_group(values.cpu() * seen, groups) for name, values in (totals | energies).items()}
    rows = _rows(types, {"steps": by_group(stored["row_steps"].cpu() * seen, groups)} | sums)
    metrics = {key: value for name in sums for key, value in banded(f"{name}/energy", sums[name], types).items()}
    if len(totals) == 2:
        for end in BANDS:
            if below := metrics.get(f"input/energy{end}"):
                metrics[f"ratio{end}"] = metrics[f"banks/energy{end}"] / below

    names = {"input": "input embedding", "banks": "all banks together"}
    lines = [{name: names[name] for name in totals}, {name: name.replace("_", " ") for name in energies}]
    panels = [
        Panel(series(rows, "decile", shown), "decile", "value", DECILE_AXIS, "gradient energy per row", "line", log="y")
        for shown in lines
        if shown
    ]
    caption = (
        f"A row's squared gradient norm before clipping, summed over {steps:,} steps and averaged by decile. "
        "`steps` counts the steps that gave a row any gradient. `ratio` is the energy of all banks divided by that of "
        "the input embedding."
    )
    if bench.model.arch.tie_embeddings:
        caption += " The embedding is tied, so its gradient includes the head's, which reaches every row at every step."
    return Result(metrics, rows, figure(*panels), caption, bench.subject.data_fingerprint)


def _rows(types: torch.Tensor, sums: dict[str, torch.Tensor]) -> list[Row]:
    return [
        {"decile": decile, "types": int(types[decile])}
        | {name: float(sums[name][decile] / types[decile]) for name in sums}
        for decile in range(DECILES)
        if types[decile]
    ]
