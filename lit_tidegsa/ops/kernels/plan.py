"""How one memory's work is cut into tiles, from its sizes, its type and the card.

Nothing is timed. An autotuner could choose other tiles after a restart, and they would round differently. The tiles
compile without spills at the paper's shapes, as `benchmarks/compiled.py` shows.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.nvidia.compiler import get_ptxas

from lit_tidegsa.ops.precision import tf32_allowed

WIDEST = 256
"""The largest address or payload: a program of the state pass holds a whole address in registers."""
LEAST_SHARED = 99 * 1024
"""Every card since Ampere has this much shared memory, and the largest sizes have tiles that fit it."""
SOUND_WGMMA = (13, 3)
"""The first `ptxas` that can be trusted with Hopper's asynchronous matrix products.

Release 12.8 builds their operands' addresses from registers that it never set, and every release before 13.3 may
overwrite an operand that is still being read. Triton has used a later one for Hopper since 3.9.
"""


class Card(NamedTuple):
    capability: int
    """The compute capability whose instructions the kernels use, such as 90 for sm_90."""
    shared: int
    """Bytes of shared memory that one program may have."""


def card_of(device: torch.device) -> Card:
    """Returns the GPU's compute capability and shared memory. A CPU or the meta device gets an H100's."""
    if device.type != "cuda":
        return Card(90, 227 * 1024)
    properties: Any = torch.cuda.get_device_properties(device)  # Its stub lacks the limit that a kernel may opt into.
    return as_compiled(Card(10 * properties.major + properties.minor, properties.shared_memory_per_block_optin))


def as_compiled(card: Card) -> Card:
    """Returns the card that the kernels are written for. With an older `ptxas`, Hopper gets Ampere's instructions."""
    if card.capability == 90 and tuple(map(int, get_ptxas(90).version.split("."))) < SOUND_WGMMA:
        return card._replace(capability=80)
    return card


@dataclasses.dataclass(frozen=True)
class TilePlan:
    """All that a chunkwise kernel is specialised on. The length and the batch size are no part of it."""

    card: Card
    precision: str
    """The operand type of the tensor cores: `bf16`, `tf32`, or `tf32x3`, which uses three products to match fp32."""
    heads: int
    address: int
    payload: int
    address_pad: int
    """The address size in the kernels' own buffers, padded with zeros to a power of two, as is `payload_pad`."""
    payload_pad: int
    chunk: int
    levels: int
    """log2 of the chunk size."""
    address_block: int = 0
    """The address channels per tile. `tiled` sets this field and the next two for each kernel."""
    payload_block: int = 0
    stages: int = 0
    """The number of loop iterations whose loads are in flight at once."""

    def chunks(self, like: Tensor) -> int:
        """Returns the number of chunks in a [B, T, H, D] tensor, over all its sequences and heads."""
        return like.shape[0] * ((like.shape[1] + self.chunk - 1) // self.chunk) * self.heads

    def buffer(self, like: Tensor, *shape: int) -> Tensor:
        """Allocates one matrix for each chunk of `like`, in the order [B, chunk, H] and in the operands' dtype."""
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        return like.new_empty((self.chunks(like), *shape), dtype=dtype)


def plan_for(address: Tensor, payload: int, dtype: torch.dtype) -> TilePlan:
    """Returns the plan for a memory with this address, [B, T, H, A], and payload size, that computes in `dtype`."""
    # tf32 has fp16's mantissa, and a range in which no state or gradient overflows.
    precision = {torch.bfloat16: "bf16", torch.float16: "tf32"}.get(dtype, "tf32" if tf32_allowed() else "tf32x3")
    return _plan(card_of(address.device), precision, int(address.shape[2]), int(address.shape[3]), int(payload))


@functools.cache
def _plan(card: Card, precision: str, heads: int, address: int, payload: int) -> TilePlan:
    address_pad, payload_pad = (max(16, triton.next_power_of_2(size)) for size in (address, payload))
    levels = 6 if precision == "bf16" else 5
    return TilePlan(card, precision, heads, address, payload, address_pad, payload_pad, 2**levels, levels)


@functools.cache
def tiled(plan: TilePlan, kernel: str) -> TilePlan:
    """Returns the plan with its tile sizes set for the named kernel, which runs one program per chunk."""
    family, stages = plan.card.capability // 10, 2
    if plan.precision != "bf16":
        address, payload, stages = 32, 32, 1
    elif kernel in ("prepare_kernel", "delta_kernel"):
        address, payload = 64, 128 if plan.card.shared > LEAST_SHARED else 64
    elif kernel == "oja_kernel":
        address, payload, stages = 32, 64, 2 if family == 10 else 1
    elif family == 10 and kernel == "prepare_backward_kernel":
        address, payload, stages = 16, 64, 1
    elif family == 8 and kernel == "prepare_backward_kernel":
        address, payload = 16, 16  # Wider tiles spill with Triton 3.7 or 3.8.
    else:
        # Only sm_90 and sm_100 can leave the right operand of a product in shared memory.
        address, payload = 32 if family in (9, 10) else 16, 64
    blocks = min(address, plan.address_pad), min(payload, plan.payload_pad)
    return dataclasses.replace(plan, address_block=blocks[0], payload_block=blocks[1], stages=stages)


@functools.cache
def tiled_carry(*plans: TilePlan) -> Sequence[TilePlan]:
    """The plans of the state pass, one for each of the kernel's bodies. Triton may give each its own shared memory."""
    operands = sum(2 * plan.chunk * plan.address_pad * (2 if plan.precision == "bf16" else 4) for plan in plans)
    # 40 KB of shared memory are left for changes of layout.
    stages = min(max((plans[0].card.shared - 40 * 1024) // operands, 1), 3)
    return [
        dataclasses.replace(
            plan,
            payload_block=min(plan.payload_pad, 64 if plan.precision == "bf16" and plan.address_pad <= 128 else 16),
            stages=stages,
        )
        for plan in plans
    ]
