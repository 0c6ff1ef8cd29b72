"""The recurrence by the kernels of flash-linear-attention 0.6.2, an optional extra."""

import importlib.util
import os

import torch
from torch import Tensor

from lit_tidegsa.ops.segment import LOG_DECAY_FLOOR
from lit_tidegsa.ops.writes import Writes

ADDRESS_SIZES = (64, 128, 256)
"""The slot counts that FLA's own GSA2 layer accepts."""


def unsupported(address_size: int, payload_size: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """Why FLA cannot run a memory of these sizes, if it cannot."""
    if importlib.util.find_spec("fla") is None:
        return "flash-linear-attention is not installed (pip install 'lit_tidegsa[fla]')"
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return f"its kernels need a CUDA GPU, and the device is {device.type}"
    if dtype == torch.float64:
        return "its kernels have no fp64"
    if address_size not in ADDRESS_SIZES:
        return f"it takes 64, 128 or 256 slots or address channels, not {address_size}"
    # Importing it registers Triton's allocator for the thread, so this cannot be left to a trial.
    importlib.import_module("fla.ops")
    return None


def scan(query: Tensor, writes: Writes) -> tuple[Tensor, Tensor]:
    """Takes and returns what `reference.scan` does."""
    from fla.ops import gated_oja_rule2, gdn2

    dtype, state = writes.narrow, writes.state
    address = writes.address if writes.oja else writes.address.to(dtype)
    query, payload = query.to(dtype), writes.payload.to(dtype)
    erase = torch.zeros_like(address, dtype=dtype) if writes.erase is None else writes.erase.to(dtype)
    write = torch.ones_like(payload) if writes.write is None else writes.write.to(dtype)
    # FLA subtracts running sums of the log-decay, which −inf would turn into NaN.
    gates = writes.log_decay.float().clamp(min=LOG_DECAY_FLOOR), erase, write
    if not writes.oja:
        return gdn2.chunk_gdn2(query, address, payload, *gates, scale=1.0, initial_state=state, output_final_state=True)
    state = None if state is None else state.mT
    out, state = gated_oja_rule2.chunk_gated_oja_rule2(
        query, payload, address, *gates, scale=1.0, initial_state=state, output_final_state=True
    )
    return out, state.mT
