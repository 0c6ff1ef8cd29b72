"""What a decoder remembers between calls while decoding."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class Cache:
    """Pass one to successive calls of a decoder, each with the tokens that follow those it has seen."""

    padding: Tensor | None = None
    """[B]: how many tokens at the start of each row are filler, for prompts of unequal length."""
    length: int = 0
    """Tokens seen so far, filler included."""
    states: dict[nn.Module, Any] = field(default_factory=dict)
    """Each module's own entry."""

    def positions(self, start: int, stop: int, device: torch.device) -> Tensor:
        """[B or 1, stop − start]: where these columns stand in each row's own text. Filler is negative."""
        columns = torch.arange(start, stop, device=device)[None]
        return columns if self.padding is None else columns - self.padding.to(device)[:, None]
