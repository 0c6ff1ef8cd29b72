"""Perplexity against the bytes of TIDE's tables (arXiv:2605.06216, table 5 and figure 12)."""

from typing import Any

from torch import Tensor, nn

from lit_tidegsa.evaluate.finding import NotApplicable
from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.evaluate.probes.figures import Panel, figure
from lit_tidegsa.evaluate.probes.result import Result
from lit_tidegsa.evaluate.probes.trials import ERRORS, Trials, tables_replaced
from lit_tidegsa.evaluate.tables import packed, packing_of, table_bytes

_CUTS = range(10, 100, 10)


class _HalfTable(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.rows, self.dtype = nn.Buffer(weight.detach().bfloat16()), weight.dtype

    def forward(self, ids: Tensor) -> Tensor:
        return self.rows[ids].to(self.dtype)


def bits(bench: Bench) -> Result:
    trials, banks = _trials(bench), bench.banks()
    with tables_replaced(banks, [_HalfTable(weight) for weight in banks.plain_tables()]):
        trials.run("bits_16", form="bfloat16", bytes=table_bytes(bench.model))
    for size in bench.tracked((8, 4)):
        _try(bench, trials, f"bits_{size}", f"{size}bit")
    bars = Panel(trials.rows[1:], "form", "increase", "tables", "rise in loss (nats)", kind="bars", error="error")
    caption = f"The tables are stored at each bit width, and their size in bytes includes the scales. {ERRORS}"
    return Result(trials.metrics(), trials.rows, figure(_by_size(trials, "points", "form"), bars), caption)


def rank(bench: Bench) -> Result:
    trials, width = _trials(bench), bench.model.arch.bank_size
    rises = [
        _try(bench, trials, f"cut_{cut}", f"rank:{-(-(100 - cut) * width // 100)}") | {"cut": cut}
        for cut in bench.tracked(_CUTS)
    ]
    by_cut = Panel(rises, "cut", "ppl_increase_%", "rank removed (%)", "rise in perplexity (%)", from_zero=True)
    caption = (
        f"`cut_P` keeps each table's ⌈(1 − P/100) · {width}⌉ largest singular values. The size counts both factors, "
        f"so a small cut may save no bytes. {ERRORS}"
    )
    return Result(trials.metrics(), trials.rows, figure(by_cut, _by_size(trials, "lines", None)), caption)


def _trials(bench: Bench) -> Trials:
    bench.banks(with_tables=True)
    if form := packing_of(bench.model):
        raise NotApplicable(f"the tables are already packed as {form}; probe the model that they were made from")
    dtype = str(bench.model.norm.weight.dtype).removeprefix("torch.")
    return Trials(bench, form=dtype, bytes=table_bytes(bench.model))


def _try(bench: Bench, trials: Trials, name: str, form: str) -> dict[str, Any]:
    with packed(bench.model, form):
        return trials.run(name, form=form, bytes=table_bytes(bench.model))


def _by_size(trials: Trials, kind: Any, note: str | None) -> Panel:
    rows = sorted((row | {"MB": row["bytes"] / 1e6} for row in trials.rows), key=lambda row: row["MB"])
    return Panel(rows, "MB", "ppl", "tables (MB)", "perplexity", kind=kind, note=note)
