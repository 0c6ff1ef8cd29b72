"""How one memory's work is cut into tiles, from its sizes, its type and the card."""

import dataclasses
import functools

import torch
import triton
from torch import Tensor

WIDEST = 256
"""The largest address or payload: a program of the state pass holds a whole address in registers."""
SMALLEST_CARD = 99 * 1024
"""Bytes of shared memory. Every card since Ampere has this much, and the smallest tiles fit it."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that a chunkwise kernel is specialised on. The length and the batch size are no part of it."""

    heads: int
    address: int
    payload: int
    address_pad: int
    """The sizes in the kernels' own buffers: powers of two, filled out with zeros."""
    payload_pad: int
    chunk: int
    levels: int
    """log2 of the chunk."""
    address_block: int
    payload_block: int
    carry_block: int
    """Payload channels that one program of the state pass owns."""
    carry_stages: int
    """Chunks that it keeps in flight."""
    precision: str
    """What tensor cores are given: `bf16`, `tf32`, or `tf32x3`, which takes three products to be as exact as fp32."""

    def chunks(self, like: Tensor) -> int:
        """How many there are in a [B, T, H, D] tensor, over all its sequences and heads."""
        return like.shape[0] * ((like.shape[1] + self.chunk - 1) // self.chunk) * self.heads

    def buffer(self, like: Tensor, *shape: int) -> Tensor:
        """One matrix for each chunk of `like`, in the order [B, chunk, H] and in the type of the operands."""
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        return like.new_empty((self.chunks(like), *shape), dtype=dtype)


def shared_memory(device: torch.device) -> int:
    """Bytes that one program may have. The interpreter plans as for an A100."""
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin if device.type == "cuda" else 166912


def plan_for(address: Tensor, payload: int, dtype: torch.dtype) -> Plan:
    """For a memory with this address, [B, T, H, A], that computes in `dtype`."""
    if dtype == torch.bfloat16:
        precision = "bf16"
    else:
        # tf32 has fp16's mantissa, and a range in which no state or gradient overflows.
        rounded = dtype == torch.float16 or torch.backends.cuda.matmul.fp32_precision == "tf32"
        precision = "tf32" if rounded else "tf32x3"
    return _plan(int(address.shape[2]), int(address.shape[3]), int(payload), precision, shared_memory(address.device))


@functools.cache
def _plan(heads: int, address: int, payload: int, precision: str, shared: int) -> Plan:
    address_pad, payload_pad = (max(16, triton.next_power_of_2(size)) for size in (address, payload))
    half = precision == "bf16"
    chunk = 64 if half else 32
    return Plan(
        heads=heads,
        address=address,
        payload=payload,
        address_pad=address_pad,
        payload_pad=payload_pad,
        chunk=chunk,
        levels=chunk.bit_length() - 1,
        address_block=min(address_pad, 32),
        payload_block=min(payload_pad, 64 if half else 32),
        carry_block=min(payload_pad, 64 if half and address_pad <= 128 else 16),
        carry_stages=2,
        precision=precision,
    )
