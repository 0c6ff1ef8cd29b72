"""Gated Slot Attention-2 (arXiv:2610.02816): two memories that share a slot code w.

u = key_rule(q, k, w)        h = activation(u)        o = value_rule(h, w, v)
"""

from torch import Tensor, nn

from lit_tidegsa.nn.cache import Cache
from lit_tidegsa.nn.config import ArchConfig, Gsa2Config
from lit_tidegsa.nn.mixers.decay import KeyDecay, ValueDecay
from lit_tidegsa.nn.mixers.features import Features, l2
from lit_tidegsa.nn.mixers.memory import MemoryMixer, Stage, as_value


class Gsa2(MemoryMixer):
    reads = MemoryMixer.reads | {f"gsa2.{key}" for key in Gsa2Config.types()}

    def __init__(self, arch: ArchConfig, backend: str) -> None:
        super().__init__(arch, backend)
        self.config = config = arch.gsa2
        self.code = Features(arch, config.slots, rank=arch.code_size)
        self.key_stage = Stage(arch, backend, "key", config.key_rule, arch.key_size, config.slots, KeyDecay)
        self.activation = {"silu": nn.SiLU(), "softmax": nn.Softmax(-1), "identity": nn.Identity()}[config.activation]
        self.value_stage = Stage(arch, backend, "value", config.value_rule, config.slots, arch.value_size, ValueDecay)
        self.key_stage.memory.pair_with(self.value_stage.memory)

    def recall(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, cache: Cache | None) -> Tensor:
        w = l2(self.code(x, cache))
        keys, values = self.key_stage, self.value_stage
        first, second = keys(x, l2(k), w, cache), values(x, w, as_value(v, self.config.value_rule), cache)
        return keys.memory.read_through(l2(q, keys.scale), first, self._between, values.memory, second, cache)

    def _between(self, u: Tensor) -> Tensor:
        h, scale = self.activation(u), self.value_stage.scale
        return l2(h, scale) if self.config.readout_norm else h * scale
