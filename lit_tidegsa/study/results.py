"""What a study found, from MLflow alone."""

import difflib
import math
import statistics
from dataclasses import asdict, dataclass
from typing import Any

from lit_tidegsa.errors import UserError, nearest
from lit_tidegsa.study.jobs import Jobs, Trial, best_trial, edges, stored_jobs
from lit_tidegsa.study.outcomes import inputs_of
from lit_tidegsa.study.plan import Arm, Plan
from lit_tidegsa.study.spec import MEASURED, Direction, Study, known_direction
from lit_tidegsa.study.stats import Finding, judge
from lit_tidegsa.train.provenance import code_digest
from lit_tidegsa.train.tracking import CAUSE_TAG, Ending, Run, Store

SHOWN_COSTS = {"params": "params", "train_flops": "FLOPs", "state_size": "state"}
LIMITS = (
    "The intervals take the tuned settings as given: they show the spread over seeds, not over repeats of the tuning.",
    "The error rates hold for a number of seeds fixed beforehand. Adding seeds after a look inflates them.",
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
}
_FAILURES = (Ending.DIVERGED, Ending.CRASHED, Ending.EARLY)


@dataclass(frozen=True)
class ArmResult:
    arm: Arm
    runs: dict[int, Run]
    """The completed final runs, by seed."""
    values: dict[int, float]
    """The metric, by seed."""
    failed: dict[int, str]
    """How each failed seed ended."""
    trials: list[Trial]
    best: Trial | None
    """The trial whose settings the final runs use."""
    unmeasured: dict[int, str]
    """For a metric that comes from a listed measurement: why each completed run that lacks it does."""

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values.values()) if self.values else None

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.values.values()) if len(self.values) > 1 else None


@dataclass(frozen=True)
class Comparison:
    arm: str
    against: str
    differences: dict[int, float]
    """`arm` less `against`, by seed."""
    finding: Finding
    cost_ratios: dict[str, float | None]
    """`arm` over `against` for each of `SHOWN_COSTS`; None where only `against` has none of it."""
    matched_on: tuple[str, ...]
    differs_in: tuple[str, ...]
    """The conditions, such as data or precision, that are not the same in all the compared runs."""


@dataclass(frozen=True)
class Results:
    plan: Plan
    experiment_id: str
    metric: str
    direction: Direction
    margin: float | None
    arms: dict[str, ArmResult]
    comparisons: list[Comparison]
    cautions: list[str]
    """Sentences that a reader needs beside the numbers."""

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
            }
            for name, result in self.arms.items()
        }
        comparisons = [
            {"arm": one.arm, "against": one.against, **asdict(one.finding)}
            | {"cost_ratios": one.cost_ratios, "matched_on": one.matched_on, "differs_in": one.differs_in}
            for one in self.comparisons
        ]
        head = {
            "metric": self.metric,
            "direction": self.direction,
            "margin": self.margin,
            "baseline": self.plan.baseline,
        }
        return head | {
            "size": self.plan.study.size,
            "arms": arms,
            "comparisons": comparisons,
            "cautions": self.cautions,
        }


def gather(study: Study, store: Store, metric: str | None = None, direction: Direction | None = None) -> Results | None:
    """The results on the data as they were at the last sweep. None if no run at this size has been started."""
    jobs, experiment_id = stored_jobs(study, store, lambda _, noted: noted.get("fingerprint"))
    plan, spec = jobs.plan, study.spec
    if not any(map(jobs.run, jobs.known())):
        return None

    metric = metric or spec.metric
    is_guess = not direction and metric != spec.metric and known_direction(metric) is None
    direction = direction or spec.direction_of(metric)
    margin = spec.margin if metric == spec.metric else None  # It is in that metric's units.
    arms = {name: _arm_result(jobs, arm, metric) for name, arm in plan.arms.items()}
    logged = sorted({key for result in arms.values() for run in result.runs.values() for key in run.metrics})
    explained = all(result.runs.keys() == result.unmeasured.keys() for result in arms.values())
    if logged and metric not in logged and not explained:
        raise UserError(f"no run of {study.title} has logged {metric!r}. {_hint(metric, logged)}")

    pairs = [(arms[arm], arms[against]) for arm, against in plan.pairs]
    differences = [{seed: a.values[seed] - b.values[seed] for seed in a.values if seed in b.values} for a, b in pairs]
    findings = _findings(pairs, differences, metric, direction, margin, len(spec.seeds))
    comparisons = [
        Comparison(
            a.arm.name, b.arm.name, paired, finding, _ratios(a.arm, b.arm), _matched_on(a.arm, b.arm), _differs(a, b)
        )
        for (a, b), paired, finding in zip(pairs, differences, findings, strict=True)
    ]
    cautions = _cautions(jobs, arms, comparisons)
    if is_guess:
        cautions.append(f"Lower {metric} is called better here only for want of --direction.")
    return Results(plan, experiment_id, metric, direction, margin, arms, comparisons, cautions)


def _hint(metric: str, logged: list[str]) -> str:
    if below := [key for key in logged if key.startswith(f"{metric.rstrip('/')}/")]:
        return f"Choose from: {', '.join(below)}."
    if metric.startswith(MEASURED) and not difflib.get_close_matches(metric, logged, cutoff=0.8):
        return "List its measurement under `measure` in the study, and sweep again."
    return nearest(metric, logged)


def _arm_result(jobs: Jobs, arm: Arm, metric: str) -> ArmResult:
    spec, trials = jobs.spec, jobs.trials(arm)
    best = best_trial(trials, spec.tuning_goal[1]) if spec.tune and jobs.is_tuned(arm) else None
    started = {job.seed: run for job in jobs.final(arm) if (run := jobs.run(job))}
    runs = {seed: run for seed, run in started.items() if run.ending == Ending.COMPLETED}
    failed = {seed: f"{run.ending}: {run.tags[CAUSE_TAG]}" for seed, run in started.items() if run.ending in _FAILURES}
    if spec.tune and jobs.is_tuned(arm) and best is None:
        failed = dict.fromkeys(spec.seeds, "not run: no tuning trial gave a value")
    for job in jobs.tuning(arm):
        if (run := jobs.run(job)) and run.ending == Ending.CRASHED:
            failed = dict.fromkeys(spec.seeds, f"not run: trial {job.trial} crashed: {run.tags[CAUSE_TAG]}")
    values = {
        seed: run.metrics[metric] for seed, run in runs.items() if math.isfinite(run.metrics.get(metric, math.nan))
    }
    unmeasured = {seed: reason for seed, run in runs.items() if (reason := _why_unmeasured(jobs, run, metric))}
    return ArmResult(arm, runs, values, failed, trials, best, unmeasured)


def _why_unmeasured(jobs: Jobs, run: Run, metric: str) -> str | None:
    if (measurement := jobs.measurement_of(metric)) is None:
        return None
    if (found := jobs.outcome(run, measurement)) is None:
        return f"{measurement.name} has not been measured yet"
    verb = {"failed": "failed", "not applicable": "does not apply"}.get(found.state)
    return verb and f"{measurement.name} {verb}: {found.cause}"


def _findings(
    pairs: list[tuple[ArmResult, ArmResult]],
    differences: list[dict[int, float]],
    metric: str,
    direction: Direction,
    margin: float | None,
    seeds: int,
) -> list[Finding]:
    """Arms that run once between them make one comparison under several names, and none with each other."""
    names = [(a.arm.identity, b.arm.identity) for a, b in pairs]
    tested = [index for index, name in enumerate(names) if names.index(name) == index and name[0] != name[1]]
    samples = [list(differences[index].values()) for index in tested]
    obstacles = [_obstacle(*pairs[index], seeds, metric) for index in tested]
    found = dict(zip(tested, judge(samples, obstacles, direction == "minimize", margin), strict=True))
    same = "they are the same runs, so the differences do not vary"
    return [
        found.get(names.index(name)) or Finding(0.0 if paired else None, reason=same)
        for name, paired in zip(names, differences, strict=True)
    ]


def _obstacle(a: ArmResult, b: ArmResult, seeds: int, metric: str) -> str | None:
    for one in (a, b):
        if one.failed:  # Pairing the survivors would flatter an unstable arm.
            return f"{len(one.failed)} of {seeds} seeds of {one.arm.name} failed or diverged"
    for one in (a, b):
        if len(one.runs) < seeds:
            return f"{one.arm.name} has finished {len(one.runs)} of {seeds} seeds"
        if one.unmeasured:
            return f"for {one.arm.name}, {next(iter(one.unmeasured.values()))}"
        if len(one.values) < seeds:
            return f"not every run of {one.arm.name} logged {metric}"
    runs, scored = [*a.runs.values(), *b.runs.values()], f"{metric.partition('/')[0]}/tokens"
    if len({inputs_of(run, metric) for run in runs}) > 1:
        return f"{metric} was not measured on the same items or text in all their runs"
    same_data = len({run.params.get("data.fingerprint") for run in runs}) == 1
    if same_data and scored != "train/tokens" and len({run.metrics.get(scored) for run in runs}) > 1:
        return f"they were scored on different parts of the split: see {scored}"
    return None


def _ratios(a: Arm, b: Arm) -> dict[str, float | None]:
    return {key: a.costs[key] / b.costs[key] if b.costs[key] else None if a.costs[key] else 1.0 for key in SHOWN_COSTS}


def _matched_on(a: Arm, b: Arm) -> tuple[str, ...]:
    return tuple(
        solved.match.equal
        for one, other in ((a, b), (b, a))
        for solved in one.matches
        if solved.match.arm == other.name
    )


def _differs(a: ArmResult, b: ArmResult) -> tuple[str, ...]:
    facts = [run.params | run.tags for run in (*a.runs.values(), *b.runs.values())]
    seen = {
        name: {part for one in facts for part in one.get(key, "").split(" + ")} for name, key in _CONDITIONS.items()
    }
    return tuple(name for name, values in seen.items() if len(values) > 1)


def _cautions(jobs: Jobs, arms: dict[str, ArmResult], comparisons: list[Comparison]) -> list[str]:
    plan, spec, cautions = jobs.plan, jobs.spec, _outdated(arms)
    for condition in _CONDITIONS:
        if affected := [f"{one.arm} and {one.against}" for one in comparisons if condition in one.differs_in]:
            cautions.append(f"The compared runs differ in {condition}: {'; '.join(affected)}.")
    if earlier := sorted(jobs.seed_lists() - {tuple(sorted(spec.seeds))}):
        cautions.append(
            f"Seeds were added or removed after results could be seen (they were {list(earlier[0])}), "
            "so a false verdict is more likely than 5%."
        )
    for name, result in arms.items():
        for job in (*jobs.tuning(result.arm), *jobs.final(result.arm)):
            cautions += [f"{job.name}: {failure}." for failure in jobs.failed_measurements(job)]
        if retries := jobs.retries(result.arm):
            cautions.append(
                f"{name}: {retries} of its final runs diverged and were trained again, which flatters an unstable arm."
            )
        if spec.tune and result.best:
            cautions += [
                f"{name}: the best {edge}, so it may be under-tuned; widen the space or add trials."
                for edge in edges(spec.tune, result.trials, result.best)
            ]
    return cautions + plan.notes


def _outdated(arms: dict[str, ArmResult]) -> list[str]:
    """A run's key does not hold this package's code, or every upgrade would orphan every study."""
    code, cautions = code_digest(), []
    runs = [(name, result.arm, run) for name, result in arms.items() for run in result.runs.values()]
    if names := dict.fromkeys(name for name, _, run in runs if run.tags.get("version.code", code) != code):
        cautions.append(
            f"Runs of {', '.join(names)} were trained by other code than is installed now. If the model or its "
            "training has changed, give the study a new name, or delete those runs in MLflow, and sweep again."
        )
    if names := dict.fromkeys(
        name
        for name, arm, run in runs
        if any(float(run.params.get(f"cost.{key}", cost)) != float(cost) for key, cost in arm.costs.items())
    ):
        cautions.append(f"The costs shown for {', '.join(names)} are not those that their runs logged.")
    return cautions
