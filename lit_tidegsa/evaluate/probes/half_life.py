"""How long a memory lasts: by its decay alone, and with erasing too."""

import itertools
import math

import torch
from torch import Tensor

from lit_tidegsa.evaluate.finding import NotApplicable
from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.evaluate.probes.figures import Panel, figure, series
from lit_tidegsa.evaluate.probes.memories import memories, traces
from lit_tidegsa.evaluate.probes.result import Result, Row, means_over_layers
from lit_tidegsa.ops.recurrence import scan
from lit_tidegsa.ops.writes import Writes

_STARTS = 4
_COLUMNS = {"decay_p90": "slowest tenth", "decay_half_life": "median channel", "decay_p10": "fastest tenth"}


def half_life(bench: Bench) -> Result:
    places, span = memories(bench), bench.length // 2
    if span < 2:
        raise NotApplicable("it needs windows of at least 4 tokens")
    lags = sorted({min(span, round(2 ** (half / 2))) for half in range(2 * span.bit_length() + 1)})
    rates: dict[object, list[Tensor]] = {place: [] for place in places}
    kept: dict[object, list[Tensor]] = {place: [] for place in places}
    for found in traces(bench, places):
        for place, (writes, _) in found.items():
            rates[place].append(writes.log_decay.double().mean(1).abs().flatten(1).cpu())
            kept[place].append(_retention(writes, lags).cpu())

    metrics: dict[str, float] = {}
    rows: list[Row] = []
    curves: list[Row] = []
    for place in places:
        channels = (math.log(2) / torch.cat(rates[place]).mean(0)).sort().values
        ranked = (float(channels[round(share * (len(channels) - 1))]) for share in (0.1, 0.5, 0.9))
        low, median, high = (None if math.isinf(life) else life for life in ranked)
        curve = torch.cat(kept[place]).nanmean(0).tolist()
        own = {"decay_half_life": median, "write_half_life": _crossing(lags, curve), "retained": curve[-1]}
        metrics |= {f"{place}/{name}": value for name, value in own.items() if value is not None}
        rows.append({**place._asdict(), "decay_p10": low, "decay_p90": high, **own})
        curves += [{**place._asdict(), "lag": lag, "kept": share} for lag, share in zip(lags, curve, strict=True)]

    panels = []
    for stage in sorted({place.stage for place in places}):
        table, lines = ([row for row in some if row["stage"] == stage] for some in (rows, curves))
        lives = series(table, "layer", _COLUMNS | {"write_half_life": "a write, with erasing"})
        panels.append(Panel(lives, "layer", "value", "layer", "half-life (tokens)", "line", f"Stage {stage}", log="y"))
        panels.append(
            Panel(
                lines,
                "lag",
                "kept",
                "tokens since the write",
                "share of its norm left",
                "layer",
                f"Stage {stage}",
                log="x",
                from_zero=True,
            )
        )
    caption = (
        "`decay_half_life` is the median over channels of ln 2 / mean(−log α), and is blank with no decay. "
        "`write_half_life` is the number of tokens after which later decay and erasing leave half of a write's norm, "
        f"on average. It is blank if that takes over {span} tokens. `retained` is the fraction left after {span}."
    )
    return Result(means_over_layers(metrics), rows, figure(*panels), caption)


def _retention(writes: Writes, lags: list[int]) -> Tensor:
    """Returns the share of a write's norm that is left after each lag, [writes, lags].

    The recurrence is linear in the state, so the write a pᵀ evolves as x pᵀ, where x is a one-column state that starts
    as a and receives no further writes.
    """
    room = writes.address.shape[1] - lags[-1]
    starts = sorted({(room - 1) * (index + 1) // _STARTS for index in range(_STARTS)})

    def after(part: Tensor) -> Tensor:
        return torch.cat([part[:, start : start + lags[-1] + 1] for start in starts]).float()

    address, log_decay = after(writes.address), after(writes.log_decay)
    erase = None if writes.erase is None else after(writes.erase)
    state = (address[:, 0] / address[:, 0].norm(dim=-1, keepdim=True))[..., None]
    shares = []
    for done, lag in itertools.pairwise([0, *lags]):
        at = slice(done + 1, lag + 1)
        a, b = address[:, at], None if erase is None else erase[:, at]
        _, state = scan(a, Writes(a, torch.zeros_like(a[..., :1]), log_decay[:, at], b, None, state, False), "torch")
        shares.append(state.norm(dim=(-2, -1)).flatten())
    return torch.stack(shares, 1).double()


def _crossing(lags: list[int], kept: list[float]) -> float | None:
    """Returns the lag at which the curve first falls to 0.5, interpolating exponentially, or None if it never does."""
    for (early, more), (late, less) in itertools.pairwise(zip([0, *lags], [1.0, *kept], strict=True)):
        if less <= 0.5:
            return early + (late - early) * math.log(more / 0.5) / math.log(more / less) if less else float(early)
    return None
