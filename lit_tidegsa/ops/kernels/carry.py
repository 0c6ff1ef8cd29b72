# mypy: allow-untyped-defs
"""The state pass, the only sequential part. One launch carries every stage's state, forward or backward.

    forward      R = written + erasing S         S' = kept ⊙ S + addingᵀ R
    backward    dR = (the read's) + adding dS'   dS = kept ⊙ dS' + erasingᵀ dR + (the read's)

The two are one recurrence with `erasing` and `adding` exchanged. The payload's channels are independent in it, so a
program owns a block of them. The program holds the state transposed. That makes its latest result the left operand of
both products, and a left operand stays in registers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lit_tidegsa.ops.kernels.launch import options_for
from lit_tidegsa.ops.kernels.plan import TilePlan, tiled_carry
from lit_tidegsa.ops.kernels.tiles import dot, grid, operand


class Pass(NamedTuple):
    """One stage's tensors. The buffers are described in `tiles`."""

    first: Tensor | None
    """The state to start from, [B, H, A, P]."""
    kept: Tensor
    to_update: Tensor | None
    to_state: Tensor | None
    given_updates: Tensor
    given_states: Tensor | None
    states: Tensor
    """Receives the state as it reaches each chunk."""
    updates: Tensor
    last: Tensor | None


def carry(passes: Sequence[Pass], plans: Sequence[TilePlan], batch: int, length: int, backward: bool) -> None:
    """Runs one or two state passes. Two with equal plans and dtypes share one body of code, and its shared memory."""
    types = [[None if x is None else x.dtype for x in one] for one in passes]
    alike = (plans[0], types[0]) == (plans[-1], types[-1])
    bodies = tiled_carry(*plans[: 1 if alike else 2])
    programs = [batch * body.heads * body.payload_pad // body.payload_block for body in (bodies[0], bodies[-1])]
    with torch.cuda.device_of(passes[0].kept):
        carry_kernel[(sum(programs[: len(passes)]),)](
            *(tuple(passes[0]), tuple(passes[-1]), programs[0], length),
            *(bodies[0], None if alike else bodies[1], backward),
            **options_for(bodies[0]),
        )


@triton.jit(do_not_specialize=["programs", "length"])
def carry_kernel(
    tensors, other_tensors, programs, length, plan: tl.constexpr, other_plan: tl.constexpr, BACKWARD: tl.constexpr
):
    program = tl.program_id(0)
    if other_plan is None:
        if program >= programs:
            tensors = other_tensors
        _carry(tensors, program % programs, length, plan, BACKWARD)
    elif program < programs:
        _carry(tensors, program, length, plan, BACKWARD)
    else:
        _carry(other_tensors, program - programs, length, other_plan, BACKWARD)


@triton.jit
def _carry(tensors, program, length, plan: tl.constexpr, BACKWARD: tl.constexpr):
    first, kept, to_update, to_state, given_updates, given_states, states, updates, last = tensors
    C: tl.constexpr = plan.chunk
    A: tl.constexpr = plan.address_pad
    P: tl.constexpr = plan.payload_pad
    BLOCK: tl.constexpr = plan.payload_block
    memory, start = (program // (P // BLOCK)).to(tl.int64), program % (P // BLOCK) * BLOCK
    rows, columns = start + tl.arange(0, BLOCK)[:, None], tl.arange(0, A)[None, :]
    corner, within = memory * (plan.address * plan.payload), columns * plan.payload + rows
    inside = (rows < plan.payload) & (columns < plan.address)

    state = tl.zeros([BLOCK, A], tl.float32)
    if first is not None:
        state = tl.load(first + corner + within, inside, 0.0).to(tl.float32)
    chunks = tl.cdiv(length, C)
    for step in tl.range(chunks, num_stages=plan.stages):
        index = chunks - 1 - step if BACKWARD else step
        chunk = (memory // plan.heads * chunks + index) * plan.heads + memory % plan.heads
        at_state, at_update = (chunk * P + start) * A, chunk * (C * P) + start
        rounded = operand(state, plan)
        tl.store(states + at_state + grid(BLOCK, A, A), rounded)
        update = tl.trans(tl.load(given_updates + at_update + grid(C, BLOCK, P))).to(tl.float32)
        if to_update is not None:
            update = dot(rounded, tl.trans(tl.load(to_update + chunk * (C * A) + grid(C, A, A))), update, plan)
        update = operand(update, plan)
        tl.store(updates + at_update + grid(C, BLOCK, P), tl.trans(update))
        state *= tl.load(kept + chunk * A + columns)
        if given_states is not None:
            state += tl.load(given_states + at_state + grid(BLOCK, A, A)).to(tl.float32)
        if to_state is not None:
            state = dot(update, tl.load(to_state + chunk * (C * A) + grid(C, A, A)), state, plan)
    if last is not None:
        tl.store(last + corner + within, state, inside)
