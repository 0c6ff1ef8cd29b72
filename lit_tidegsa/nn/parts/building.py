"""Builds the modules that an architecture names: its mixers, its MLP and its token memories."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from lit_tidegsa.nn.config import ArchConfig, Init
from lit_tidegsa.nn.init import draw_all
from lit_tidegsa.nn.layers import Linear, RMSNorm
from lit_tidegsa.nn.parts.kinds import MEMORY, MIXER, MLP, Named
from lit_tidegsa.nn.parts.lookup import find
from lit_tidegsa.nn.parts.options import check_options, converted
from lit_tidegsa.nn.parts.outputs import output_layers, stuck_at_zero
from lit_tidegsa.nn.parts.probing import call_part, random_inputs
from lit_tidegsa.nn.seeding import Rebuild, build_reseedable, seeded
from lit_tidegsa.util.errors import SettingError
from lit_tidegsa.util.torch_private import uncompiled

_PROBE_LENGTH = 64


def check_arch_options(arch: ArchConfig) -> None:
    """Refuses an option that no part of the architecture takes, and a convolution that a mixer would go without."""
    for name in arch.mixers if arch.short_conv else ():
        if "short_conv" not in find(Named(MIXER, name)).keys_read(arch):
            raise SettingError(
                "short_conv",
                f"is true, but {name} would have no convolution. Build one with lit_tidegsa.nn.mixers.short_conv, "
                'and add "short_conv" to the mixer\'s `reads`',
            )
    for kind in (MIXER, MLP, MEMORY):
        check_options(kind, [part.name for part in arch.parts if part.kind == kind], getattr(arch, kind.options_key))


def build_part(part: Named, arch: ArchConfig, backend: str) -> Any:
    """Builds one part, and passes it those of its kind's options that it takes."""
    arguments = (arch, backend) if part.kind == MIXER else (arch,)
    build = functools.partial(find(part), *arguments, **converted(part, getattr(arch, part.kind.options_key)))
    if not part.imported:
        return build()
    outputs = functools.partial(zeroed_layers, part, arch, backend)
    module = build_reseedable(Rebuild(build, outputs, token_tables=part.kind != MIXER))
    for table in module.modules():
        if isinstance(table, nn.Embedding):
            table.sparse = False  # NCCL and most optimisers take no sparse gradient.
    return module


def zeroed_layers(part: Named, arch: ArchConfig, backend: str) -> frozenset[str]:
    """Returns the names of the layers of a user's part that count as its output projection."""
    return _zeroed_layers(part, find(part), arch, backend)


@functools.lru_cache(maxsize=64)
def _zeroed_layers(part: Named, _found: type, arch: ArchConfig, backend: str) -> frozenset[str]:
    """The class is an argument so that a module that is imported again gets a new answer."""

    def outputs(module: nn.Module, call: Callable[[], Tensor]) -> frozenset[str]:
        for inherited in module.modules():
            if isinstance(inherited, Linear | RMSNorm) and inherited.output:
                nn.init.zeros_(inherited.weight)
        return output_layers(module, call, arch.d_model)

    return frozenset(_tried(part, arch, backend, "normal", outputs))


def stuck_parameters(part: Named, arch: ArchConfig, backend: str) -> list[str]:
    """Returns the parameters of a user's part that training would leave at their start value of zero."""
    return sorted(_tried(part, arch, backend, arch.init, stuck_at_zero))


def _tried(
    part: Named,
    arch: ArchConfig,
    backend: str,
    init: Init | None,
    question: Callable[[nn.Module, Callable[[], Tensor]], Collection[str]],
) -> Collection[str]:
    """Asks a question of a copy of the part on the CPU, and of a function that runs it on a short random text."""
    with seeded(0), torch.device("cpu"), torch.inference_mode(False):
        module = build_part(part, arch, backend)
        draw_all(module, 0, init)
        x = random_inputs(part, arch, 2, _PROBE_LENGTH, torch.Generator().manual_seed(0))

        def call() -> Tensor:
            with seeded(0), uncompiled():
                return call_part(part, arch, module.eval(), x, None)[0]

        try:
            return question(module, call)
        except Exception:  # A part may need a GPU or another length. Its checks then say what is wrong, if anything is.
            return ()
