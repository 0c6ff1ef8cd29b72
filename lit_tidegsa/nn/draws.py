"""The start values of matrices and tables, under each value of `model.arch.init`."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

STD = 0.02


def named_generator(name: str) -> torch.Generator:
    """Returns a random generator whose seed is a hash of `name`."""
    return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little"))


@dataclass(frozen=True)
class Draws:
    """Fills the parameters of one module. Each method takes the parameter's name within that module."""

    seed: int
    path: str
    by_fan_in: bool

    def generator(self, name: str) -> torch.Generator:
        return named_generator(f"{self.seed}/{self.path}.{name}")

    def normal(self, weight: Tensor, name: str, deviation: float = STD) -> None:
        weight.normal_(0, deviation, generator=self.generator(name))

    def matrix(self, weight: Tensor, name: str, output: bool = False) -> None:
        """Fills a matrix [outputs, inputs]. `output` says that it is a block's output projection, or the head."""
        if self.by_fan_in and output:
            weight.zero_()
        else:
            self.normal(weight, name, max(1, weight.shape[-1]) ** -0.5 if self.by_fan_in else STD)

    def table(self, weight: Tensor, name: str) -> None:
        self.normal(weight, name, 1 if self.by_fan_in else STD)
