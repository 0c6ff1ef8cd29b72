"""Probes that remove TIDE's memory (arXiv:2605.06216, figure 11), or give it the wrong token ids."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.evaluate.probes.figures import Panel, figure
from lit_tidegsa.evaluate.probes.result import Result
from lit_tidegsa.evaluate.probes.trials import ERRORS, Trials
from lit_tidegsa.train.scores import BANDS, DECILES

Swap = Callable[[Tensor], Tensor]
"""Maps the true ids of some windows, [B, T], to the ids that the memory is given."""


def removal(bench: Bench) -> Result:
    injections, trials = bench.injections(), Trials(bench)
    rows = []
    for layer, injection in bench.tracked(injections.items()):
        with _silenced([injection]):
            rows.append(trials.run(f"layer_{layer}") | {"layer": layer})
    with _silenced(injections.values()):
        rows.append(trials.run("all") | {"layer": "all"})
    panels = [
        Panel(rows, "layer", "increase", "layer without memory", "rise in loss (nats)", kind="bars", error="error"),
        Panel(rows[:-1], "layer", "ppl_increase_%", "layer without memory", "rise in perplexity (%)", log="y"),
    ]
    caption = f"This shows what the trained model depends on, not where a retrained one would need memory. {ERRORS}"
    return Result(trials.metrics(), trials.rows, figure(*panels), caption)


def identity(bench: Bench) -> Result:
    bench.banks()
    trials = Trials(bench, wrong_share=0.0)
    for name, swap in bench.tracked(_swaps(bench).items()):
        wrong: list[Tensor] = []
        with _misled(bench, swap, wrong):
            row = trials.run(name, wrong_share=None)
        row["wrong_share"] = float(torch.cat(wrong)[trials.sample.real].double().mean())
    bars = Panel(
        trials.rows[1:],
        "trial",
        "increase",
        "ids given to the memory",
        "rise in loss (nats)",
        kind="bars",
        error="error",
    )
    caption = (
        "Only the memory gets wrong ids, and the input embedding gets the true ones. `random` gives it any other "
        "token, `previous` the token before, and `same_decile` another token of the same frequency decile. `rare_only` "
        f"and `common_only` do the last for only the three rarest or the three commonest deciles. {ERRORS}"
    )
    return Result(trials.metrics(), trials.rows, figure(bars), caption)


@contextlib.contextmanager
def _silenced(injections: Iterable[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for injection in injections:
            hooks.enter_context(injection.register_forward_hook(lambda _, __, m: torch.zeros_like(m)))
        yield


@contextlib.contextmanager
def _misled(bench: Bench, swap: Swap, wrong: list[Tensor]) -> Iterator[None]:
    def mislead(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        true = arguments[0].cpu()
        wrong.append((given := swap(true)) != true)
        given = given.to(arguments[0].device)
        return given, bench.model.embedding(given)  # A bank may read the input embedding.

    with bench.banks().register_forward_pre_hook(mislead):
        yield


def _swaps(bench: Bench) -> dict[str, Swap]:
    """Returns the ways of replacing the memory's ids, by trial name.

    None of them shuffles the window, since that would show the memory future tokens.
    """
    swaps = {
        "random": _within(bench.known.long()),
        "previous": lambda ids: torch.cat([ids[:, :1], ids[:, :-1]], 1),
    }
    if bench.counts is not None:
        groups = bench.groups()
        for name, band in zip(("same_decile", "rare_only", "common_only"), BANDS.values(), strict=True):
            swaps[name] = _within((groups + 1) * torch.isin(groups, torch.arange(DECILES)[band]))
    return swaps


def _within(pools: Tensor) -> Swap:
    """Returns a swap that replaces each id with another from its pool, drawn uniformly. Ids in pool 0 are kept."""
    generator, order = torch.Generator().manual_seed(0), pools.argsort(stable=True)
    places, sizes = order.argsort(), pools.bincount()
    starts = sizes.cumsum(0) - sizes

    def swap(ids: Tensor) -> Tensor:
        pool = pools[ids]
        onward = 1 + (torch.rand(ids.shape, generator=generator, dtype=torch.float64) * (sizes[pool] - 1)).long()
        return order[starts[pool] + (places[ids] - starts[pool] + onward) % sizes[pool]].where(pool > 0, ids)

    return swap
