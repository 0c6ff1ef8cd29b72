"""Launches the kernels that give each chunk a program."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lit_tidegsa.ops.kernels import dense
from lit_tidegsa.ops.kernels.decay import span_tables
from lit_tidegsa.ops.kernels.plan import TilePlan, tiled

OPTIONS = {"enable_fp_fusion": True}
"""The compiler options of every launch. They are explicit because Triton warns that this default is about to change."""


def options_for(plan: TilePlan) -> dict[str, Any]:
    """Returns the compiler options of a kernel with matrix products. `arch` picks their instructions, not the GPU."""
    return OPTIONS | {"arch": f"sm{plan.card.capability}"}


def over_chunks(kernel: Any, plan: TilePlan, inputs: Sequence[Tensor | None], *outputs: Tensor | None) -> None:
    """Launches a kernel with one program per chunk.

    The first input is [B, T, H, D]. The grid has one axis, because CUDA limits the other axes to 65,535 programs.
    """
    like, *rest = dense(inputs)
    plan = tiled(plan, kernel.__name__)
    spans = span_tables(plan.chunk, plan.precision == "bf16", like.device)
    with torch.cuda.device_of(like):
        kernel[(plan.chunks(like),)](
            like, *rest, *outputs, spans, like.shape[1], plan, num_stages=plan.stages, **options_for(plan)
        )
