"""The small modules that every block is made of. Their parameters are empty until `init.initialise` draws them."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tidegsa.nn.costs import Cost
from lit_tidegsa.nn.draws import Draws
from lit_tidegsa.nn.roles import Role
from lit_tidegsa.ops.norm import to_length
from lit_tidegsa.ops.precision import compute_dtype, widened


class Linear(nn.Module):
    """[..., inputs] to [..., outputs]. `output` marks the head or a block's output projection, for its start value."""

    roles: ClassVar[dict[str, Role]] = {"weight": "matrix"}
    cast: Tensor | None = None
    """The weight in autocast's type, while a training step keeps such a copy for its micro-batches."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False, output: bool = False) -> None:
        super().__init__()
        self.output = output
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def draw(self, draws: Draws) -> None:
        draws.matrix(self.weight, "weight", self.output)
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.operand(), self.bias)

    def operand(self) -> Tensor:
        """Returns the weight, or the copy of it that autocast would make."""
        if self.cast is not None and torch.is_grad_enabled() and self.cast.dtype == compute_dtype(self.weight):
            return self.cast
        return self.weight

    def own_cost(self, seq_len: int) -> Cost:
        return Cost(flops=2 * self.weight.numel())


class LowRank(nn.Module):
    """A low-rank linear map, from `inputs` down to `rank` and up to `outputs`."""

    def __init__(self, inputs: int, rank: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.down = Linear(inputs, rank)
        self.up = Linear(rank, outputs, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.up(self.down(x))


class Table(nn.Module):
    """One row for each token id. A `deviation` fixes its initial standard deviation, whatever `model.arch.init`."""

    roles: ClassVar[dict[str, Role]] = {"weight": "table"}

    def __init__(self, rows: int, width: int, deviation: float | None = None) -> None:
        super().__init__()
        self.deviation = deviation
        self.weight = nn.Parameter(torch.empty(rows, width))

    def draw(self, draws: Draws) -> None:
        if self.deviation is None:
            draws.table(self.weight, "weight")
        else:
            draws.normal(self.weight, "weight", self.deviation)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)

    def own_cost(self, seq_len: int) -> Cost:
        return Cost(lookup_params=self.weight.numel())


class RMSNorm(nn.Module):
    """x / sqrt(mean(x²) + eps) times a gain, computed in at least fp32. `output` is as in `Linear`."""

    def __init__(self, width: int, eps: float, output: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps, self.output = eps, output

    def draw(self, draws: Draws) -> None:
        self.weight.fill_(0 if self.output and draws.by_fan_in else 1)

    def forward(self, x: Tensor) -> Tensor:
        x, gain = widened(x), self.weight
        if x.is_cpu:  # PyTorch fuses it only on GPUs.
            return (to_length(x, len(gain) ** 0.5, len(gain) * self.eps) * gain).to(gain.dtype)
        return F.rms_norm(x, gain.shape, widened(gain), self.eps).to(gain.dtype)
