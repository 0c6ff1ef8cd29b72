"""The distributions of the gates of the gated-memory mixers."""

from typing import cast

import torch
from torch import Tensor

from lit_tidegsa.evaluate.finding import NotApplicable
from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.evaluate.probes.figures import Panel, figure
from lit_tidegsa.evaluate.probes.memories import Place, memories, traces
from lit_tidegsa.evaluate.probes.result import Result, Row, means_over_layers
from lit_tidegsa.nn.mixers.memory import GatedMemory

_BINS, _DRAWN_BINS = 1000, 40
_QUANTILES = {"p5": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95}
_LABELS = {"decay": "decay α", "erase": "erase gate b", "write": "write gate c"}


def gates(bench: Bench) -> Result:
    histograms: dict[tuple[Place, str], Tensor] = {}
    sums: dict[tuple[Place, str], float] = {}
    places = memories(bench)
    gated = {place: cast(GatedMemory, memory) for place, memory in places.items()}
    if not any(memory.decays or memory.erases for memory in gated.values()):
        raise NotApplicable("the model's memories neither decay nor erase, so they have no gates")
    # One scale for all layers, so that they can share a panel. Only negative eigenvalues take a gate above 1.
    top = max(memory.erase_limit for memory in gated.values())
    limits = {"decay": 1, "erase": top, "write": top if bench.model.arch.gsa2.value_gates == "coupled" else 1}
    for found in traces(bench, places):
        for place, (writes, _) in found.items():
            decay = writes.log_decay.exp() if gated[place].decays else None
            for name, gate in zip(_LABELS, (decay, writes.erase, writes.write), strict=True):
                if gate is not None:
                    bins = (gate.float().nan_to_num() * (_BINS / limits[name])).long().clamp(0, _BINS - 1).flatten()
                    histograms[place, name] = histograms.get((place, name), 0) + bins.bincount(minlength=_BINS).cpu()
                    sums[place, name] = sums.get((place, name), 0) + float(gate.sum(dtype=torch.float64))

    rows: list[Row] = []
    shapes: dict[tuple[int, str], list[Row]] = {}
    for (place, name), histogram in histograms.items():
        shares = histogram.double() / histogram.sum()
        below = {key: int((shares.cumsum(0) < share).sum()) for key, share in _QUANTILES.items()}
        quantiles = {key: (count + 0.5) * limits[name] / _BINS for key, count in below.items()}
        rows.append({**place._asdict(), "gate": name, "mean": sums[place, name] / int(histogram.sum()), **quantiles})
        shapes.setdefault((place.stage, name), []).extend(
            {"layer": place.layer, "value": (index + 0.5) * limits[name] / _DRAWN_BINS, "share": share}
            for index, share in enumerate(shares.view(_DRAWN_BINS, -1).sum(1).tolist())
        )
    panels = [
        Panel(shape, "value", "share", _LABELS[name], "share of values", "layer", f"Stage {stage}")
        for (stage, name), shape in sorted(shapes.items())
    ]
    metrics = {f"{Place(row['layer'], row['stage'])}/{row['gate']}": row["mean"] for row in rows}
    caption = (
        "The distributions are over tokens, heads and channels. The metrics are their means, and the quantiles are "
        f"accurate to within {top / _BINS / 2}."
    )
    return Result(means_over_layers(metrics), rows, figure(*panels), caption)
