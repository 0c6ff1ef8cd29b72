"""The small parts that every block is made of. Their parameters are empty until `init.initialise` draws them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tidegsa.nn.cache import Cache
from lit_tidegsa.nn.costs import Cost
from lit_tidegsa.nn.init import STD, Generators


def widened(x: Tensor) -> Tensor:
    """`x` in at least fp32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def l2(x: Tensor) -> Tensor:
    """x / sqrt(Σx² + 1e-6) over the last dimension, in at least fp32: a rounded address could exceed unit length."""
    x = widened(x)
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


class Linear(nn.Module):
    """[..., inputs] to [..., outputs]."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None

    def draw(self, generators: Generators) -> None:
        self.weight.normal_(0, STD, generator=generators("weight"))
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def own_cost(self, seq_len: int) -> Cost:
        return Cost(flops=2 * self.weight.numel())


class LowRank(nn.Module):
    """Two linear maps through `rank`."""

    def __init__(self, inputs: int, rank: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.down = Linear(inputs, rank)
        self.up = Linear(rank, outputs, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.up(self.down(x))


class Table(nn.Module):
    """One row for each token id."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))

    def draw(self, generators: Generators) -> None:
        self.weight.normal_(0, STD, generator=generators("weight"))

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)

    def own_cost(self, seq_len: int) -> Cost:
        return Cost(lookup_params=self.weight.numel())


class RMSNorm(nn.Module):
    """x / sqrt(mean(x²) + eps) times a gain, computed in at least fp32."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps

    def draw(self, generators: Generators) -> None:
        self.weight.fill_(1)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(widened(x), self.weight.shape, widened(self.weight), self.eps).to(self.weight.dtype)


class ShortConv(nn.Module):
    """A causal depthwise convolution over [B, T, channels], then SiLU."""

    WIDTH = 4

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, self.WIDTH))

    def draw(self, generators: Generators) -> None:
        self.weight.uniform_(-0.5, 0.5, generator=generators("weight"))

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        tail = None if cache is None else cache.states.get(self)
        x = F.pad(x, (0, 0, self.WIDTH - 1, 0)) if tail is None else torch.cat([tail, x], dim=1)
        if cache is not None:
            cache.states[self] = x[:, 1 - self.WIDTH :].clone()
        return F.silu(F.conv1d(x.mT, self.weight, groups=x.shape[-1]).mT)

    def own_cost(self, seq_len: int) -> Cost:
        return Cost(flops=2 * self.weight.numel())


class SwiGLU(nn.Module):
    """The MLP: down(SiLU(gate x) ⊙ up x)."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = Linear(width, hidden)
        self.up = Linear(width, hidden)
        self.down = Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))
