"""How the banks M_k differ from the input embedding E (arXiv:2605.06216, figures 9 and 13, and table 6)."""

import json

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_tidegsa.evaluate.finding import NotApplicable
from lit_tidegsa.evaluate.probes.bench import Bench
from lit_tidegsa.evaluate.probes.figures import Panel, figure
from lit_tidegsa.evaluate.probes.result import DECILE_AXIS, Result, Row, banded, by_group, decile_name
from lit_tidegsa.train.scores import DECILES, UNSEEN
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.files import digest

_NEIGHBOURS, _MOST_QUERIES, _EXAMPLES, _AT_ONCE = 10, 2000, 4, 512


def distance(bench: Bench) -> Result:
    banks, arch = len(bench.banks(with_tables=True).tables), bench.model.arch
    if arch.bank_size != arch.d_model:
        raise NotApplicable("its banks and its embedding differ in width, so they have no cosine; use `neighbours`")
    ids, pairs, from_input = _ids(bench), torch.zeros(banks + 1, banks + 1, dtype=torch.float64), []
    for some in bench.tracked(ids.split(_AT_ONCE)):
        unit = torch.stack([_directions(bench, table, some) for table in range(banks + 1)], 1)
        apart = (1 - unit @ unit.mT).clamp(min=0).cpu().double()
        pairs += apart.sum(0) / len(ids)
        from_input.append(apart[:, 0, 1:])
    metrics, rows, by_decile = _by_bank(bench, "distance", "cosine distance from E", ids, torch.cat(from_input))
    if banks > 1:
        metrics["between_banks"] = float(pairs[1:, 1:].triu(1).sum()) / (banks * (banks - 1) / 2)
    names = ["E", *range(banks)]
    cells = [
        {"table": one, "other": other, "distance": value}
        for one, line in zip(names, pairs.tolist(), strict=True)
        for other, value in zip(names, line, strict=True)
    ]
    heat = Panel(cells, "other", "distance", "table", "mean cosine distance", "table", kind="heat", from_zero=True)
    caption = (
        f"The cosine distance (1 − cos) between a token's rows in two tables, averaged over {len(ids):,} tokens. "
        "E is the input embedding. Unrelated tables give 1."
    )
    return Result(metrics, rows, figure(heat, by_decile), caption, digest(ids.tolist()))


def neighbours(bench: Bench) -> Result:
    ids = _ids(bench)
    queries = ids[torch.linspace(0, len(ids) - 1, min(len(ids), _MOST_QUERIES)).round().long()]
    overlap = _jaccard(_nearest(bench, queries))
    metrics, rows, panel = _by_bank(bench, "jaccard", "Jaccard overlap with E's neighbours", queries, overlap)
    caption = (
        f"The Jaccard overlap between a token's {_NEIGHBOURS} nearest neighbours by cosine in a bank and in the input "
        f"embedding E, for {len(queries):,} of {len(ids):,} tokens. Unrelated tables give about "
        f"{_NEIGHBOURS / (2 * len(ids)):.1g}."
    )
    return Result(metrics, rows, figure(panel), caption, digest(ids.tolist()))


def nearest(bench: Bench) -> Result:
    bench.banks(with_tables=True)
    tokenizer, queries = bench.tokenizer, torch.tensor(_asked(bench))
    found = _nearest(bench, queries)
    overlap, counts = _jaccard(found), bench.counts

    def spelt(token: int) -> str:
        return json.dumps(tokenizer.decode([token], after=[token]), ensure_ascii=False)

    rows: list[Row] = [
        {"token": spelt(token), "id": token, "count": None if counts is None else int(counts[token])}
        | {"table": f"bank {table - 1}" if table else "input"}
        | {"jaccard": float(overlap[index, table - 1]) if table else None}
        | {"neighbours": " ".join(map(spelt, found[index, table].tolist()))}
        for index, token in enumerate(queries.tolist())
        for table in range(found.shape[1])
    ]
    cells = [row for row in rows if row["table"] != "input"]
    heat = Panel(
        cells, "token", "jaccard", "", "Jaccard overlap with E's neighbours", "table", kind="heat", from_zero=True
    )
    caption = "Cosine neighbours, nearest first. These are examples; `neighbours` measures the whole vocabulary."
    return Result({"jaccard": float(overlap.mean())}, rows, figure(heat), caption, queries.tolist())


def _asked(bench: Bench) -> list[int]:
    """Returns the ids of `--words`, or by default some of the rarest and commonest tokens that look like words."""
    tokenizer, chosen = bench.tokenizer, []
    for word in bench.settings.words:
        spellings = tokenizer.encode([f" {word}", word])
        if not (whole := [int(ids[0]) for ids in spellings if len(ids) == 1]):
            pieces = [tokenizer.decode([one]) for one in spellings[0]]
            raise UserError(f"--words: {word!r} has no row of its own, since it is split as {pieces}")
        chosen.append(whole[0])
    if not chosen:
        ids = _ids(bench).tolist()
        ids = [one for one in ids if (text := tokenizer.decode([one]))[1:].isalpha() and text[0] == " "] or ids
        chosen = ids[:: max(1, len(ids) // (10 * _EXAMPLES))][:_EXAMPLES] + ids[-_EXAMPLES:]
    return list(dict.fromkeys(chosen))


def _ids(bench: Bench) -> Tensor:
    """Returns the ids that the model knows, rarest first if there are training counts."""
    ids, counts = bench.known.nonzero().flatten(), bench.counts
    return ids if counts is None else ids[counts[ids].argsort(stable=True)]


def _directions(bench: Bench, table: int, ids: Tensor) -> Tensor:
    """Returns rows scaled to unit length: of E for table 0, and otherwise of M_(table − 1), including its gain."""
    banks, ids = bench.banks(), ids.to(bench.subject.device)
    rows = banks.norms[table - 1](banks.tables[table - 1](ids)) if table else bench.model.embedding(ids)
    return F.normalize(rows.float(), dim=-1, eps=1e-30)


def _nearest(bench: Bench, queries: Tensor) -> Tensor:
    """Returns each query's nearest neighbours in E and in each bank, [queries, 1 + K, 10], excluding itself."""
    banks, ids, found = len(bench.banks(with_tables=True).tables), _ids(bench).to(bench.subject.device), []
    if len(ids) <= _NEIGHBOURS + 1:
        raise NotApplicable(f"the model knows only {len(ids)} tokens")
    for table in bench.tracked(range(banks + 1)):
        candidates, places = _directions(bench, table, ids), []
        for some in queries.to(ids.device).split(_AT_ONCE):
            cosines = (_directions(bench, table, some) @ candidates.T).masked_fill(some[:, None] == ids, -torch.inf)
            places.append(cosines.topk(_NEIGHBOURS).indices)
        found.append(ids[torch.cat(places)].cpu())
    return torch.stack(found, 1)


def _jaccard(found: Tensor) -> Tensor:
    shared = (found[:, 1:, :, None] == found[:, :1, None, :]).sum((2, 3)).double()
    return shared / (2 * _NEIGHBOURS - shared)


def _by_bank(
    bench: Bench, name: str, label: str, ids: Tensor, values: Tensor
) -> tuple[dict[str, float], list[Row], Panel]:
    """Averages values [tokens, K] by bank and decile, and returns the metrics, the table's rows and a panel."""
    groups = torch.full_like(ids, UNSEEN) if bench.counts is None else bench.groups()[ids]
    sums, sizes, banks = by_group(values, groups), groups.bincount(minlength=DECILES + 1), range(values.shape[1])
    metrics = banded(name, sums.mean(1), sizes)
    for bank in banks:
        metrics |= banded(f"bank_{bank}/{name}", sums[:, bank], sizes)
    rows: list[Row] = [
        {"bank": bank, "decile": "all", "types": len(ids), name: metrics[f"bank_{bank}/{name}"]} for bank in banks
    ]
    if bench.counts is None:
        return metrics, rows, Panel(rows, "bank", name, "bank", label, kind="bars")
    rows += [
        {
            "bank": bank,
            "decile": decile_name(group),
            "types": int(sizes[group]),
            name: float(sums[group, bank] / sizes[group]),
        }
        for bank in banks
        for group in groups.unique().tolist()
    ]
    return metrics, rows, Panel(rows, "decile", name, DECILE_AXIS, label, "bank", from_zero=True)
