"""Matched controls: from an arm's `match` entries to the settings that meet them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from lit_tidegsa.config.absent import ARCH
from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.nn.decoder import costs_of
from lit_tidegsa.study import matching
from lit_tidegsa.study.arms import Draft
from lit_tidegsa.study.spec import Match
from lit_tidegsa.util.errors import SettingError, UserError
from lit_tidegsa.util.schema import alternatives

Costs = dict[str, int | float]


@dataclass(frozen=True)
class Solved:
    """A match, and how it came out."""

    match: Match
    value: int
    target: float
    before: float
    after: float

    @property
    def residual(self) -> float:
        return matching.residual(self.after, self.target)

    @property
    def gap_closed(self) -> float | None:
        return (
            1 - abs(self.after - self.target) / abs(self.before - self.target) if self.before != self.target else None
        )

    @property
    def vacuous(self) -> bool:
        """Whether the arm was already within the tolerance before any matching."""
        return abs(self.before - self.target) <= self.match.tolerance * self.target


def run_costs(config: RunConfig) -> Costs:
    return dict(_counted(config.model.arch, config.data.seq_len, config.tokens))


_counted = functools.lru_cache(maxsize=4096)(costs_of)


def solve_matches(
    draft: Draft, targets: list[float], resolve: Callable[[RunConfig], RunConfig]
) -> tuple[RunConfig, tuple[Solved, ...]]:
    """Returns an arm's resolved config, with each varied setting at the value that comes nearest to its target."""
    # Nulls are resolved after each change, so that a width that follows from the varied one follows it.
    written = draft.settings.config()
    config = resolve(written)
    costs = run_costs(config)
    if not draft.matches:
        return config, ()

    keys, start = [match.vary for match in draft.matches], config.flat()
    for key in keys:
        if key == f"{ARCH}vocab_size":
            raise UserError(f"{draft.origin}: match.vary: a larger vocab_size only adds unused rows; vary another key")
        is_unset_option = key not in start  # It has its default, which the part's signature alone knows.
        if not is_unset_option and type(start[key]) is not int and int not in alternatives(RunConfig.types().get(key)):
            raise UserError(f"{draft.origin}: match.vary: {key} is not a whole-number setting with a value to start at")
    goals = [
        matching.Goal(target, start.get(m.vary) or 1, m.multiple_of, m.tolerance)
        for m, target in zip(draft.matches, targets, strict=True)
    ]

    def at(values: matching.Values) -> RunConfig:
        return resolve(written.updated(dict(zip(keys, values, strict=True))))

    def measure(values: matching.Values) -> list[float] | None:
        try:
            found = run_costs(at(values))
        except (SettingError, RuntimeError):  # No valid model, or a tensor too large to describe.
            return None
        return [found[match.equal] for match in draft.matches]

    values = matching.solve(goals, measure)
    if values is None:
        raise UserError(f"{draft.origin}: match: no multiple_of allows a valid value of {' and '.join(keys)}")
    config = at(values)
    matched = run_costs(config)
    solved = [
        Solved(match, value, target, costs[match.equal], matched[match.equal])
        for match, value, target in zip(draft.matches, values, targets, strict=True)
    ]
    missed = [index for index, one in enumerate(solved) if abs(one.residual) > one.match.tolerance]
    if missed:
        misses = [_miss(solved[index], matching.neighbours(goals, measure, values, index)) for index in missed]
        raise UserError(f"{draft.origin}: {'. Also, it '.join(misses)}{_conflicts(solved, missed, goals, measure)}")
    return config, tuple(solved)


def _conflicts(solved: list[Solved], missed: list[int], goals: list[matching.Goal], measure: matching.Measure) -> str:
    """Returns a sentence on the other matches that took a missed quantity further from its target, if any did."""
    values, causes = tuple(one.value for one in solved), []
    for index, one in enumerate(solved):
        before = measure((*values[:index], goals[index].start, *values[index + 1 :]))
        if before and any(
            at != index and abs(goals[at].residual(before[at])) < abs(solved[at].residual) for at in missed
        ):
            causes.append(f"the match on {one.match.equal} takes {one.match.vary} to {one.value}")
    return f". The matches conflict: {', and '.join(causes)}, which widens the gap" if causes else ""


def _miss(solved: Solved, nearby: dict[int, float]) -> str:
    match = solved.match
    problem = f"cannot match {match.arm}'s {match.equal} of {solved.target:,.0f} within {100 * match.tolerance:g}%"
    if len(nearby) > 1 and len(set(nearby.values())) == 1:
        return f"{problem}: {match.vary} does not move it from {solved.after:,.0f}. Vary another setting"
    values = ", ".join(
        f"{value} gives {quantity:,.0f} ({matching.residual(quantity, solved.target):+.2%})"
        for value, quantity in nearby.items()
    )
    return f"{problem}. The nearest values of {match.vary}: {values}. Vary another setting, or widen the tolerance"
