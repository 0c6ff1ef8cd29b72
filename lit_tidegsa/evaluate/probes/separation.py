"""How far apart two confusable words lie in one context, by layer (arXiv:2605.06216, figures 2 and 6)."""

import contextlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_tidegsa.evaluate.finding import NotApplicable
from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.evaluate.probes.figures import Panel, figure
from lit_tidegsa.evaluate.probes.pairs import built_in_pairs, read_pairs
from lit_tidegsa.evaluate.probes.result import Result, Row
from lit_tidegsa.evaluate.scoring import opening_of
from lit_tidegsa.util.files import digest

_MEASURES = {"raw": "‖u − v‖", "normalised": "distance at unit length"}
_LAYER_AXIS = "layer (−1 is the input)"


def separation(bench: Bench) -> Result:
    tokenizer = bench.tokenizer
    pairs = read_pairs(Path(bench.settings.pairs)) if bench.settings.pairs else built_in_pairs()
    texts: list[list[int]] = []
    members: dict[tuple[str, str], list[int]] = {}
    for pair in pairs:
        both = tokenizer.encode([pair.context + pair.first, pair.context + pair.second])
        first, second = ([*(opening_of(bench.subject) or [tokenizer.end_of_text]), *map(int, ids)] for ids in both)
        if first != second:
            kind = "one_token" if first[:-1] == second[:-1] else "split"
            members.setdefault((pair.group, kind), []).append(len(texts) // 2)
            texts += [first, second]
    if not texts:
        raise NotApplicable("the tokenizer gives the two words of every pair the same tokens")
    distances = _distances(bench, texts)

    metrics: dict[str, float] = {}
    rows: list[Row] = []
    for (group, kind), chosen in sorted(members.items()):
        for layer, means in enumerate(distances[chosen].mean(0).tolist(), -1):
            found = dict(zip(_MEASURES, means, strict=True))
            rows.append({"group": group, "words": kind, "pairs": len(chosen), "layer": layer, **found})
            for place in ("input" if layer < 0 else f"layer_{layer}", "last"):
                metrics |= {f"{group}/{kind}/{place}/{name}": value for name, value in found.items()}

    groups = {
        group: [row for row in rows if row["group"] == group] for group in dict.fromkeys(row["group"] for row in rows)
    }
    drawn = list(groups)[:6]
    across = min(3, len(drawn))
    panels = [
        Panel(
            [row | {"line": f"{row['words'].replace('_', ' ')} ({row['pairs']})"} for row in groups[group]],
            "layer",
            name,
            _LAYER_AXIS,
            label,
            "line",
            group,
            from_zero=True,
        )
        for at in range(0, len(drawn), across)
        for name, label in _MEASURES.items()
        for group in drawn[at : at + across]
    ]
    curves = tuple(
        Panel(
            [row for row in groups[group] if row["words"] == kind],
            "layer",
            name,
            _LAYER_AXIS,
            label,
            title=f"{group}, {kind}",
        )
        for name, label in _MEASURES.items()
        for group, kind in sorted(members)
    )
    caption = (
        "Mean distance between the residual streams at each word's last token; `normalised` scales both to unit length "
        "first, so that growing norms do not count as separation. `one_token` pairs differ in that token alone. "
        "`split` pairs also differ before it, and may even share it, so they are reported separately."
    )
    if lost := len(pairs) - len(texts) // 2:
        caption += f" {lost} pairs are left out because both words get the same tokens."
    return Result(
        metrics, rows, figure(*panels, columns=max(2, across)), caption, digest([texts, list(members.items())]), curves
    )


def _distances(bench: Bench, texts: list[list[int]]) -> Tensor:
    """Returns the raw and normalised distances between the last tokens of texts 2i and 2i + 1.

    The shape is [pairs, 1 + layers, 2].
    """
    inputs = pad_sequence([torch.tensor(ids) for ids in texts], batch_first=True)
    found = []
    streams: list[Tensor] = []
    with contextlib.ExitStack() as hooks:
        # Token memories add to the stream between the layers, so it is taken where the next module reads it.
        for reader in (*bench.model.layers, bench.model.norm):
            hooks.enter_context(reader.register_forward_pre_hook(lambda _, arguments: streams.append(arguments[0])))
        # A row holds both texts of a pair, so that they are always in the same forward pass.
        for ids, ends in bench.passes(
            inputs.view(len(texts) // 2, -1), torch.tensor(list(map(len, texts))).view(-1, 2) - 1
        ):
            streams.clear()
            bench.model.hidden(ids.view(ends.numel(), -1))
            states = torch.stack([stream[torch.arange(ends.numel()), ends.flatten()] for stream in streams], 1).float()
            apart = [(some[::2] - some[1::2]).norm(dim=-1) for some in (states, F.normalize(states, dim=-1))]
            found.append(torch.stack(apart, -1).cpu().double())
    return torch.cat(found)
