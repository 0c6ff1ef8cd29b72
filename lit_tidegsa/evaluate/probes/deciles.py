"""Loss by the frequency of the target (arXiv:2605.06216, figures 5 and 7)."""

import torch

from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.evaluate.probes.figures import Panel, figure
from lit_tidegsa.evaluate.probes.result import DECILE_AXIS, Result, Row, banded, by_group, decile_name
from lit_tidegsa.train.scores import UNSEEN
from lit_tidegsa.util.files import digest


def deciles(bench: Bench) -> Result:
    groups, counts = bench.groups(), bench.counts
    assert counts is not None
    sample = bench.sample()
    nats, found = bench.nats(sample.inputs, sample.targets)[sample.scored], groups[sample.targets[sample.scored]]
    sums, tokens = by_group(nats, found), by_group(torch.ones_like(nats), found)
    metrics = banded("loss", sums, tokens)
    rows: list[Row] = []
    for group in groups.unique().tolist():
        own, loss = counts[groups == group], float(sums[group] / tokens[group]) if tokens[group] else None
        if loss is not None:
            metrics["loss_unseen" if group == UNSEEN else f"loss_decile_{group}"] = loss
        rows.append(
            {
                "decile": decile_name(group),
                "types": len(own),
                "least_count": int(own.min()),
                "most_count": int(own.max()),
            }
            | {"targets": int(tokens[group]), "loss": loss}
        )
    curve = Panel(rows, "decile", "loss", DECILE_AXIS, "loss (nats)")
    sizes = Panel(rows, "decile", "targets", DECILE_AXIS, "targets scored", log="y")
    caption = (
        "Each decile has a tenth of the token types seen in training; the counts are of the training split. "
        "The rare deciles have few targets, so their losses are noisy."
    )
    return Result(metrics, rows, figure(curve, sizes), caption, digest(groups.tolist()), (curve,))
