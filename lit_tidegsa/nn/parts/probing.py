"""Calls a part of any kind on its own, as a map from [B, T, …] to [B, T, d_model]."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from lit_tidegsa.nn.cache import Cache
from lit_tidegsa.nn.config import ArchConfig
from lit_tidegsa.nn.memories import TokenMemory
from lit_tidegsa.nn.parts.kinds import MIXER, MLP, Named


def with_loss(returned: Any) -> tuple[Any, Any]:
    """Splits what a part returned into its output and its auxiliary loss, which is None if it gave none."""
    return returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, None)


def random_inputs(part: Named, arch: ArchConfig, rows: int, length: int, generator: torch.Generator) -> Tensor:
    """Returns token ids [B, T, 1] for a token memory, and otherwise [B, T, d].

    Each row of the latter has its own mean, so that an average over many positions still differs between rows.
    """
    if part.kind not in (MIXER, MLP):
        return torch.randint(arch.vocab_size or 1, (rows, length, 1), generator=generator)
    width = arch.d_model
    x = torch.randn(rows, length, width, generator=generator) + torch.randn(rows, 1, width, generator=generator) / 2
    return x * (0.5 + torch.rand(rows, length, 1, generator=generator))


def call_part(part: Named, arch: ArchConfig, module: nn.Module, x: Tensor, cache: Cache | None) -> tuple[Any, Any]:
    """Returns the part's output and its auxiliary loss."""
    if isinstance(module, TokenMemory):
        return _through_empty_layers(module, arch, x, cache)
    return with_loss(module(x, cache) if part.kind == MIXER else module(x))


def _through_empty_layers(memory: TokenMemory, arch: ArchConfig, ids: Tensor, cache: Cache | None) -> tuple[Any, Any]:
    """Runs a memory as the decoder does. The embedding is a fixed function of the id, and the layers add nothing.

    What the memory adds to an attention's values is folded into the stream, so that it shows in the output.
    """
    waves = torch.arange(1, arch.d_model + 1, device=ids.device, dtype=torch.float64).sqrt()
    dtype = next((one.dtype for one in memory.parameters() if one.is_floating_point()), torch.float32)
    embedded = h = ((ids + 1) * waves).sin().to(dtype)
    read, loss = with_loss(memory(ids[..., 0], embedded, cache))
    for index in range(arch.n_layers):
        h = memory.before_layer(index, h, read)
        if (values := memory.values(index, h, read)) is not None:
            pieces = nn.functional.pad(values, (0, -values.shape[-1] % arch.d_model)).split(arch.d_model, -1)
            h = functools.reduce(torch.add, pieces, h)
        h = memory.after_layer(index, h, read)
    return h, loss
