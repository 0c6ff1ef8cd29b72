"""Held-out metrics, from sums of the loss by how often each target occurs in training."""

import math

import torch
from torch import Tensor

DECILES = 10
UNSEEN = DECILES
"""The group of the token types that the training split lacks."""

BANDS = {"": slice(None), "_rare": slice(3), "_common": slice(DECILES - 3, DECILES)}
"""The groups that a metric's ending stands for, as in `loss_rare`."""
_GROUPS = {
    **{f"loss{ending}": range(DECILES + 1)[band] for ending, band in BANDS.items()},
    **{f"loss_decile_{decile}": range(decile, decile + 1) for decile in range(DECILES)},
}
NAMES = (*_GROUPS, "ppl", "bpb", "accuracy", "tokens")


def frequency_groups(counts: Tensor) -> Tensor:
    """Each id's decile among the types seen in training, from 0 for the rarest, with ties by id; or `UNSEEN`."""
    order = counts.argsort(stable=True)
    seen = order[counts[order] > 0]
    groups = torch.full_like(counts, UNSEEN)
    groups[seen] = torch.arange(len(seen)) * DECILES // len(seen)
    return groups


def summarise(
    nats: list[float], hits: list[float], tokens: list[float], split_tokens: int, split_bytes: int
) -> dict[str, float]:
    """Returns the metrics, given each group's summed loss, hits and targets. A metric with no targets is left out."""
    scores = {}
    for name, groups in _GROUPS.items():
        if count := sum(tokens[group] for group in groups):
            scores[name] = sum(nats[group] for group in groups) / count
    if scores:
        scores |= {"tokens": sum(tokens), "accuracy": sum(hits) / sum(tokens)}
        if scores["loss"] < 700:  # Beyond this, exp overflows.
            scores["ppl"] = math.exp(scores["loss"])
        if sum(tokens) == split_tokens and split_bytes:  # Only the whole split's bytes are known.
            scores["bpb"] = sum(nats) / math.log(2) / split_bytes
    return scores
