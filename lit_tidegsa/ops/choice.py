"""Chooses the back end for a `KernelJob`. A kernel is chosen only once it has matched PyTorch on the device itself.

A kernel that is right on one card can give wrong gradients on another, or under another Triton, and training would go
on without a sign of it.
"""

import contextlib
import contextvars
import functools
import importlib.util
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lit_tidegsa.util.errors import UserError

BACKENDS = ("auto", "reference", "torch", "triton", "fla")
KERNEL_DEVICES = ("cuda",)
"""The device types on which `auto` looks for a kernel."""
TOLERANCES = {torch.bfloat16: 0.05, torch.float16: 0.02, torch.float32: 0.01, torch.float64: 1e-8}
"""The relative error that a kernel may have, by compute type. Tensor cores round even fp32 operands, to 11 bits."""

Normal = Callable[..., Tensor]
"""`normal(*shape)` draws an fp32 tensor on the trial's device, from a generator of its own."""

log = logging.getLogger("lit_tidegsa")


@dataclass(frozen=True)
class KernelJob:
    """A computation that a kernel can do in place of PyTorch. A subclass is a frozen dataclass of its sizes.

    Equal jobs are checked once per process. Messages name a job by `str(job)`.
    """

    part: ClassVar[str]
    """One word for what it computes."""
    kernels: ClassVar[tuple[str, ...]]
    """The kernels that can do it, in the order that `auto` prefers. Every job also takes `torch` and `reference`."""

    def unsupported(self, kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
        """Returns why the kernel cannot run this job, or None if it is worth a trial.

        The meta device stands for an H100.
        """
        raise NotImplementedError

    def inputs(self, normal: Normal, dtype: torch.dtype) -> dict[str, Tensor]:
        """Returns the input tensors for a trial, in the dtypes that they have in a model that computes in `dtype`."""
        raise NotImplementedError

    def run(self, backend: str, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Runs the job and returns its outputs by name. A trial compares them, and every float input's gradient."""
        raise NotImplementedError


def choose_backend(name: str) -> str:
    """Returns `name`, or raises `UserError` if it is no back end. `choose` resolves `auto` later, for each device."""
    if name not in BACKENDS:
        raise UserError(f"there is no back end {name!r}. Choose from: {', '.join(BACKENDS)}.")
    return name


def choose(job: KernelJob, name: str, device: torch.device, dtype: torch.dtype) -> str:
    """Returns the back end that runs `job` when the user asked for `name`. A kernel that the job lacks means `auto`.

    The meta device gets what an H100 would with the packages that are installed here, if every check passed.
    """
    if name in ("reference", "torch"):
        return name
    if device.type == "meta":
        return next(
            (kernel for kernel in _candidates(job, name) if not job.unsupported(kernel, device, dtype)), "torch"
        )
    if name not in job.kernels and device.type not in KERNEL_DEVICES:
        return "torch"
    # A check must run, not be traced. Decorating `_checked` would import the compiler, which takes a second.
    return (torch.compiler.disable(_checked) if torch.compiler.is_compiling() else _checked)(job, name, device, dtype)


def why_no_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why no Triton kernel can compute in this type on this device, or None if one can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type not in ("cuda", "meta") and not importlib.import_module("triton").knobs.runtime.interpret:
        return "it needs a CUDA GPU"
    return "it has no fp64" if dtype == torch.float64 else None


def refusal(job: KernelJob, kernel: str, cause: str) -> UserError:
    return UserError(f"the {kernel} back end cannot run {job}: {cause}. Use the back end auto or torch.")


def _candidates(job: KernelJob, name: str) -> tuple[str, ...]:
    return (name,) if name in job.kernels else job.kernels


@functools.cache
def _checked(job: KernelJob, name: str, device: torch.device, dtype: torch.dtype) -> str:
    for kernel in _candidates(job, name):
        try:
            if cause := job.unsupported(kernel, device, dtype):
                level = logging.INFO
            else:
                # The caller may be inside autocast, inference mode or a checkpoint. A new thread is in none of them.
                with ThreadPoolExecutor(1) as pool:
                    trial = pool.submit(contextvars.copy_context().run, _mismatch, job, kernel, device, dtype)
                level, cause = logging.WARNING, trial.result()
        except Exception as error:
            level, cause = logging.WARNING, f"it failed with {type(error).__name__}: {str(error).strip().rstrip('.')}"
            if _is_broken(device):
                raise UserError(
                    f"the {kernel} back end crashed the GPU in its check of {job}, and no other can take over: "
                    f"{cause.splitlines()[0]}. Use the back end torch."
                ) from error
        if cause is None:
            return kernel
        if kernel == name:
            raise refusal(job, kernel, cause)
        log.log(level, f"Falling back from the {kernel} back end for {job}: {cause}.")
    return "torch"


def _is_broken(device: torch.device) -> bool:
    """Whether a fault such as an illegal memory access has made every later CUDA call of this process fail."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


def _mismatch(job: KernelJob, kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        found, expected = (_trial(job, backend, device, dtype) for backend in (kernel, "torch"))
        for name, wanted in expected.items():
            if found[name].shape != wanted.shape:
                return f"its {name} has shape {list(found[name].shape)}, not {list(wanted.shape)}"
            # The norm shows a small error everywhere, and the largest entry a gross one in a single tile.
            gap = found[name] - wanted
            error = torch.maximum(gap.norm() / wanted.norm(), gap.abs().max() / wanted.abs().max() / 2).item()
            if gap.any() and not error <= TOLERANCES[dtype]:
                return f"its {name} differs from PyTorch's by {error:.2g}, where {dtype} allows {TOLERANCES[dtype]:g}"
    return None


def _trial(job: KernelJob, backend: str, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.float32)

    inputs = job.inputs(normal, dtype)
    leaves = {name: x.requires_grad_() for name, x in inputs.items() if x.is_floating_point()}
    results = job.run(backend, inputs)
    loss = torch.stack([(y * normal(*y.shape)).sum().double() for y in results.values()]).sum()
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    results |= {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {name: value.detach().to_dense().double() for name, value in results.items()}
