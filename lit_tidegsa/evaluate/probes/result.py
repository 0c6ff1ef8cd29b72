"""What a probe returns, and the statistics that several probes share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from lit_tidegsa.evaluate.probes.figures import Panel
from lit_tidegsa.train.scores import BANDS, DECILES, UNSEEN

Row = dict[str, Any]

DECILE_AXIS = "frequency decile (0 is the rarest)"


@dataclass(frozen=True)
class Result:
    metrics: dict[str, float]
    rows: list[Row]
    draw: Callable[[], Figure]
    caption: str
    inputs: Any = None
    """Plain data for everything apart from the text that two results must share to be comparable."""
    curves: tuple[Panel, ...] = ()
    """The curves that `--against` compares with another model's."""


def by_group(values: Tensor, groups: Tensor) -> Tensor:
    """Sums values [N, …] by each entry's decile, giving [DECILES + 1, …]. The last row is for `UNSEEN`."""
    sums = torch.zeros(DECILES + 1, *values.shape[1:], dtype=torch.float64)
    return sums.index_add_(0, groups.cpu(), values.cpu().double())


def banded(name: str, sums: Tensor, counts: Tensor) -> dict[str, float]:
    """Returns the means over all, rare and common tokens as metrics, given sums and counts by group."""
    return {name + end: float(sums[at].sum() / counts[at].sum()) for end, at in BANDS.items() if counts[at].any()}


def decile_name(group: int) -> int | str:
    return "unseen" if group == UNSEEN else group


def means_over_layers(metrics: dict[str, float]) -> dict[str, float]:
    """Returns `metrics`, preceded by the mean NAME of each `layer_L/NAME` that every layer has."""
    layers: dict[str, list[float]] = {}
    for key, value in metrics.items():
        layers.setdefault(key.partition("/")[2], []).append(value)
    most = max(map(len, layers.values()))
    return {name: sum(values) / most for name, values in layers.items() if len(values) == most} | metrics


def standard_error(sums: Tensor, sizes: Tensor) -> float | None:
    """Returns the standard error of the mean over tokens, given each window's sum and size.

    It is clustered by window, since a window's tokens are not independent. With fewer than two windows it is None.
    """
    if (windows := len(sums)) < 2:
        return None
    spread = (sums - sizes * sums.sum() / sizes.sum()).square().sum() * windows / (windows - 1)
    return float(spread.sqrt() / sizes.sum())


def effective_number(weights: Tensor) -> Tensor:
    """Returns exp of the entropy of the shares along the last axis: n for n equal weights, and 0 if all are zero."""
    total = weights.sum(-1, keepdim=True)
    return torch.special.entr(weights / total).sum(-1).exp().where(total[..., 0] != 0, 0)
