"""Mixers: the part of a layer that moves information between positions."""

import pkgutil
from typing import ClassVar

from torch import Tensor, nn

from lit_tidegsa.nn.cache import Cache
from lit_tidegsa.nn.config import MIXERS, ArchConfig


class Mixer(nn.Module):
    """Maps [B, T, d] to [B, T, d] causally, and keeps what it needs for the next call in `cache.states[self]`."""

    reads: ClassVar[frozenset[str]] = frozenset()
    """The dotted keys of `model.arch` that affect it. A study refuses an arm that sets a key nothing reads."""

    def __init__(self, arch: ArchConfig, backend: str) -> None:
        super().__init__()

    def forward(self, x: Tensor, cache: Cache | None) -> Tensor:
        raise NotImplementedError


def mixer_class(name: str) -> type[Mixer]:
    """The class behind a name in `model.arch.mixers`."""
    return pkgutil.resolve_name(MIXERS[name])
