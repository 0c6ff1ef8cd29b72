"""Every use of PyTorch's private API. Read these again before widening the range of its versions."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = [
    "TorchDispatchMode",
    "allow_recompiles",
    "has_gradient_hooks",
    "hide_from_ddp",
    "in_functional_transform",
    "keep_graphs_whole",
    "of_any_length",
    "run_backward_at_once",
    "scale_all",
    "tree_leaves",
    "uncompiled",
]


def in_functional_transform() -> bool:
    """Whether the caller runs under `torch.func`, as in `vmap` or `jvp`."""
    return torch._C._are_functorch_transforms_active()


def scale_all(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """Multiplies the tensors in place, in one launch."""
    torch._foreach_mul_(list(tensors), factor)


def hide_from_ddp(module: nn.Module, names: list[str]) -> None:
    """Has DDP neither broadcast these parameters nor average their gradients."""
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)


def allow_recompiles(count: int) -> None:
    """Lets `torch.compile` keep at least this many versions of one function."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, count)


def keep_graphs_whole() -> None:
    """Stops `torch.compile` from cutting a graph at DDP's buckets. With a graph per layer, the two overlap anyway."""
    torch._dynamo.config.optimize_ddp = False


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which compiled code runs as written.

    Scoring and checks are too brief to repay graphs of their own. The compiler also remembers the shapes that it met
    and the code that it gave up on, and training would inherit both.
    """
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def of_any_length(tensor: Tensor) -> Tensor:
    """Returns the tensor, marked so that a compiled layer that takes it is not compiled again for each length."""
    if "torch._dynamo" in sys.modules and not torch.compiler.is_compiling():  # Importing the compiler takes a second.
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def run_backward_at_once(result: Tensor) -> Tensor:
    """Has autograd run the operation behind `result` as soon as it can, and not in the reverse of the forward order."""
    result.grad_fn._set_sequence_nr(2**63)  # type: ignore[union-attr]
    return result
