"""Tests a study's contrasts on its arms' results, and says how many seeds each arm needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lit_tidegsa.study.contrasts import Contrast
from lit_tidegsa.study.jobs import Jobs, noted_for
from lit_tidegsa.study.looks import Looks
from lit_tidegsa.study.metrics import Direction
from lit_tidegsa.study.stats import Evidence, PairedTest, Rules, judge_in_stages, with_advice
from lit_tidegsa.study.verdicts import fairness
from lit_tidegsa.study.verdicts.arm_results import ArmResult, arm_result
from lit_tidegsa.study.verdicts.declared import Declarations

_Identities = tuple[tuple[str, ...], tuple[str, ...]]
"""The identities of the arms on the two sides of a contrast."""


@dataclass(frozen=True)
class Judged:
    differences: dict[int, float]
    """The contrast on each seed that the test took."""
    finding: PairedTest


@dataclass(frozen=True)
class Judge:
    arms: Mapping[str, ArmResult]
    metric: str
    direction: Direction | None
    margin: float | None
    looks: Looks

    def findings(self, contrasts: Sequence[Contrast], dropped: int, staged: bool) -> dict[Contrast, Judged]:
        """Tests the contrasts as one family of Holm's method.

        With `staged`, each stops at the first look that decides it. Otherwise each takes all the seeds that its arms
        share, which is still one of the looks.
        """
        seeds, findings, size = self._test(contrasts, dropped, staged)
        found = {}
        for contrast in contrasts:
            count = seeds.get(self._identities(contrast), self._shared(contrast))
            differences = self._differences(contrast, count)
            if (finding := findings.get(self._identities(contrast))) is None:
                same = "they are the same runs, so the differences do not vary"
                finding = PairedTest(0.0 if differences else None, reason=same)
            elif reason := fairness.failure([self.arms[name] for name in contrast.arms]):
                finding = PairedTest(finding.diff, reason=reason)  # The seed may have come after the deciding look.
            else:
                finding = with_advice(finding, self.evidence(contrast, count), self.margin, size)
                reasons = (self._under_tuned(side) for side in (contrast.plus, contrast.minus))
                finding = fairness.allowing_for_edges(finding, *reasons)
            found[contrast] = Judged(differences, finding)
        return found

    def seeds_by_identity(self, contrasts: Sequence[Contrast], dropped: int) -> dict[str, int]:
        """Returns the look that each tested arm has to reach, as far as the results so far tell."""
        needed: dict[str, int] = {}
        for (plus, minus), count in self._test(contrasts, dropped, staged=True)[0].items():
            needed |= {identity: max(count, needed.get(identity, 0)) for identity in plus + minus}
        return needed

    def evidence(self, contrast: Contrast, count: int) -> Evidence:
        arms = [self.arms[name].first(count) for name in contrast.arms]
        gap = fairness.split_gap(arms, self.metric)
        return Evidence(
            differences=list(self._differences(contrast, count).values()),
            obstacle=fairness.obstacle(arms, self.metric, self.direction),
            gap=gap and gap * contrast.weight * len(contrast.plus),
            cells=len(contrast.plus),
            is_waiting=any(one.waiting for one in arms),
        )

    def _test(
        self, contrasts: Sequence[Contrast], dropped: int, staged: bool
    ) -> tuple[dict[_Identities, int], dict[_Identities, PairedTest], int]:
        """Returns the seeds that each distinct contrast took, its test, and the size of the family."""
        distinct = {sides: one for one in contrasts if (sides := self._identities(one))[0] != sides[1]}
        tested = list(distinct.values())
        rules = Rules(self.direction != "maximize", self.margin, dropped, self.looks)
        stages = [self.looks if staged and self.looks else (self._shared(one),) for one in tested]
        seeds, findings = judge_in_stages(stages, lambda index, count: self.evidence(tested[index], count), rules)
        return (
            dict(zip(distinct, seeds, strict=True)),
            dict(zip(distinct, findings, strict=True)),
            len(tested) + dropped,
        )

    def _identities(self, contrast: Contrast) -> _Identities:
        """Arms that resolve to the same config share their runs, so contrasts that differ only in them count as one."""
        plus, minus = (
            sorted(self.arms[name].arm.identity for name in side) for side in (contrast.plus, contrast.minus)
        )
        return tuple(plus), tuple(minus)

    def _shared(self, contrast: Contrast) -> int:
        return min(len(self.arms[name].seeds) for name in contrast.arms)

    def _differences(self, contrast: Contrast, count: int) -> dict[int, float]:
        return contrast.by_seed({name: self.arms[name].first(count).values for name in contrast.arms})

    def _under_tuned(self, names: Sequence[str]) -> str | None:
        return next(filter(None, (fairness.under_tuned(self.arms[name], self.metric) for name in names)), None)


def seeds_to_run(jobs: Jobs, declared: Declarations, experiment_tags: Mapping[str, str]) -> dict[str, int]:
    """Returns how many seeds each arm of a study with looks needs so far.

    It replays the looks from the first, on the stored results alone. So it does not depend on the order in which runs
    ended, on restarts, or on runs that exist beyond an arm's last look.
    """
    plan, spec = jobs.plan, jobs.spec
    assert spec.looks
    arms = {
        name: arm_result(jobs, arm, spec.metric, noted_for(experiment_tags, arm)) for name, arm in plan.arms.items()
    }
    judge = Judge(arms, spec.metric, spec.direction_of(spec.metric), spec.margin, spec.looks)
    family = declared.family(plan.pairs)
    needed = judge.seeds_by_identity(family, declared.dropped(family))
    return {name: needed.get(arm.identity, spec.looks[0]) for name, arm in plan.arms.items()}
