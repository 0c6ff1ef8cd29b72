"""Learning-rate schedules. Each gives the fraction of the peak learning rate at a step from 1 to `max_steps`.

None has a state, so a checkpoint cannot bring back a stale schedule.
"""

import functools
import math
from collections.abc import Callable
from typing import cast

from lit_tidegsa.config.optim import OptimConfig
from lit_tidegsa.nn.parts.kinds import SCHEDULE, Named
from lit_tidegsa.nn.parts.lookup import find
from lit_tidegsa.nn.parts.options import converted


def wsd(optim: OptimConfig, step: int, max_steps: int) -> float:
    """Warms up, stays at the peak, and falls linearly over the last `cooldown` of the steps."""
    warmup, cooldown, least = _steps(optim.warmup, max_steps), _steps(optim.cooldown, max_steps), _least(optim)
    cooldown = min(cooldown, max_steps - warmup)
    if step <= warmup:
        return step / warmup
    return least + (1 - least) * (max_steps - step) / cooldown if step > max_steps - cooldown else 1.0


def cosine(optim: OptimConfig, step: int, max_steps: int) -> float:
    """Warms up, and then falls along half a cosine."""
    warmup, least = _steps(optim.warmup, max_steps), _least(optim)
    if step <= warmup:
        return step / warmup
    return least + (1 - least) * ((1 + math.cos(math.pi * (step - warmup) / (max_steps - warmup))) / 2)


def schedule_of(optim: OptimConfig) -> Callable[[int, int], float]:
    """Returns the function from a step and `max_steps` to a fraction of the peak, for a resolved config."""
    part = Named(SCHEDULE, cast(str, optim.schedule))
    return functools.partial(find(part), optim, **converted(part, optim.schedule_options))


def learning_rate(optim: OptimConfig, step: int, max_steps: int) -> float:
    peak, warmup = cast(float, optim.lr), _steps(optim.warmup, max_steps)
    if optim.schedule in SCHEDULE.built_in and step <= warmup:
        return peak * step / warmup  # This order of rounding keeps stored runs reproducible to the bit.
    return peak * float(schedule_of(optim)(step, max_steps))


def _steps(share: float | None, max_steps: int) -> int:
    return round(cast(float, share) * max_steps)


def _least(optim: OptimConfig) -> float:
    return cast(float, optim.min_lr_ratio)
