"""One copy of a part with random parameters, whose calls can be repeated exactly."""

import contextlib
import copy
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import lit_tidegsa
from lit_tidegsa.nn.cache import Cache
from lit_tidegsa.nn.costs import count_costs
from lit_tidegsa.nn.draws import STD
from lit_tidegsa.nn.init import draw_all
from lit_tidegsa.nn.parts.checks.parts import CannotRunError, CheckedPart
from lit_tidegsa.nn.parts.kinds import Named
from lit_tidegsa.nn.parts.probing import call_part, random_inputs
from lit_tidegsa.nn.seeding import seeded
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.torch_private import uncompiled

Draw = Callable[[Tensor, torch.Generator], Tensor]
"""Gives a parameter a random value, from its start value."""

_BOOKKEEPING = vars(nn.Module()).keys() - {"_buffers"}
_LIBRARIES = [Path(package.__file__ or "").parent for package in (torch, lit_tidegsa)]


@dataclass(frozen=True)
class Compute:
    """Where a part runs, and in which types."""

    device: torch.device
    weights: torch.dtype = torch.float32
    products: torch.dtype = torch.float32
    """The dtype of matrix products. Under autocast, it is narrower than that of the weights."""

    @property
    def eps(self) -> float:
        """The size of a rounding error. In a run in fp64, a part may still do some of its work in fp32."""
        return max(torch.finfo(self.products).eps, torch.finfo(torch.float32).eps)


def _signed(start: Tensor, generator: torch.Generator) -> Tensor:
    spread = start[0].numel() ** -0.5 if start.ndim > 1 and start.numel() else 1
    return spread * torch.randn(start.shape, generator=generator, dtype=start.dtype)


def _open(start: Tensor, generator: torch.Generator) -> Tensor:
    """Draws a matrix around zero, and any other parameter from [0.25, 0.75].

    Gains, gates and rates in that range close no ReLU or clamp, and let no recurrence grow.
    """
    if sum(size > 1 for size in start.shape) > 1:
        return _signed(start, generator)
    return 0.25 + torch.rand(start.shape, generator=generator).to(start.dtype) / 2


def _near_start(start: Tensor, generator: torch.Generator) -> Tensor:
    """Draws a value close to the initial one.

    This keeps a part's slow decays, and keeps each parameter within the range in which it makes sense.
    """
    share = torch.rand(start.shape, generator=generator)
    return torch.where(start == 0, STD * share, start * (1 - share / 100))


DRAWS: tuple[Draw, ...] = (_open, _signed, _near_start)


class Specimen:
    """A part built for the checks. No call touches the global random generators."""

    def __init__(self, part: CheckedPart, compute: Compute) -> None:
        self.part, self.compute = part, compute
        self.generator = torch.Generator().manual_seed(0)
        self.seed = 0
        """The seed of the random numbers that the part draws in each call."""
        self.loss: Tensor | None = None
        """The auxiliary loss of the last call in training mode."""
        with naming_failures(part, "when it was built"), torch.inference_mode(False), seeded(0, compute.device):
            self.module = part.build()
            draw_all(self.module, 0, "normal")
            self._start = [parameter.detach().clone() for parameter in self.module.parameters()]
            self.module.to(compute.device)
            if compute.weights != torch.float32:
                self.module.to(compute.weights)
            self._built = self._copied({module: vars(module) for module in self.module.modules()})

    def draws(self, length: int) -> Iterator[None]:
        """Gives the parameters each set of random values in turn, leaving out those that make the part overflow."""
        x, usable = self.inputs(1, length), False
        for draw in DRAWS:
            with torch.no_grad():
                for parameter, start in zip(self.module.parameters(), self._start, strict=True):
                    if parameter.is_floating_point() or parameter.is_complex():
                        parameter.copy_(draw(start, self.generator))
            if self.afresh(x).isfinite().all():
                usable = True
                yield
        if not usable:
            raise self.part.error(
                f"gives NaN or infinity on {length:,} random tokens, even near its start values, so it cannot be "
                "checked. Look for an overflow, or a row of scores that is fully masked",
                CannotRunError,
            )

    def costs(self, length: int) -> dict[str, int | float]:
        with naming_failures(self.part, "when its costs were counted"):
            return count_costs(self.module, length, tokens=1)

    def inputs(self, rows: int, length: int) -> Tensor:
        x = random_inputs(self.part, self.part.arch, rows, length, self.generator)
        return x.to(self.compute.device, self.compute.weights if x.is_floating_point() else None)

    def jitter(self, x: Tensor, size: float = 1) -> Tensor:
        """Returns factors that move each number of `x` by about `size` rounding errors."""
        if not x.is_floating_point():
            return torch.ones_like(x)
        step = min(size * self.compute.eps, 0.05)
        return (1 + step * torch.randn(x.shape, generator=self.generator, dtype=torch.float64)).to(x)

    def rounding(self, x: Tensor, y: Tensor, training: bool) -> Tensor:
        """Returns [B, T]: how far rounding alone moves `y`, the output for `x`, at or before each position."""
        moved = [gap(self.afresh(x * self.jitter(x), training), y) for _ in range(2)]
        least = self.compute.eps * y.abs().amax(-1)
        # The smaller of two, because now and then a rounding error tips a choice such as a top-k.
        return torch.minimum(*(one.maximum(least).cummax(1).values for one in moved))

    def reset(self) -> None:
        """Undoes whatever calls have stored on the part."""
        with torch.inference_mode(False):
            for module, attributes in self._copied(self._built).items():
                for name in vars(module).keys() - _BOOKKEEPING:
                    del vars(module)[name]
                vars(module).update(attributes)

    def afresh(self, x: Tensor, training: bool = False) -> Tensor:
        self.reset()
        return self(x, training)

    def __call__(self, x: Tensor, training: bool = False, cache: Cache | None = None) -> Tensor:
        """Calls the part as training does, or as scoring does."""
        device, weights, products = self.compute.device, self.compute.weights, self.compute.products
        where = f"on an input of {list(x.shape)} in {'training' if training else 'eval'} mode ({device}, {products})"
        with (
            naming_failures(self.part, where),
            torch.inference_mode(False),
            torch.set_grad_enabled(training),
            torch.autocast(device.type, products if products != weights else None, enabled=products != weights),
            seeded(self.seed, device),
            uncompiled(),
        ):
            given = x.detach().requires_grad_(training and x.is_floating_point()).clone()
            y, loss = call_part(self.part, self.part.arch, self.module.train(training), given, cache)
        shape = [*x.shape[:2], self.part.arch.d_model]
        if not isinstance(y, Tensor) or list(y.shape) != shape or not y.is_floating_point():
            found = f"{y.dtype} of {list(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise self.part.error(f"returned {found} {where}. Return one real tensor of {shape}", CannotRunError)
        if loss is not None and not (isinstance(loss, Tensor) and loss.shape in (x.shape[:1], x.shape[:2])):
            found = str(list(loss.shape)) if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise self.part.error(
                f"returned {found} as its auxiliary loss {where}. Return one value per row, [B] or [B, T]: a loss over "
                "the whole batch would change with data.micro_batch_size and with the number of devices",
                CannotRunError,
            )
        if training:
            self.loss = None if loss is None else loss.detach().double()
        return y.detach().to(torch.promote_types(y.dtype, torch.float32), copy=True)

    def _copied(self, held: dict[nn.Module, dict[str, Any]]) -> dict[nn.Module, dict[str, Any]]:
        """Copies each module's buffers and plain attributes. Parameters and modules are shared."""
        shared: dict[int, Any] = {id(one): one for one in (*held, *self.module.parameters(), self.part.arch)}

        def copied(value: object) -> object:
            try:
                return copy.deepcopy(value, shared)
            except Exception:  # A lock or a handle, say.
                return value

        return {
            module: {name: copied(value) for name, value in attributes.items() if name not in _BOOKKEEPING}
            for module, attributes in held.items()
        }


def gap(a: Tensor, b: Tensor) -> Tensor:
    """Returns [B, T]: the largest difference at each position, or infinity where only one output is finite."""
    return (a - b).abs().nan_to_num(torch.inf, torch.inf).where(a.isfinite() | b.isfinite(), 0).amax(-1)


@contextlib.contextmanager
def naming_failures(part: Named, where: str) -> Iterator[None]:
    """Turns an error in a part's code into a message with the part's name and the line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))]
        line = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        cause = str(error).strip().partition("\n")[0]
        problem = f"{part.name} raised {type(error).__name__}{line} {where}: {cause}"
        raise CannotRunError(part.kind.key, problem) from error
