"""The numbers behind the figures that the results do not already hold."""

import functools
import math
import statistics
from dataclasses import dataclass

from lit_tidegsa.study.results import Comparison, Results
from lit_tidegsa.study.stats import interval_reach
from lit_tidegsa.study.verdicts.arm_results import ArmResult
from lit_tidegsa.train.scores import DECILES

_FEWEST_POINTS = 4


@dataclass(frozen=True)
class Curve:
    """An arm's loss at the steps that all its completed seeds logged."""

    tokens: list[float]
    flops: list[float]
    seconds: list[float]
    """The wall time at each step, as the mean over seeds. It is NaN where a run did not log it."""
    losses: list[list[float]]
    """The losses at each step, one per seed."""


@dataclass(frozen=True)
class DecileDifference:
    """An arm's loss minus the other's, on one decile."""

    decile: int
    by_seed: list[float]
    reach: float | None
    """Half of the 95% t interval. None if the comparison itself has no interval."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.by_seed)


def loss_curves(results: Results) -> tuple[str, dict[str, Curve]]:
    """Returns the metric to draw and each arm's curve.

    The metric is the validation loss if every arm has a few points of it, and otherwise the training loss.
    """
    run_ids = list({run.id for arm in results.arms.values() for run in arm.runs.values()})
    histories = functools.cache(lambda metric: results.experiment.histories(run_ids, metric))

    def history(run_id: str, metric: str) -> dict[int, float]:
        return histories(metric)[run_id]

    def shared_steps(arm: ArmResult, metric: str) -> list[int]:
        return sorted(set.intersection(*(set(history(run.id, metric)) for run in arm.runs.values())))

    arms = {name: arm for name, arm in results.arms.items() if arm.runs}
    validated = all(len(shared_steps(arm, "val/loss")) >= _FEWEST_POINTS for arm in arms.values())
    metric, curves = "val/loss" if validated else "train/loss", {}
    for name, result in arms.items():
        losses = [history(run.id, metric) for run in result.runs.values()]
        clocks = [history(run.id, "train/seconds") for run in result.runs.values()]
        if steps := shared_steps(result, metric):
            tokens = [float(step * result.arm.config.tokens_per_step) for step in steps]
            curves[name] = Curve(
                tokens,
                [count * result.arm.costs["flops_per_token"] for count in tokens],
                [statistics.fmean(clock.get(step, math.nan) for clock in clocks) for step in steps],
                [[one[step] for one in losses] for step in steps],
            )
    return metric, curves


def decile_split(results: Results) -> str:
    """Returns the split whose deciles are shown. A report on a validation metric keeps the test split out of sight."""
    return "val" if results.metric.startswith("val/") else "test"


def decile_differences(results: Results, comparison: Comparison) -> list[DecileDifference]:
    """Returns the difference on each decile that both arms logged, paired by seed.

    Arms with different data or tokenizers have different deciles, so they give an empty list.
    """
    if {"data", "tokenizer"} & set(comparison.differs_in):
        return []
    found, split, arms = [], decile_split(results), [results.arms[comparison.arm], results.arms[comparison.against]]
    same_text = len({run.metrics.get(f"{split}/tokens") for arm in arms for run in arm.runs.values()}) == 1
    for decile in range(DECILES):
        ours, theirs = (_by_seed(arm, f"{split}/loss_decile_{decile}") for arm in arms)
        if paired := [ours[seed] - theirs[seed] for seed in ours if seed in theirs]:
            whole = same_text and len(paired) == min(len(arm.seeds) for arm in arms) and len(set(paired)) > 1
            found.append(DecileDifference(decile, paired, interval_reach(paired, results.looks) if whole else None))
    return found


def _by_seed(arm: ArmResult, metric: str) -> dict[int, float]:
    values = {seed: run.metrics.get(metric, math.nan) for seed, run in arm.runs.items()}
    return {seed: value for seed, value in values.items() if math.isfinite(value)}
