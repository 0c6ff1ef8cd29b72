"""Runs Triton kernels on the CPU for the length of a `with` block.

Triton reads TRITON_INTERPRET when it decorates a function, its own included, so with that variable a process can either
interpret or compile, and its children inherit the choice. Here the functions stay as they are, and their launches are
handed to the same interpreter.
"""

import contextlib
import functools
import types
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
_cast, _dot = Builder.cast_impl, Builder.create_dot
_load, _store, _convert = Builder.create_masked_load, Builder.create_masked_store, interpreter._implicit_cvt


@contextlib.contextmanager
def interpreted():
    """Kernels take CPU tensors, and round as a GPU does. `triton.knobs.runtime.interpret` is true meanwhile."""
    # The interpreter redoes each integer sum in 64 bits, for a check that it then does not make.
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    with (
        mock.patch.dict(vars(triton.knobs.runtime), interpret=True),
        mock.patch.multiple(JITFunction, run=_launch, __call__=_call),
        mock.patch.multiple(Builder, cast_impl=_cast_to_nearest, create_dot=_dot_as_tensor_cores),
        mock.patch.object(interpreter.interpreter_builder, "options", options),
    ):
        yield


@contextlib.contextmanager
def after_copies(copies):
    """Inside `interpreted`, runs each launch as the end of a batch that has `copies` more like it in front.

    Only the last copy's programs run, so the others take no memory. An access outside the launch's tensors raises,
    which is what an offset that wraps leads to.
    """
    launch = types.SimpleNamespace()

    def run(kernel, *arguments, grid, **options):
        named = dict(zip(kernel.arg_names, arguments, strict=False))
        named |= {name: named[name] * (copies + 1) for name in named.keys() & {"batch", "programs"}}
        launch.skipped, launch.tensors = copies * grid[0], []
        launch.shared = {table.data_ptr() for table in named.get("spans", ())}
        return _launch(kernel, *named.values(), grid=grid, **options)

    def convert(argument):
        converted = _convert(argument)
        if isinstance(argument, torch.Tensor):
            launch.tensors.append((argument.data_ptr(), argument.data_ptr() + argument.nbytes))
            if argument.data_ptr() not in launch.shared:
                converted.handle.data -= np.uint64(copies * argument.nbytes)
        return converted

    def program(builder, axis):
        return Handle(np.array([launch.skipped + builder.grid_idx[axis]], np.int32), tl.int32)

    def inside(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if used.size and not any(start <= used.min() and used.max() < stop for start, stop in launch.tensors):
            raise IndexError("an access outside the launch's tensors")
        return pointers

    with (
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(interpreter, "_implicit_cvt", convert),
        mock.patch.multiple(
            Builder,
            create_get_program_id=program,
            create_masked_load=lambda self, at, mask, *rest: _load(self, inside(at, mask), mask, *rest),
            create_masked_store=lambda self, at, x, mask, *rest: _store(self, inside(at, mask), x, mask, *rest),
        ),
    ):
        yield


@functools.cache
def _twin(function):
    return interpreter.InterpretedFunction(function)


def _launch(kernel, *arguments, **options):
    # The interpreter replaces the built-ins of the modules that the kernel's file imports. Triton's own functions,
    # such as tl.sum, reach theirs through tl.core.
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"core": tl.core}))
    try:
        with np.errstate(all="ignore"):
            return _twin(kernel.fn).run(*arguments, **options)
    finally:
        scope.restore()


def _call(function, *arguments, **keywords):
    return _twin(function.fn).rewrite()(*arguments, **keywords)


def _widened(x):
    return (x.data.astype(np.uint32) << 16).view(np.float32) if x.dtype == tl.bfloat16 else x.data


def _cast_to_nearest(builder, x, to):
    """The interpreter truncates to bf16."""
    if (x.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):
        return Handle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
    if (x.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
        return Handle(_widened(x), tl.float32)
    return _cast(builder, x, to)


def _dot_as_tensor_cores(builder, left, right, total, precision, *rest):
    """The interpreter multiplies the bit patterns of bf16 as integers, and takes tf32 for fp32."""

    def operand(x):
        if x.dtype == tl.float32 and precision.name == "TF32":
            return Handle((x.data.view(np.uint32) & 0xFFFFE000).view(np.float32), tl.float32)
        return Handle(_widened(x).astype(np.float32), tl.float32)

    return _dot(builder, operand(left), operand(right), total, precision, *rest)
