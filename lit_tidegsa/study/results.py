"""Gathers the results of one size of a study from its stored runs, and tests its comparisons."""

import dataclasses
import difflib
import statistics
from dataclasses import asdict, dataclass
from typing import Any

from lit_tidegsa.study import matching
from lit_tidegsa.study.contrasts import Contrast, GridEffect
from lit_tidegsa.study.jobs import noted_for
from lit_tidegsa.study.looks import Looks
from lit_tidegsa.study.metrics import MEASURED, Direction
from lit_tidegsa.study.plan import Arm, Plan
from lit_tidegsa.study.spec import RATE, Study
from lit_tidegsa.study.stats import PairedTest
from lit_tidegsa.study.stored.bundle import Bundle
from lit_tidegsa.study.stored.experiment import Experiment
from lit_tidegsa.study.tuning import tunes
from lit_tidegsa.study.verdicts.arm_results import ArmResult, arm_result
from lit_tidegsa.study.verdicts.cautions import cautions, changes_since
from lit_tidegsa.study.verdicts.declared import Declarations
from lit_tidegsa.study.verdicts.judging import Judge, Judged
from lit_tidegsa.tracking.store import Store
from lit_tidegsa.util.errors import UserError, nearest

SHOWN_COSTS = {"params": "params", "train_flops": "FLOPs", "state_size": "state"}
LIMITS = (
    "The intervals take the tuned settings as given: they show the spread over seeds, not over repeats of the tuning.",
)

# What makes two runs' numbers mean different things: its name, and the param or tag that holds it.
_CONDITIONS = {
    "data": "data.fingerprint",
    "tokenizer": "data.tokenizer_fingerprint",
    "sequence length": "data.seq_len",
    "code version": "version.code",
    "torch version": "version.torch",
    "back end": "backend",
    "precision": "precision",
    "use of TF32": "fp32_products",
}


@dataclass(frozen=True)
class Tested:
    """What a comparison and an effect of a grid have in common."""

    differences: dict[int, float]
    """The difference on each seed that the test took."""
    finding: PairedTest
    exploratory: str | None
    """Why it is exploratory, or None if it is not.

    It names what was chosen after results could be seen, so that the error rates do not hold.
    """

    @property
    def verdict(self) -> str:
        """The verdict as every table and figure shows it."""
        return self.finding.verdict + (" (exploratory)" if self.exploratory else "")

    def to_json(self) -> dict[str, Any]:
        label = {"exploratory": self.exploratory is not None, "exploratory_because": self.exploratory}
        return asdict(self.finding) | {"seeds": len(self.differences)} | label


@dataclass(frozen=True)
class Effect(Tested):
    of: GridEffect
    cost_ratios: dict[str, float | None]
    """For a main effect, the mean cost after the change divided by that before it. An interaction has none."""

    def to_json(self) -> dict[str, Any]:
        factors = self.of.factors
        named: dict[str, Any] = {"grid": self.of.grid, "keys": [one.key for one in factors]}
        named |= {"values": [[one.earlier, one.later] for one in factors]}
        return named | super().to_json() | {"cost_ratios": self.cost_ratios}


@dataclass(frozen=True)
class Comparison(Tested):
    """`arm` minus `against`."""

    arm: str
    against: str
    cost_ratios: dict[str, float | None]
    """`arm`'s cost divided by `against`'s, for each of `SHOWN_COSTS`.

    A ratio is None if only `against`'s cost is 0, or if the FLOPs are unknown.
    """
    pretrained: tuple[str, ...]
    """The arms of the pair that start from pretrained weights which the other arm does not start from."""
    matched_on: tuple[str, ...]
    differs_in: tuple[str, ...]
    """The conditions, such as data or precision, that are not the same in all the compared runs."""
    declared_ladder: list[str] | None
    """The ladder of the design that declared the comparison in time, or None if no design did."""

    def to_json(self) -> dict[str, Any]:
        costs = {"cost_ratios": self.cost_ratios, "matched_on": self.matched_on, "pretrained": self.pretrained}
        return {"arm": self.arm, "against": self.against} | super().to_json() | costs | {"differs_in": self.differs_in}


@dataclass(frozen=True)
class Results:
    plan: Plan
    experiment: Experiment
    metric: str
    direction: Direction | None
    margin: float | None
    arms: dict[str, ArmResult]
    comparisons: list[Comparison]
    effects: list[Effect]
    dropped: int
    """The tests that count in Holm's correction although they are not shown."""
    changes: list[str]
    """Sentences on what has changed since the runs were trained. `cautions` has them too."""
    cautions: list[str]
    """Sentences that a reader needs beside the numbers."""

    @property
    def tunes_the_rate(self) -> bool:
        return tunes(self.plan.study.spec.tune, RATE)

    @property
    def looks(self) -> Looks:
        return self.plan.study.spec.looks or ()

    def to_json(self) -> dict[str, Any]:
        arms = {
            name: {
                "values": {str(seed): value for seed, value in result.values.items()},
                "mean": result.mean,
                "failed": list(result.failed),
                "unmeasured": {str(seed): reason for seed, reason in result.unmeasured.items()},
                "tuned": result.best.tuned if result.best else {},
                "run_ids": {str(seed): run.id for seed, run in result.runs.items()},
                **result.arm.costs,
                "source_flops": result.arm.source_flops,
            }
            for name, result in self.arms.items()
        }
        return {
            "metric": self.metric,
            "direction": self.direction,
            "margin": self.margin,
            "baseline": self.plan.baseline,
            "size": self.plan.study.size,
            "arms": arms,
            "looks": list(self.looks) or None,
            "comparisons": [one.to_json() for one in self.comparisons],
            "effects": [one.to_json() for one in self.effects],
            "cautions": self.cautions,
        }


def gather(
    study: Study,
    source: Store | Experiment,
    metric: str | None = None,
    direction: Direction | None = None,
    against: str | None = None,
) -> Results | None:
    """Returns the results on the data as they were at the last sweep, or None if no run at this size has started.

    With `against`, every other arm is compared with that one, in place of the study's own comparisons.
    """
    experiment = source if isinstance(source, Experiment) else Experiment.read(source, study.spec.name)
    jobs = experiment.swept_jobs(study)
    if not any(map(jobs.run, jobs.known())):
        return None

    plan, spec = jobs.plan, jobs.spec
    metric = metric or spec.metric
    direction = direction or spec.direction_of(metric)
    margin = spec.margin if metric == spec.metric else None  # It is in that metric's units.
    arms = {
        name: arm_result(jobs, arm, metric, noted_for(experiment.tags, arm)).first(jobs.seed_count(arm))
        for name, arm in plan.arms.items()
    }
    _check_logged(study, arms, metric)
    if against is not None and against not in arms:
        raise UserError(f"--against: {study.title} has no arm {against!r}. {nearest(against, arms)}")
    pairs = plan.pairs if against is None else [(name, against) for name in arms if name != against]

    declared = Declarations(jobs, experiment.history(jobs))
    family = declared.family(pairs)
    dropped = declared.dropped(family)
    judge = Judge(arms, metric, direction, margin, spec.looks or ())
    is_own_question = (metric, direction, against) == (spec.metric, spec.direction_of(spec.metric), None)
    judged = judge.findings(family, dropped, staged=is_own_question)
    judged |= judge.findings([one.contrast for one in plan.effects if one.contrast not in judged], 0, staged=False)

    def why_exploratory(contrast: Contrast) -> str | None:
        return "it was asked for with --against" if against else declared.objection(contrast, metric, direction, margin)

    comparisons = []
    for contrast in family[: len(pairs)]:
        ladder = design.ladder if (design := declared.design_of(contrast)) else None
        comparisons.append(_comparison(contrast, arms, judged[contrast], why_exploratory(contrast), ladder))
    effects = [_effect(one, arms, judged[one.contrast], why_exploratory(one.contrast)) for one in plan.effects]

    changes = (
        experiment.changes_when_bundled(study.size) if isinstance(experiment, Bundle) else changes_since(jobs, arms)
    )
    notes = [*changes, *_about_comparisons(comparisons, dropped), *cautions(jobs, arms, experiment)]
    plan = dataclasses.replace(
        plan, arms={name: one.arm for name, one in arms.items()}, baseline=against or plan.baseline
    )
    return Results(plan, experiment, metric, direction, margin, arms, comparisons, effects, dropped, changes, notes)


def _check_logged(study: Study, arms: dict[str, ArmResult], metric: str) -> None:
    logged = sorted({key for result in arms.values() for run in result.runs.values() for key in run.metrics})
    if not logged or metric in logged or all(one.runs.keys() == one.unmeasured.keys() for one in arms.values()):
        return
    if below := [key for key in logged if key.startswith(f"{metric.rstrip('/')}/")]:
        hint = f"Choose from: {', '.join(below)}."
    elif metric.startswith(MEASURED) and not difflib.get_close_matches(metric, logged, cutoff=0.8):
        hint = "List its measurement under `measure` in the study, and sweep again."
    else:
        hint = nearest(metric, logged)
    raise UserError(f"no run of {study.title} has logged {metric!r}. {hint}")


def _effect(effect: GridEffect, arms: dict[str, ArmResult], judged: Judged, exploratory: str | None) -> Effect:
    ratios = {}
    for key in SHOWN_COSTS if len(effect.factors) == 1 else ():
        sides = effect.contrast.plus, effect.contrast.minus
        ratios[key] = _quotient(*(statistics.fmean(arms[name].arm.costs[key] for name in side) for side in sides))
    return Effect(judged.differences, judged.finding, exploratory, effect, ratios)


def _comparison(
    pair: Contrast, arms: dict[str, ArmResult], judged: Judged, exploratory: str | None, ladder: list[str] | None
) -> Comparison:
    a, b = (arms[name] for name in pair.arms)
    apart = () if a.arm.starts_like(b.arm) else (a.arm, b.arm)
    return Comparison(
        differences=judged.differences,
        finding=judged.finding,
        exploratory=exploratory,
        arm=a.arm.name,
        against=b.arm.name,
        declared_ladder=ladder,
        cost_ratios={key: _ratio(a.arm, b.arm, key) for key in SHOWN_COSTS},
        pretrained=tuple(arm.name for arm in apart if arm.config.model.start.fingerprint),
        matched_on=_matched_on(a.arm, b.arm),
        differs_in=_differs(a, b),
    )


def _cost(arm: Arm, other: Arm, key: str) -> float | None:
    """Returns one of the arm's costs, for a comparison with `other`, or None if it is unknown.

    Training FLOPs include those of the model that the arm starts from, unless the other arm starts from it too.
    """
    if key != "train_flops" or arm.starts_like(other):
        return arm.costs[key]
    return None if arm.source_flops is None else arm.costs[key] + arm.source_flops


def _ratio(a: Arm, b: Arm, key: str) -> float | None:
    ours, theirs = _cost(a, b, key), _cost(b, a, key)
    return None if ours is None or theirs is None else _quotient(ours, theirs)


def _quotient(ours: float, theirs: float) -> float | None:
    return ours / theirs if theirs else None if ours else 1.0


def _matched_on(a: Arm, b: Arm) -> tuple[str, ...]:
    """Returns the quantities on which the two arms are matched.

    A match must hold for the costs that the runs logged.
    """
    matched = []
    for one, other in ((a, b), (b, a)):
        for match in (solved.match for solved in one.matches if solved.match.arm == other.name):
            ours, theirs = _cost(one, other, match.equal), _cost(other, one, match.equal)
            if ours is not None and theirs is not None and abs(matching.residual(ours, theirs)) <= match.tolerance:
                matched.append(match.equal)
    return tuple(matched)


def _differs(a: ArmResult, b: ArmResult) -> tuple[str, ...]:
    facts = [run.params | run.tags for run in (*a.runs.values(), *b.runs.values())]
    seen = {
        name: {part for one in facts for part in one.get(key, "").split(" + ")} for name, key in _CONDITIONS.items()
    }
    return tuple(name for name, values in seen.items() if len(values) > 1)


def _about_comparisons(comparisons: list[Comparison], dropped: int) -> list[str]:
    sentences = []
    for condition in _CONDITIONS:
        if affected := [f"{one.arm} and {one.against}" for one in comparisons if condition in one.differs_in]:
            sentences.append(f"The compared runs differ in {condition}: {'; '.join(affected)}.")
    if dropped:
        count = "1 earlier comparison that was" if dropped == 1 else f"{dropped} earlier comparisons that were"
        sentences.append(f"Holm's correction still counts {count} later dropped, edited or repeated.")
    return sentences
