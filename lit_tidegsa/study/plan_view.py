"""Showing a plan, with its estimates of memory, compute and time."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from rich.console import Console

from lit_tidegsa.study import estimates
from lit_tidegsa.study.looks import level
from lit_tidegsa.study.plan import Arm, Plan
from lit_tidegsa.study.report.notation import listed
from lit_tidegsa.study.stats import ALPHA
from lit_tidegsa.train.capacity import device_bytes, device_for
from lit_tidegsa.util.console import plain_table
from lit_tidegsa.util.redaction import redacted
from lit_tidegsa.util.units import brief, duration

_COLUMNS = {
    "params": "params",
    "lookup_params": "lookup",
    "matrix_params": "matrix",
    "flops_per_token": "FLOPs/token",
    "train_flops": "train FLOPs",
    "state_size": "state",
}


@dataclass(frozen=True)
class Budget:
    """What a study costs in all."""

    runs: int
    flops: float
    hours: float | None

    @classmethod
    def total(cls, parts: Sequence["Budget"]) -> "Budget":
        hours = [one.hours for one in parts if one.hours is not None]
        runs, flops = sum(one.runs for one in parts), sum(one.flops for one in parts)
        return cls(runs, flops, sum(hours) if len(hours) == len(parts) else None)

    def __str__(self) -> str:
        time = "" if self.hours is None else f", about {duration(3600 * self.hours)}"
        return f"{self.runs} runs ({self.flops:.3g} FLOPs{time})"


@dataclass
class PlanView:
    plan: Plan
    timed: bool = False
    device_gb: float | None = None
    """The memory of the GPU to plan for. By default the plan is for this machine's GPU, or else its CPU."""

    @functools.cached_property
    def memory(self) -> dict[str, estimates.MemoryEstimate]:
        on_gpu = bool(self.device_gb) or torch.cuda.is_available()
        return {name: estimates.memory(arm, on_gpu) for name, arm in self.plan.arms.items()}

    @functools.cached_property
    def run_hours(self) -> dict[str, float]:
        """Training time of one run, by arm identity, for the arms that fit this machine."""
        arms = [arm for arm in self.plan.distinct_arms if self.timed and self._fits(arm, None)]
        return {
            arm.identity: estimates.seconds_per_step(arm.config) * arm.config.trainer.max_steps / 3600 for arm in arms
        }

    @property
    def planned(self) -> Budget:
        """The cost with every seed, and no search widened."""
        return self._budget(lambda _: self.plan.runs_per_arm)

    @property
    def least(self) -> Budget:
        """The cost if the first look decides everything, no search widens and no run is reused."""
        return self._budget(lambda _: self.plan.runs_per_arm - self._later_seeds)

    @property
    def most(self) -> Budget:
        """The cost if no look decides anything, and every search widens as far as it may."""
        tune, tested = self.plan.study.spec.tune, self.plan.tested
        runs = self.plan.runs_per_arm + (tune.widen * sum(x.is_ordered for x in tune.space.values()) if tune else 0)
        return self._budget(lambda arm: runs - (0 if arm.identity in tested else self._later_seeds))

    @property
    def _later_seeds(self) -> int:
        looks = self.plan.study.spec.looks
        return looks[-1] - looks[0] if looks else 0

    def _budget(self, runs_of: Callable[[Arm], int]) -> Budget:
        parts = []
        for arm in self.plan.distinct_arms:
            runs, hours = runs_of(arm), self.run_hours.get(arm.identity)
            parts.append(Budget(runs, runs * arm.costs["train_flops"], hours and runs * hours))
        return Budget.total(parts)

    @property
    def warnings(self) -> list[str]:
        found = []
        for arm in self.plan.distinct_arms:
            if not self._fits(arm, self.device_gb):
                needs, device = self.memory[arm.name], device_for(arm.config)
                room = f"{self.device_gb:g} GB" if self.device_gb else None
                room = room or f"this machine's {device_bytes(device) / 1e9:.0f} GB ({device.type})"
                cut = ", which a lower data.micro_batch_size reduces" if estimates.micro_batch(arm.config) > 1 else ""
                more = "more trainer.devices" if arm.config.trainer.strategy == "fsdp" else "trainer.strategy: fsdp"
                found.append(
                    f"{arm.name} needs about {needs.total / 1e9:,.0f} GB per device and cannot fit in {room}. "
                    f"{needs.activations / 1e9:,.0f} GB are activations{cut}; {more} would spread the rest."
                )
        if self.timed and self.planned.hours is None:
            found.append("Arms that do not fit this machine were not timed, so there is no total.")
        return found

    def _fits(self, arm: Arm, device_gb: float | None) -> bool:
        room = device_gb * 1e9 if device_gb else device_bytes(device_for(arm.config))
        return self.memory[arm.name].total <= room

    def to_json(self) -> dict[str, Any]:
        arms = {}
        for name, arm in self.plan.arms.items():
            matches = [
                one.match.to_dict() | {"value": one.value, "residual": one.residual, "gap_closed": one.gap_closed}
                for one in arm.matches
            ]
            arms[name] = arm.costs | {
                "backend": (parts := asdict(self.memory[name])).pop("backend"),
                "memory_bytes": parts | {"total": self.memory[name].total},
                "run_hours": self.run_hours.get(arm.identity),
                "matches": matches,
                "source_flops": arm.source_flops,
                "config": redacted(arm.config.to_dict()),
            }
        totals = _totals([self]) | {"measurements": [one.name for one in self.plan.measurements]}
        totals |= {"comparisons": self.plan.pairs, "looks": self.plan.study.spec.looks}
        return totals | {"size": self.plan.study.size, "arms": arms, "warnings": self.warnings + self.plan.notes}

    def print(self, console: Console) -> None:
        plan, spec = self.plan, self.plan.study.spec
        table = plain_table("arm", *_COLUMNS.values(), "GB/device", *(["time/run"] if self.timed else []))
        for name, arm in plan.arms.items():
            hours = self.run_hours.get(arm.identity)
            time = ["-" if hours is None else duration(3600 * hours)] if self.timed else []
            gigabytes = f"{self.memory[name].total / 1e9:,.2f}"
            table.add_row(name, *(brief(arm.costs[key]) for key in _COLUMNS), gigabytes, *time)
        console.print(plan.study.title, style="bold")
        console.print(table, "")

        matches = plain_table("control", "matches", "by", "residual", "gap closed", text=(0, 1, 2))
        for name, one in ((name, one) for name, arm in plan.arms.items() for one in arm.matches):
            setting = f"{one.match.vary.removeprefix('model.arch.')} = {one.value}"
            closed = "no gap" if one.gap_closed is None else f"{one.gap_closed:.1%}"
            matches.add_row(name, f"{one.match.arm}'s {one.match.equal}", setting, f"{one.residual:+.3%}", closed)
        if matches.row_count:
            console.print(matches, "")

        each = f"{len(spec.seeds)} seeds" + (f" and {spec.tune.budget} tuning trials" if spec.tune else "")
        console.print(
            f"{'Up to ' if spec.looks else ''}{plan.runs} runs: {len(plan.distinct_arms)} arms with {each} each. "
            f"{self.planned.flops:.3g} FLOPs."
        )
        if spec.looks:
            looks, each_level = listed(map(str, spec.looks)), level(ALPHA, spec.looks)
            console.print(
                f"The study is tested after {looks} seeds, each time at p < {each_level:.3f}. "
                "An arm stops once its comparisons are decided."
            )
        if spec.tune and spec.tune.widen and any(one.is_ordered for one in spec.tune.space.values()):
            console.print(f"If a best value is at the edge of a search, up to {spec.tune.widen} more trials follow.")
        if kernels := {one.backend for one in self.memory.values()} - {"torch"}:
            console.print(f"Memory is estimated for these back ends: {'; '.join(sorted(kernels))}.")
        if self.least != self.most:
            console.print(f"At least {self.least}, and at most {self.most}.")
        if spec.tokens_per_param:
            steps = plan.arms[plan.baseline].config.trainer.max_steps
            console.print(f"{spec.tokens_per_param:g} tokens per parameter of {plan.baseline} make {steps:,} steps.")
        if plan.measurements:
            console.print(f"Measured on each final run: {', '.join(one.name for one in plan.measurements)}.")
        if (hours := self.planned.hours) is not None:
            total = duration(3600 * hours)
            console.print(f"About {total} with one run at a time, plus start-up, scoring and communication.")
        for line in plan.notes:
            console.print(f"Note: {line}")
        for line in self.warnings:
            console.print(f"Warning: {line}", style="yellow")


@dataclass
class LadderView:
    sizes: list[PlanView]

    def to_json(self) -> dict[str, Any]:
        return _totals(self.sizes) | {"sizes": {one.plan.study.size: one.to_json() for one in self.sizes}}

    def print(self, console: Console) -> None:
        for one in self.sizes:
            one.print(console)
            console.print()
        least, most = Budget.total([one.least for one in self.sizes]), Budget.total([one.most for one in self.sizes])
        cost = f"at least {least}, and at most {most}" if least != most else least
        console.print(f"The whole ladder takes {cost}.", style="bold")


def _totals(views: list[PlanView]) -> dict[str, Any]:
    planned, least, most = (Budget.total([getattr(x, name) for x in views]) for name in ("planned", "least", "most"))
    totals = {"runs": planned.runs, "total_flops": planned.flops, "hours": planned.hours}
    return totals | {"least": asdict(least), "most": asdict(most)}
