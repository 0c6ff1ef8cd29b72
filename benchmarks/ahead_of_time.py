"""Compiles Triton kernels for a GPU that is not there, and reads what they would need of it.

    with compiled_for(CARDS["sm_90"]) as kernels:
        function_that_launches(cpu_tensors)

Nothing runs, so outputs hold garbage. Triton's own launcher specialises each kernel on its arguments, as on a GPU.
"""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from lit_tidegsa.ops.kernels.plan import Card, as_compiled

CARDS = {
    "sm_80": Card(80, 163 * 1024),
    "sm_86": Card(86, 99 * 1024),
    "sm_90": Card(90, 227 * 1024),
    "sm_100": Card(100, 227 * 1024),
}
TENSOR_MEMORY = 512
"""Columns of it that one program may have on sm_100."""


class Kernel(NamedTuple):
    name: str
    registers: int
    """A thread."""
    spilled: int
    """Bytes of stack and local memory a thread."""
    shared: int
    tensor_memory: int
    tensor_cores: tuple[str, ...]
    """The kinds of matrix instruction in its PTX."""
    atomics: bool
    unset: bool
    """Whether its machine code adds to a register that nothing has set, which is a fault of the assembler."""

    def fits(self, card: Card) -> bool:
        return self.shared <= card.shared and self.tensor_memory <= TENSOR_MEMORY


@contextlib.contextmanager
def compiled_for(card: Card) -> Iterator[list[Kernel]]:
    """Turns launches into compilations. The list gains each distinct kernel as it is first launched."""
    kernels: list[Kernel] = []
    seen: set[str] = set()
    run = JITFunction.run
    driver = SimpleNamespace(
        # Triton keeps compiled kernels by device, so the card stands in for the device's number.
        get_current_device=lambda: card,
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
    )

    def compile_only(function: JITFunction, *arguments: Any, **options: Any) -> None:
        binary = run(function, *arguments, **options | {"warmup": True})
        if binary.hash not in seen:
            seen.add(binary.hash)
            kernels.append(_inspect(binary))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch("lit_tidegsa.ops.kernels.plan.card_of", lambda device: as_compiled(card)),
    ):
        yield kernels


def _inspect(binary: Any) -> Kernel:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        disassemble = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        sass = subprocess.run(disassemble, capture_output=True, text=True, check=True).stdout
    usage = {name: int(amount) for name, amount in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", listing)}
    ptx = binary.asm["ptx"]
    return Kernel(
        name=binary.name,
        registers=usage["REG"],
        spilled=usage["STACK"] + usage["LOCAL"],
        shared=binary.metadata.shared,
        tensor_memory=getattr(binary.metadata, "tmem_size", 0) or 0,
        tensor_cores=tuple(sorted(set(re.findall(r"\b(mma(?=\.sync)|wgmma(?=\.mma)|tcgen05(?=\.mma))", ptx)))),
        atomics=re.search(r"\b(atom|red)\.", ptx) is not None,
        unset=bool(unset_registers(sass)),
    )


def unset_registers(sass: str) -> list[str]:
    """Returns the uniform registers that an addition reads before any earlier line of the listing writes them."""
    written: set[str] = set()
    unset: list[str] = []
    for operation, target, sources in re.findall(r"\*/\s+(?:@\S+ )?([\w.]+) (?:U?P\w+, )?(\w+)([^;]*);", sass):
        if operation.startswith("UIADD3"):
            unset += [name for name in re.findall(r"\bUR\d+", sources) if name not in written]
        if number := re.fullmatch(r"UR(\d+)", target):
            width = 4 if ".128" in operation else 2 if ".64" in operation or ".WIDE" in operation else 1
            written |= {f"UR{int(number[1]) + offset}" for offset in range(width)}
    return unset
