"""How many of its slots a GSA2 or GSA layer uses."""

import torch
from torch import Tensor

from lit_tidegsa.evaluate.finding import NotApplicable
from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.evaluate.probes.figures import Panel, figure, series
from lit_tidegsa.evaluate.probes.memories import Place, memories, traces
from lit_tidegsa.evaluate.probes.result import Result, Row, effective_number, means_over_layers

_IDLE = 0.01
_COLUMNS = {"of": "all slots", "slots": "over the text", "per_token": "by one token", "directions": "directions"}


def slots(bench: Bench) -> Result:
    places = memories(bench) if {"gsa2", "gsa"} & set(bench.model.arch.mixers) else {}
    layers = [place.layer for place in places if place.stage == 2]
    if not layers:
        raise NotApplicable("the model has no gsa2 or gsa layer, so it has no slots")
    moments: dict[tuple[int, str], Tensor] = {}
    spreads: dict[tuple[int, str], list[Tensor]] = {}
    for found in traces(bench, places):
        for layer in layers:
            for use, code in (("write", found[Place(layer, 1)].writes.value), ("read", found[Place(layer, 2)].query)):
                # [H, tokens, M]. Codes are normalised, so that every token has the same weight.
                unit = torch.nn.functional.normalize(code.float(), dim=-1, eps=1e-30).flatten(0, 1).transpose(0, 1)
                moments[layer, use] = moments.get((layer, use), 0) + (unit.mT @ unit).cpu().double()
                spreads.setdefault((layer, use), []).append(effective_number(unit.square()).mean(0).cpu())

    metrics: dict[str, float] = {}
    rows: list[Row] = []
    ranked: list[Row] = []
    for (layer, use), moment in moments.items():
        energy = moment.diagonal(dim1=-2, dim2=-1)
        shares, size = energy / energy.sum(-1, keepdim=True), energy.shape[-1]
        own = {
            "slots": float(effective_number(energy).mean()),
            "per_token": float(torch.cat(spreads[layer, use]).mean()),
            "directions": float(effective_number(torch.linalg.eigvalsh(moment.nan_to_num()).clamp(min=0)).mean()),
            "idle": float((shares < _IDLE / size).double().mean()),
        }
        metrics |= {f"layer_{layer}/{use}/{name}": value for name, value in own.items()}
        rows.append({"layer": layer, "use": use, "of": size, **own})
        ordered = shares.sort(descending=True).values.mean(0).tolist()
        ranked += [{"layer": layer, "use": use, "rank": at, "share": share} for at, share in enumerate(ordered, 1)]

    panels = []
    for use, title in (("write", "Writes: the slot code w"), ("read", "Reads: stage 2's query h")):
        table, lines = ([row for row in some if row["use"] == use] for some in (rows, ranked))
        panels.append(
            Panel(
                series(table, "layer", _COLUMNS),
                "layer",
                "value",
                "layer",
                "effective number",
                "line",
                title,
                from_zero=True,
            )
        )
        panels.append(
            Panel(
                lines,
                "rank",
                "share",
                "a head's slots, busiest first",
                "share of the energy",
                "layer",
                title,
                from_zero=True,
            )
        )
    caption = (
        "Each value is an effective number (exp of the entropy of the normalised squared weights), averaged over "
        "heads. `slots` counts the slots used over the whole text, and `per_token` those used by one token. "
        "`directions` counts the codes' principal axes, and is 1 if all tokens have the same code. `idle` is the "
        f"fraction of slots that get under {_IDLE:.0%} of an equal share."
    )
    return Result(means_over_layers(metrics), rows, figure(*panels), caption)
