"""Softmax attention with rotary positions and grouped key-value heads, as in Llama; optionally over a window."""

from fractions import Fraction

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_tidegsa.nn.cache import Cache
from lit_tidegsa.nn.config import ArchConfig
from lit_tidegsa.nn.costs import Cost
from lit_tidegsa.nn.layers import Linear, widened
from lit_tidegsa.nn.mixers import Mixer


class Attention(Mixer):
    reads = frozenset({"n_heads", "n_kv_heads", "head_dim", "rope_theta"})

    def __init__(self, arch: ArchConfig, backend: str) -> None:
        super().__init__(arch, backend)
        self.heads, self.kv_heads, self.size = arch.n_heads, arch.kv_heads, arch.head_size
        self.theta = arch.rope_theta
        self.window: int | None = None
        self.q = Linear(arch.d_model, self.heads * self.size)
        self.k = Linear(arch.d_model, self.kv_heads * self.size)
        self.v = Linear(arch.d_model, self.kv_heads * self.size)
        self.out = Linear(self.heads * self.size, arch.d_model)

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        cache = cache or Cache()
        stop = cache.length + x.shape[1]
        q, k, v = (part(x).unflatten(-1, (-1, self.size)).transpose(1, 2) for part in (self.q, self.k, self.v))
        at = cache.positions(cache.length, stop, x.device)
        q, k = self._rotate(q, at), self._rotate(k, at)
        if self in cache.states:
            k, v = (torch.cat(pair, dim=2) for pair in zip(cache.states[self], (k, v), strict=True))
        window = self.window or stop
        cache.states[self] = k[:, :, -window:], v[:, :, -window:]

        mask = None
        if cache.length or cache.padding is not None or window < stop:
            key_at = cache.positions(stop - k.shape[2], stop, x.device)[:, None, None, :]
            back = at[:, None, :, None] - key_at
            # Filler sees itself, because a softmax over no keys is NaN.
            mask = (back == 0) | ((back > 0) & (back < window) & (key_at >= 0))
        o = F.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, is_causal=mask is None, enable_gqa=self.kv_heads != self.heads
        )
        return self.out(o.transpose(1, 2).flatten(2))

    def own_cost(self, seq_len: int) -> Cost:
        window = min(self.window or seq_len, seq_len)
        mean_keys = Fraction(window * (window + 1) // 2 + (seq_len - window) * window, seq_len)
        return Cost(flops=4 * self.heads * self.size * mean_keys, state=2 * self.kv_heads * self.size * window)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """Turn channel i and channel i + D/2 of x, [B, H, T, D], by position × theta^(−2i/D)."""
        first, second = widened(x).chunk(2, dim=-1)
        exponents = torch.arange(0, self.size, 2, device=x.device, dtype=first.dtype) / self.size
        angles = positions[:, None, :, None] * self.theta**-exponents
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class SlidingWindowAttention(Attention):
    reads = Attention.reads | {"window"}

    def __init__(self, arch: ArchConfig, backend: str) -> None:
        super().__init__(arch, backend)
        self.window = arch.window
