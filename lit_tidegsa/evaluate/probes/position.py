"""Loss by position in a window that is longer than those of training."""

import itertools

import torch
from torch import Tensor

from lit_tidegsa.data.batches import IGNORE
from lit_tidegsa.evaluate.finding import NotApplicable
from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.evaluate.probes.figures import Panel, figure, series
from lit_tidegsa.evaluate.probes.result import Result, Row, standard_error

_BINS_PER_LENGTH, _MOST_BINS = 8, 32


def position(bench: Bench) -> Result:
    if bench.text.is_task:
        raise NotApplicable("the model was trained on a recall task, whose examples have one length")
    length, reach = bench.length, bench.reach
    sample = bench.sample(length * reach, whole=True)
    nats = bench.nats(sample.inputs, sample.targets)
    windowed = torch.cat([nats[:, :length], *_windowed(bench, sample.inputs, sample.targets)], 1)
    excess = nats - windowed

    def mean(values: Tensor, at: slice) -> float:
        return float(values[:, at].sum() / sample.scored[:, at].sum())

    bins = min(_BINS_PER_LENGTH * reach, _MOST_BINS, length * reach)
    rows: list[Row] = []
    for start, stop in itertools.pairwise(index * length * reach // bins for index in range(bins + 1)):
        at = slice(start, stop)
        means = {"loss": mean(nats, at), "windowed": mean(windowed, at), "excess": mean(excess, at)}
        error = standard_error(excess[:, at].sum(1), sample.scored[:, at].sum(1))
        rows.append({"from": start + 1, "to": stop, **means, "error": error})
    spans = {f"{times}x": slice((times - 1) * length, times * length) for times in range(1, reach + 1)}
    spans |= {"beyond": slice(length, None)} if reach > 1 else {}
    metrics = {
        f"{name}_{span}": mean(values, at)
        for name, values in (("loss", nats), ("excess", excess))
        for span, at in spans.items()
    }
    lines = series(rows, "to", {"loss": "whole context", "windowed": f"at most {length:,} tokens"})
    rise = Panel(rows, "to", "excess", "position", "excess loss (nats)", error="error", mark=length, from_zero=True)
    both = Panel(lines, "to", "value", "position", "loss (nats)", "line", mark=length)
    caption = (
        f"Positions differ in their text, so `windowed` scores the same targets with {length - length // 2:,} to "
        f"{length:,} tokens of context. `excess` is the loss minus that: below 0, the longer context helps."
    )
    curves = Panel(rows, "to", "loss", "position", "loss (nats)", mark=length), rise
    return Result(metrics, rows, figure(both, rise), caption, length, curves)


def _windowed(bench: Bench, inputs: Tensor, targets: Tensor) -> list[Tensor]:
    """Returns the losses of the targets beyond the training length, scored in windows of that length.

    The windows advance by half their length.
    """
    length, end, parts = bench.length, inputs.shape[1], []
    for done in bench.tracked(range(length, end, stride := max(1, length // 2))):
        stop = min(done + stride, end)
        wanted = targets[:, stop - length : stop].clone()
        wanted[:, : done - stop] = IGNORE
        parts.append(bench.nats(inputs[:, stop - length : stop], wanted)[:, done - stop :])
    return parts
