"""What happens to the gradients between the backward pass and the optimiser. Those of TIDE's tables are sparse."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_tidegsa.ops.banks import sparse_rows
from lit_tidegsa.util.torch_private import scale_all


def average_touched_rows(tables: Sequence[nn.Parameter]) -> None:
    """The mean over ranks of the tables' sparse gradients, at the cost of the rows that any rank read.

    NCCL takes no sparse tensors. So the ranks agree on those rows, and then all-reduce them as a dense block.
    """
    gradients = [table.grad.coalesce() for table in tables if table.grad is not None]
    if not gradients:
        return
    ids = gradients[0].indices()[0]  # Every bank reads the same rows.
    read = torch.zeros(len(tables[0]), dtype=torch.uint8, device=ids.device).index_fill_(0, ids, 1)
    dist.all_reduce(read, dist.ReduceOp.MAX)
    union = read.nonzero()[:, 0]
    places, transfers = torch.searchsorted(union, ids), []
    for table in tables:
        own = gradients.pop(0).values().div_(dist.get_world_size())
        rows = own.new_zeros(len(union), own.shape[1]).index_copy_(0, places, own)
        transfers.append(dist.all_reduce(rows, async_op=True))
        table.grad = sparse_rows(union, rows, table)
    for transfer in transfers:
        transfer.wait()


def average(parameters: Sequence[nn.Parameter]) -> None:
    """Replaces the gradients with their mean over ranks, in one exchange. One that no rank has stays None."""
    parts = [one.new_zeros(one.numel()) if one.grad is None else one.grad.flatten() for one in parameters]
    present = torch.tensor([one.grad is not None for one in parameters]).to(parts[0].device, non_blocking=True)
    dist.all_reduce(flat := torch.cat([*parts, present]).float())
    *means, shares = flat.div_(dist.get_world_size()).split([*map(len, parts), len(parts)])
    for index, (one, mean) in enumerate(zip(parameters, means, strict=True)):
        if one.grad is not None or shares[index]:
            one.grad = mean.view_as(one).to(one.dtype, copy=True)


def local(x: Tensor) -> Tensor:
    """A view of this rank's slice of a sharded tensor, or the tensor itself."""
    return x.to_local() if hasattr(x, "to_local") else x


@torch.no_grad()
def clip(parameters: Iterable[nn.Parameter], limit: float | None, by_value: bool) -> Tensor:
    """Clips the gradients in place, and returns their norm before clipping."""
    numbers = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            numbers.append(parameter.grad.values())
        elif parameter.grad is not None:
            numbers.append(parameter.grad)
    slices = [local(part) for part in numbers if hasattr(part, "to_local")]
    wholes = [part for part in numbers if not hasattr(part, "to_local")]
    numbers, norm = wholes + slices, nn.utils.get_total_norm(wholes)
    if slices:
        dist.all_reduce(squares := nn.utils.get_total_norm(slices).double().square())
        norm = (squares + norm.double().square()).sqrt().float()
    if limit and by_value:
        for part in numbers:
            part.clamp_(-limit, limit)
    elif limit:
        scale_all(numbers, (limit / (norm + 1e-6)).clamp(max=1))
    return norm
