"""The size of the recurrent states as a text goes on, past the training length."""

import itertools

import torch
from torch import Tensor

from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.evaluate.probes.figures import Panel, figure
from lit_tidegsa.evaluate.probes.memories import Place, memories, state_of
from lit_tidegsa.evaluate.probes.result import Result, Row, effective_number, means_over_layers
from lit_tidegsa.nn.cache import Cache


def states(bench: Bench) -> Result:
    places, length = memories(bench, mamba=True), bench.length
    end = length * (1 if bench.text.is_task else bench.reach)
    bench.require_cache(end)
    stops = sorted({length, end, *(4**power for power in range(end.bit_length()) if 4**power < end)})
    seen: dict[tuple[Place, int], list[Tensor]] = {(place, stop): [] for place in places for stop in stops}
    for (inputs,) in bench.passes(bench.sample(end, whole=True).inputs):
        cache = Cache()
        for start, stop in itertools.pairwise([0, *stops]):
            bench.model.hidden(inputs[:, start:stop], cache)
            for place, memory in places.items():
                state = state_of(memory, cache).flatten(0, 1)
                norm = state.norm(dim=(1, 2))
                rank = effective_number(torch.linalg.svdvals(state.nan_to_num(0, 0, 0)).square())
                seen[place, stop].append(torch.stack([norm, rank.where(norm.isfinite(), torch.nan)]).cpu().double())

    found: dict[tuple[Place, int], Row] = {}
    for (place, stop), parts in seen.items():
        norms, ranks = torch.cat(parts, 1)
        numbers = {"norm": norms.mean(), "largest_norm": norms.max(), "rank": ranks.mean()}
        found[place, stop] = {**place._asdict(), "tokens": stop} | {name: float(one) for name, one in numbers.items()}
    metrics: dict[str, float] = {}
    for place in places:
        at_length = found[place, length]
        metrics |= {f"{place}/{name}": at_length[name] for name in ("norm", "rank")}
        if end > length and at_length["norm"]:
            metrics[f"{place}/growth"] = found[place, end]["norm"] / at_length["norm"]

    rows = list(found.values())
    panels = [
        Panel(
            [row for row in rows if row["stage"] == stage],
            "tokens",
            column,
            "tokens read",
            name,
            "layer",
            f"Stage {stage}",
            log="x",
            mark=length,
            from_zero=True,
        )
        for stage in sorted({place.stage for place in places})
        for column, name in (("norm", "Frobenius norm of a head's state"), ("rank", "effective rank"))
    ]
    caption = (
        f"Means over heads and windows. The metrics `norm` and `rank` are at {length:,} tokens (dotted), and "
        f"`growth` is the norm at {end:,} tokens divided by `norm`. The rank is exp of the entropy of the "
        "normalised squared singular values."
    )
    return Result(means_over_layers(metrics), rows, figure(*panels), caption, length)
