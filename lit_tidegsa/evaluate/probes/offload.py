"""Decoding with TIDE's tables on disk, which arXiv:2605.06216 proposes and does not measure."""

import contextlib
import resource
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from lit_tidegsa.data.stamps import cache_folder
from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.evaluate.probes.disk_table import DiskTable, mapped_bytes, write_table
from lit_tidegsa.evaluate.probes.figures import Panel, figure, series
from lit_tidegsa.evaluate.probes.result import Result, Row
from lit_tidegsa.evaluate.probes.timing import hardware, now
from lit_tidegsa.evaluate.probes.trials import tables_replaced
from lit_tidegsa.evaluate.tables import table_bytes
from lit_tidegsa.nn.cache import Cache
from lit_tidegsa.util.errors import UserError

_PERCENTS = (0, 1, 5, 25, 50)
_WARMING_TOKENS = 16_384
_METRICS = ("ms", "p99_ms", "lookup_ms", "hit_rate", "resident_bytes", "disk_bytes", "logit_error")


def offload(bench: Bench) -> Result:
    bench.banks(with_tables=True)
    bench.require_cache(bench.length)
    batch, steps = bench.batch, bench.tokens or 1
    # The last windows are decoded, and the others fill the row caches, as earlier requests would have.
    windows = -(-steps // bench.length) * batch
    bench.tokens = windows * bench.length + _WARMING_TOKENS
    inputs = bench.sample(whole=True).inputs.to(bench.subject.device)
    if len(inputs) < batch:
        raise UserError(f"--batch: the text has only {len(inputs)} windows of {bench.length:,} tokens")
    windows = min(windows, len(inputs) // batch * batch)
    warming, decoded = inputs[:-windows].flatten(), inputs[-windows:].view(batch, -1)[:, :steps]
    with _on_disk(bench) as (folder, variants):
        rows = _decode(bench, folder, variants, warming, decoded)
    in_ram = not rows[1]["disk_bytes"]
    for row in rows[1:] if in_ram else ():
        row |= dict.fromkeys(("ms", "p99_ms", "lookup_ms"))

    metrics = {f"{row['tables']}/{name}": row[name] for row in rows for name in _METRICS if row.get(name) is not None}
    cached = [row | {"percent": percent} for percent, row in zip(_PERCENTS, rows[1:], strict=True)]
    for row in cached:
        row |= {"memory": rows[0]["ms"], "MB": row["resident_bytes"] / 1e6, "whole": rows[0]["resident_bytes"] / 1e6}
    axis = "row cache (% of the rows)"
    times = series(cached, "percent", {"ms": "from disk", "memory": "in memory", "lookup_ms": "look-ups alone"})
    sizes = series(cached, "percent", {"MB": "from disk", "whole": "in memory"})
    panels = [
        Panel(times, "percent", "value", axis, "ms per step", "line", from_zero=True),
        Panel(cached, "percent", "hit_rate", axis, "hit rate", from_zero=True),
        Panel(sizes, "percent", "value", axis, "resident tables (MB)", "line", from_zero=True),
    ]
    machine = hardware(bench.model.norm.weight)
    caption = (
        f"Timed over {decoded.shape[1]} steps of real text at batch size {batch}, after {len(warming):,} other tokens "
        "filled the caches. `cache_P` holds P% of each table's rows. Mapped pages are dropped after every step, so a "
        "miss goes to the disk. `resident_bytes` is the cache plus the pages of one step, `disk_bytes` what the system "
        f"read per step, and `logit_error` the largest difference from the tables in memory. On {machine}."
    )
    if in_ram:
        panels = panels[1:]
        caption += (
            f" The system counted no reads from {cache_folder()}, so there are no times for tables on disk. For those, "
            "set TIDEGSA_CACHE to a folder on a local disk under Linux."
        )
    return Result(metrics, rows, figure(*panels), caption, machine)


@contextlib.contextmanager
def _on_disk(bench: Bench) -> Iterator[tuple[Path, dict[str, list[DiskTable]]]]:
    """Writes the tables to files, and yields their folder and a list of `DiskTable`s for each cache size.

    The files go beside the token cache, since the temporary folder is often in RAM.
    """
    like, rows, width = bench.model.norm.weight.detach(), bench.vocab_size, bench.model.arch.bank_size
    with contextlib.ExitStack() as stack:
        try:
            cache_folder().mkdir(parents=True, exist_ok=True)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tables-", dir=cache_folder())))
            paths = [folder / f"{bank}.bin" for bank in range(len(bench.banks().tables))]
            for table, path in zip(bench.banks().tables, paths, strict=True):
                write_table(table, rows, like.device, path)
        except OSError as error:
            raise UserError(f"cannot write the tables to {cache_folder()} ({error}); set TIDEGSA_CACHE") from None
        yield (
            folder,
            {
                f"cache_{percent}": [
                    stack.enter_context(contextlib.closing(DiskTable(path, like, width, rows * percent // 100)))
                    for path in paths
                ]
                for percent in _PERCENTS
            },
        )


def _decode(
    bench: Bench, folder: Path, variants: dict[str, list[DiskTable]], warming: Tensor, decoded: Tensor
) -> list[Row]:
    """Times decoding with the tables in memory and with each variant on disk, and returns a row for each.

    The variants take turns at each step, so that whatever slows the machine slows them all.
    """
    model, banks, device, steps = bench.model, bench.banks(), decoded.device, decoded.shape[1]
    on_disk = [table for tables in variants.values() for table in tables]
    for table in bench.tracked(on_disk):
        for ids in warming.split(1024) if len(table.cached) and len(warming) else ():
            table(ids)
        table.hits, table.misses, table.ms = 0, 0, 0.0
    for table in on_disk:
        table.drop_pages()
    model(decoded[:, :1], Cache())

    everyone: dict[str, Sequence[nn.Module]] = {"memory": list(banks.tables), **variants}
    seen: dict[str, list[tuple[float, ...]]] = {name: [] for name in everyone}
    for step in bench.tracked(range(steps)):
        if step % bench.length == 0:
            caches = {name: Cache() for name in everyone}
        logits = {}
        for name, tables in everyone.items():
            with tables_replaced(banks, tables):
                blocks, start = _blocks_read(), now(device)
                logits[name] = model(decoded[:, step : step + 1], caches[name])
                ms, read = now(device) - start, 512 * (_blocks_read() - blocks)
            # This is sampled at only a few steps, since reading the system's list of mappings takes longer than a step.
            pages = mapped_bytes(folder) if name in variants and step % -(-steps // 4) == 0 else 0
            seen[name].append((ms, read, pages, float((logits[name] - logits["memory"]).abs().max())))
            for table in variants.get(name, ()):
                table.drop_pages()

    rows: list[Row] = []
    for name, numbers in seen.items():
        times, reads, mapped, errors = np.array(numbers).T
        rows.append({"tables": name, "ms": float(np.median(times)), "p99_ms": float(np.quantile(times, 0.99))})
        if own := variants.get(name):
            rows[-1] |= {
                "lookup_ms": sum(table.ms for table in own) / steps,
                "hit_rate": own[0].hits / (own[0].hits + own[0].misses),
                "resident_bytes": sum(table.cached.nbytes for table in own) + int(mapped.max()),
                "disk_bytes": float(reads.mean()),
                "logit_error": float(errors.max()),
            }
    rows[0]["resident_bytes"] = table_bytes(model)
    return rows


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock
