"""AdamW for models whose token tables have sparse gradients."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw as adamw_update

from lit_tidegsa.train.gradients import local


class AdamW(torch.optim.AdamW):
    """It also takes sparse gradients, and gives the update that the dense ones would."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, fused=True)
        self.touched_only: set[Tensor] = set()
        """The tables in which a row with no gradient keeps its value and its moments."""
        self._zeros: dict[torch.Size, Tensor] = {}

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        apart = [
            (table, table.grad, group)
            for group in self.param_groups
            for table in group["params"]
            if table.grad is not None and (table.grad.is_sparse or table in self.touched_only)
        ]
        for table, *_ in apart:
            table.grad = None
        super().step()
        with torch.no_grad():
            for table, gradient, group in apart:
                (self._update_touched if table in self.touched_only else self._update_all)(table, gradient, group)
                table.grad = gradient

    def _update_all(self, table: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        """Updates every row. Tables of one shape share one dense gradient buffer, which is zeroed after each use."""
        ids, rows = _rows(gradient)
        if table.shape not in self._zeros:
            self._zeros[table.shape] = torch.zeros_like(table)
        zeros = self._zeros[table.shape]
        _update(group, table, zeros.index_copy_(0, ids, rows), *self._state(table, group))
        zeros.index_fill_(0, ids, 0)

    def _update_touched(self, table: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        """Updates only the rows with a gradient other than zero, which leaves out a row that only padding read."""
        ids, rows = _rows(local(gradient))
        touched = rows.any(1)
        ids, rows = ids[touched], rows[touched]
        *moments, step = self._state(table, group)
        wholes = list(map(local, (table, *moments)))
        weights, first, second = parts = [whole[ids] for whole in wholes]
        _update(group, weights, rows, first, second, step)
        for whole, part in zip(wholes, parts, strict=True):
            whole.index_copy_(0, ids, part)

    def _state(self, table: Tensor, group: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the state in the layout of `torch.optim.AdamW`, so that each can resume the other's checkpoint."""
        if not (state := self.state[table]):
            state["step"] = torch.zeros((), device=table.device if group["fused"] else "cpu")
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(table), torch.zeros_like(table)
        return state["exp_avg"], state["exp_avg_sq"], state["step"]


def _update(group: dict[str, Any], weights: Tensor, grad: Tensor, first: Tensor, second: Tensor, step: Tensor) -> None:
    settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "fused", "amsgrad", "maximize")}
    settings |= dict(zip(("beta1", "beta2"), group["betas"], strict=True))
    adamw_update([weights], [grad], [first], [second], [], [step], **settings)


def _rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    if not gradient.is_sparse:
        return torch.arange(len(gradient), device=gradient.device), gradient
    gradient = gradient.coalesce()
    return gradient.indices()[0], gradient.values()
