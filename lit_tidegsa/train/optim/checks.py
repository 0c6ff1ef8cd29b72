"""Checks a run's optimiser and schedule before it trains, on a few made-up parameters."""

import io
import math
import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from lit_tidegsa.config.optim import OptimConfig
from lit_tidegsa.config.run import ModelConfig, RunConfig
from lit_tidegsa.nn.parts.checks.parts import PartError
from lit_tidegsa.nn.parts.checks.specimen import naming_failures
from lit_tidegsa.nn.parts.kinds import OPTIMISER, Named
from lit_tidegsa.nn.parts.lookup import find
from lit_tidegsa.nn.parts.options import check_options
from lit_tidegsa.nn.roles import Role
from lit_tidegsa.nn.seeding import seeded
from lit_tidegsa.train.optim.optimiser import Optimiser, shared_arguments
from lit_tidegsa.train.optim.schedules import schedule_of
from lit_tidegsa.util.console import log

_SHAPES: list[tuple[Role, tuple[int, ...]]] = [
    ("matrix", (16, 8)),
    ("matrix", (8, 16)),
    ("table", (24, 8)),
    ("head", (24, 8)),
    ("vector", (8,)),
]
_STEPS, _MOST_RATES = 24, 2000


def check_optim(config: RunConfig, device: torch.device) -> None:
    """Raises a `SettingError` if the optimiser or the schedule of a resolved config would give a wrong run."""
    optim, max_steps = config.model.optim, config.trainer.max_steps
    for part in optim.parts:
        options = optim.options if part.kind == OPTIMISER else optim.schedule_options
        check_options(part.kind, [part.name], options)
        if part.imported or options:
            with naming_failures(part, "when it was tried"), torch.inference_mode(False), seeded(0, device):
                problem = (
                    _optimiser_fault(optim, device) if part.kind == OPTIMISER else _schedule_fault(optim, max_steps)
                )
            if problem:
                raise PartError(part.kind.key, f"{part.name} {problem}")
        if part.imported and part.kind == OPTIMISER:
            with naming_failures(part, "when it was tried"), torch.inference_mode(False), seeded(0, device):
                for caution in _cautions(config.model, device):
                    log.warning(f"{part.name} {caution}")


def _cautions(model: ModelConfig, device: torch.device) -> Iterator[str]:
    """Yields a warning for each recorded setting that the user's optimiser ignores or treats unlike AdamW."""
    optim, rate, decay = model.optim, 0.01, 0.1
    taken = shared_arguments(find(Named(OPTIMISER, str(optim.name))), optim).keys() - optim.options.keys()
    for key in ("betas", "eps"):
        if f"optim.{key}" in model.departures() and key not in taken and not optim.adamw_has_tables:
            yield f"is not given model.optim.{key}, so that setting has no effect"
    if not optim.weight_decay:
        return
    even = replace(optim, matrix_lr_ratio=1, table_lr_ratio=1)
    free, decayed = (
        _trained(replace(even, weight_decay=one, table_weight_decay=one), device, lambda _: rate) for one in (0, decay)
    )
    ratio = float(1 - (decayed * free).sum() / free.square().sum()) / (rate * decay * _STEPS)
    if torch.equal(free, decayed):
        yield "ignores model.optim.weight_decay, so a comparison with it is also one of weight decay"
    elif ratio > 3:
        yield (
            f"shrinks the weights about {ratio:.0f} times as fast as AdamW does with the same weight decay, as if it "
            "were added to the gradient. Tune model.optim.weight_decay, or set it to 0 in every arm"
        )


def _optimiser_fault(optim: OptimConfig, device: torch.device) -> str | None:
    def trained(rate: float, resumed: bool = False) -> Tensor:
        return _trained(optim, device, lambda step: rate * (1 if step < _STEPS // 2 else 0.5), resumed)

    if callable(getattr(_start(optim, device)[1].inner[0], "eval", None)):
        return "has train() and eval(), which a run never calls, so the wrong weights would be scored and saved"
    rate = optim.lr or 1e-3
    start, unbroken = _trained(optim, device, lambda _: 0), trained(rate)
    if torch.allclose(start, unbroken, rtol=0, atol=0, equal_nan=True) and unbroken.isfinite().all():
        return (
            "takes the same steps at a learning rate of 0, so no schedule or tuning would reach it. In step(), update "
            "each parameter with its group's 'lr'"
        )
    try:
        resumed = trained(rate, resumed=True)
    except pickle.UnpicklingError:
        return "keeps objects in its state that a checkpoint cannot hold. Keep tensors, numbers and lists of them"
    if not torch.allclose(resumed, unbroken, rtol=1e-5, atol=1e-7, equal_nan=True):
        return (
            "takes different steps after its state_dict is loaded again, so a resumed run would differ. Keep all that "
            "changes in self.state[parameter] or in its groups, and draw random numbers from PyTorch's generator"
        )
    return None


def _start(optim: OptimConfig, device: torch.device) -> tuple[list[nn.Parameter], Optimiser]:
    generator = torch.Generator().manual_seed(0)
    roles = {nn.Parameter(torch.randn(shape, generator=generator).to(device)): role for role, shape in _SHAPES}
    return list(roles), Optimiser(roles, optim)


def _trained(optim: OptimConfig, device: torch.device, rate: Callable[[int], float], resumed: bool = False) -> Tensor:
    """Returns the weights that the named optimiser has, after steps on random gradients."""
    weights, optimiser = _start(optim, device)
    for step in range(_STEPS):
        if resumed and step == _STEPS // 2 + 1:
            torch.save([[one.detach() for one in weights], optimiser.state_dict()], file := io.BytesIO())
            values, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            weights, optimiser = _start(optim, device)
            for weight, value in zip(weights, values, strict=True):
                weight.detach().copy_(value)
            optimiser.load_state_dict(state)
        with seeded(step, device):
            for weight in weights:
                weight.grad = 0.1 * torch.randn_like(weight)
            optimiser.set_rate(rate(step))
            optimiser.step()
    return torch.cat([one.detach().flatten() for group in optimiser.inner[0].param_groups for one in group["params"]])


def _schedule_fault(optim: OptimConfig, max_steps: int) -> str | None:
    schedule, steps = schedule_of(optim), sorted({*range(1, max_steps, -(-max_steps // _MOST_RATES)), max_steps})
    shares = {step: schedule(step, max_steps) for step in steps}
    for step, share in shares.items():
        if share is None or not math.isfinite(share) or share < 0:
            return (
                f"gives {share} at step {step} of {max_steps}. Return a fraction of the peak learning rate, from 0 up"
            )
    for step in reversed(steps):
        if schedule(step, max_steps) != shares[step]:
            return (
                f"gives two values for step {step}, so a resumed run would differ. Let it depend on its arguments alone"
            )
    return None
