"""The distributions of the gates of the gated-memory mixers."""

import torch
from torch import Tensor

from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.evaluate.probes.figures import Panel, figure
from lit_tidegsa.evaluate.probes.memories import Place, memories, traces
from lit_tidegsa.evaluate.probes.result import Result, Row, means_over_layers

_BINS, _DRAWN_BINS = 1000, 40
_QUANTILES = {"p5": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95}
_LABELS = {"decay": "decay α", "erase": "erase gate b", "write": "write gate c"}


def gates(bench: Bench) -> Result:
    histograms: dict[tuple[Place, str], Tensor] = {}
    sums: dict[tuple[Place, str], float] = {}
    for found in traces(bench, memories(bench)):
        for place, (writes, _) in found.items():
            for name, gate in zip(_LABELS, (writes.log_decay.exp(), writes.erase, writes.write), strict=True):
                if gate is not None:
                    bins = (gate.float().nan_to_num() * _BINS).long().clamp(0, _BINS - 1).flatten()
                    histograms[place, name] = histograms.get((place, name), 0) + bins.bincount(minlength=_BINS).cpu()
                    sums[place, name] = sums.get((place, name), 0) + float(gate.sum(dtype=torch.float64))

    rows: list[Row] = []
    shapes: dict[tuple[int, str], list[Row]] = {}
    for (place, name), histogram in histograms.items():
        shares = histogram.double() / histogram.sum()
        quantiles = {key: (int((shares.cumsum(0) < share).sum()) + 0.5) / _BINS for key, share in _QUANTILES.items()}
        rows.append({**place._asdict(), "gate": name, "mean": sums[place, name] / int(histogram.sum()), **quantiles})
        shapes.setdefault((place.stage, name), []).extend(
            {"layer": place.layer, "value": (index + 0.5) / _DRAWN_BINS, "share": share}
            for index, share in enumerate(shares.view(_DRAWN_BINS, -1).sum(1).tolist())
        )
    panels = [
        Panel(shape, "value", "share", _LABELS[name], "share of values", "layer", f"Stage {stage}")
        for (stage, name), shape in sorted(shapes.items())
    ]
    metrics = {f"{Place(row['layer'], row['stage'])}/{row['gate']}": row["mean"] for row in rows}
    caption = "Over tokens, heads and channels. The metrics are means, and the quantiles are good to 0.0005."
    return Result(means_over_layers(metrics), rows, figure(*panels), caption)
