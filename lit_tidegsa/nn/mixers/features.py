"""What the gated-memory mixers make of their input before a memory sees it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tidegsa.nn.cache import Cache
from lit_tidegsa.nn.config import ArchConfig
from lit_tidegsa.nn.costs import Cost
from lit_tidegsa.nn.init import Generators
from lit_tidegsa.nn.layers import Linear, LowRank, widened


def l2(x: Tensor) -> Tensor:
    """x / sqrt(Σx² + 1e-6) over the last dimension, in at least fp32: a rounded address could exceed unit length."""
    x = widened(x)
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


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


class Features(nn.Module):
    """conv(W x), or conv(lowrank(x)) with a rank: [B, T, d] to [B, T, H, size]."""

    def __init__(self, arch: ArchConfig, size: int, rank: int | None = None) -> None:
        super().__init__()
        self.size, channels = size, arch.n_heads * size
        self.project = Linear(arch.d_model, channels) if rank is None else LowRank(arch.d_model, rank, channels)
        self.conv = ShortConv(channels)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        return self.conv(self.project(x), cache).unflatten(-1, (-1, self.size))
