"""The GDN2 and OJA2 baselines: GSA2's layer with one stage and no slots. With coupled gates they are KDA and OJA."""

from typing import ClassVar

from torch import Tensor

from lit_tidegsa.nn.cache import Cache
from lit_tidegsa.nn.config import ArchConfig, Rule
from lit_tidegsa.nn.mixers.decay import ValueDecay
from lit_tidegsa.nn.mixers.features import l2
from lit_tidegsa.nn.mixers.memory import MemoryMixer, Side, Stage, as_value


class _OneStage(MemoryMixer):
    rule: ClassVar[Rule]
    side: ClassVar[Side]

    def __init__(self, arch: ArchConfig, backend: str) -> None:
        super().__init__(arch, backend)
        self.stage = Stage(arch, backend, self.side, self.rule, arch.key_size, arch.value_size, ValueDecay)

    def recall(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, cache: Cache | None) -> Tensor:
        writes = self.stage(x, l2(k), as_value(v, self.rule), cache)
        return self.stage.memory.read(l2(q, self.stage.scale), writes, cache)


class Gdn2(_OneStage):
    reads = MemoryMixer.reads | {"gsa2.value_gates", "gsa2.scaling"}
    rule, side = "delta2", "value"


class Oja2(_OneStage):
    reads = MemoryMixer.reads | {"gsa2.key_gates", "gsa2.scaling"}
    rule, side = "oja2", "key"
