"""Checks a run's parts before it trains, on the device and at the length and precision that it will have."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import torch

from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.nn.parts.building import check_arch_options, zeroed_layers
from lit_tidegsa.nn.parts.checks.parts import CannotRunError, CheckedPart, parts_of
from lit_tidegsa.nn.parts.checks.specimen import Compute
from lit_tidegsa.nn.parts.checks.verdicts import audited, cache_fault, require_causal, require_free_to_learn
from lit_tidegsa.nn.parts.outputs import unnumbered
from lit_tidegsa.nn.roles import roles_of
from lit_tidegsa.train.capacity import device_for
from lit_tidegsa.train.optim.checks import check_optim
from lit_tidegsa.train.speed import number_types


@dataclass(frozen=True)
class PartReport:
    """What `tidegsa check` prints about a part that may train. The costs are those of one copy."""

    part: str
    length: int
    device: str
    precision: str
    stated_flops: float
    counted_flops: float
    stated_state: int
    counted_state: int | None
    unmatchable: dict[str, str]
    generation: str
    cache_fault: str | None
    roles: dict[str, str]
    """What the optimiser takes each parameter of a user's part for."""
    zeroed: list[str]
    """The layers of a user's part that start at zero as its output projection."""

    def __str__(self) -> str:
        held = "" if self.counted_state is None else f", and {self.counted_state:,} in the cache"
        lines = [
            f"{self.part} may train at a length of {self.length:,} ({self.device}, {self.precision})",
            "  leaks       none from later tokens, other rows or earlier calls, in training or in eval mode",
            f"  FLOPs       {self.stated_flops:,.0f} stated per token, and {self.counted_flops:,.0f} counted",
            f"  state       {self.stated_state:,} numbers stated{held}",
            f"  cache       {self.cache_fault or 'gives the outputs of a full pass, with left padding too'}",
            f"  generation  uses {'' if self.generation == 'full passes' else 'the '}{self.generation}",
        ]
        for role in dict.fromkeys(self.roles.values()):
            names = dict.fromkeys(unnumbered(name) for name, its in self.roles.items() if its == role)
            lines.append(f"  {role:<11} {', '.join(names)}")
        if self.zeroed:
            lines.append(f"  start at 0  {', '.join(dict.fromkeys(map(unnumbered, self.zeroed)))}")
        lines += [f"  no match    on {quantity}: it {problem}" for quantity, problem in self.unmatchable.items()]
        return "\n".join(lines)


def check_parts(config: RunConfig, matched: Collection[str] = ()) -> None:
    """Raises a `SettingError` if a user's part leaks, fails to run, clearly misstates its FLOPs or cannot resume.

    Args:
        config: A resolved config.
        matched: The quantities on which a study matches this arm with another. These must be stated more exactly.
    """
    checks = [partial(_check, part, config, matched) for part in parts_of(config.model.arch, config.model.backend)]
    for check in (*checks, partial(check_optim, config, _compute(config).device)):
        try:
            check()
        except CannotRunError:
            # A sweep may be submitted from a machine with no GPU. Each of its runs then makes the check on its own.
            if config.trainer.accelerator not in ("gpu", "cuda") or torch.cuda.is_available():
                raise
        finally:
            torch.cuda.empty_cache()


def examine_parts(config: RunConfig) -> list[PartReport]:
    """Makes the checks of `check_parts` on the built-in parts too, and returns what they found."""
    arch, compute, length = config.model.arch, _compute(config), config.data.seq_len
    check_arch_options(arch)
    check_optim(config, compute.device)
    reports = []
    for part in parts_of(arch, config.model.backend, built_in=True):
        _check(part, config)
        audit, fault = audited(part, compute, length, with_cache=True), cache_fault(part, compute, length)
        decodes = "cache" if fault is None else "cache without padding" if fault.only_padded else "full passes"
        place = part.name, length, str(compute.device), config.trainer.precision_name
        costs = audit.stated_flops, audit.counted_flops, audit.stated_state, audit.counted_state
        found = audit.unmatchable, decodes, fault.problem if fault else None
        reports.append(PartReport(*place, *costs, *found, *_treatment(part)))
    return reports


def _treatment(part: CheckedPart) -> tuple[dict[str, str], list[str]]:
    """Returns the roles and the zeroed layers of a user's part, which were inferred and so are worth a look."""
    if not part.imported:
        return {}, []
    with torch.device("meta"):
        roles = roles_of(part.build())
    return dict(roles), sorted(zeroed_layers(part, part.arch, part.backend) if part.arch.init == "fan_in" else ())


def _check(part: CheckedPart, config: RunConfig, matched: Collection[str] = ()) -> None:
    compute, length = _compute(config), config.data.seq_len
    require_causal(part, compute, length)
    if part.imported:
        require_free_to_learn(part)
    audit = audited(part, compute, length, with_cache=False)
    if audit.problem or matched:
        audit = audited(part, compute, length, with_cache=True)
    if problem := audit.problem or next(filter(None, map(audit.unmatchable.get, matched)), None):
        raise part.error(problem)


def _compute(config: RunConfig) -> Compute:
    device, listed = device_for(config), config.trainer.devices
    if device.type == "cuda":
        rank = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
        if isinstance(listed, str) and "," in listed:
            listed = tuple(int(number) for number in listed.split(",") if number.strip())
        index = listed[rank % len(listed)] if isinstance(listed, tuple) else rank
        device = torch.device("cuda", index % torch.cuda.device_count())
    return Compute(device, *number_types(config.trainer.precision_name))
