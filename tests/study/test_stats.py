import numpy as np
import pytest
from scipy import stats

from lit_tidegsa.study.stats import Evidence, Rules, holm, verdicts, with_advice

SPREAD = [-0.012, 0.004, 0.011, -0.007, 0.004]


def judge(differences, obstacles, lower_is_better=True, margin=None, gaps=None, dropped=0):
    """Tests one family with no looks."""
    evidence = [Evidence(*one) for one in zip(differences, obstacles, gaps or [None] * len(differences), strict=True)]
    findings = verdicts(evidence, Rules(lower_is_better, margin, dropped))
    return [with_advice(*one, margin, len(evidence) + dropped) for one in zip(findings, evidence, strict=True)]


def shifted(by):
    return [value + by for value in SPREAD]


def test_interval_and_p_values_equal_scipys():
    draw = np.random.default_rng(0)
    a, b = draw.normal(3, 0.02, (2, 6))
    (finding,) = judge([list(a - b)], [None], margin=0.03)
    paired = stats.ttest_rel(a, b)
    sides = [stats.ttest_1samp(a - b, bound, alternative=side) for bound, side in [(0.03, "less"), (-0.03, "greater")]]
    assert (finding.diff, finding.p, *finding.ci) == pytest.approx(
        ((a - b).mean(), paired.pvalue, *paired.confidence_interval())
    )
    assert finding.p_equivalent == pytest.approx(max(side.pvalue for side in sides))


def test_holm_on_a_worked_example():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])
    assert holm([]) == []


@pytest.mark.parametrize(
    ("shift", "margin", "lower_is_better", "verdict"),
    [
        (-0.1, None, True, "better"),
        (-0.1, None, False, "worse"),
        (0.1, 0.05, True, "worse"),
        (0.0, None, True, "inconclusive"),
        (0.0, 0.05, True, "equivalent"),
        (0.0, 0.001, True, "inconclusive"),
        (-0.1, 0.5, True, "equivalent"),  # Real, but too small to matter.
    ],
)
def test_verdicts(shift, margin, lower_is_better, verdict):
    assert judge([shifted(shift)], [None], lower_is_better, margin)[0].verdict == verdict


@pytest.mark.parametrize(
    ("differences", "obstacle", "reason"),
    [
        ([], None, "no seeds"),
        ([-1.0], None, "one seed"),
        ([0.0] * 3, None, "do not vary"),
        ([-0.1] * 3, None, "do not vary"),
        (shifted(-1), "diverged", "diverged"),
    ],
)
def test_what_cannot_be_tested_is_inconclusive_with_its_reason(differences, obstacle, reason):
    (finding,) = judge([differences], [obstacle], margin=10)
    assert (finding.verdict, finding.p, finding.ci) == ("inconclusive", None, None) and reason in finding.reason


def test_a_failed_comparison_does_not_ease_the_others():
    first, _ = judge([shifted(0.013), []], [None, "failed"])
    assert first.p < 0.05 < first.p_adjusted == 2 * first.p and first.verdict == "inconclusive"


@pytest.mark.parametrize(("shift", "margin"), [(0.006, None), (0.001, 0.007)])
def test_the_seeds_needed_give_80_percent_power(shift, margin):
    needed = judge([shifted(shift)], [None], margin=margin)[0].seeds_needed

    def power(seeds):
        samples = np.random.default_rng(0).normal(shift, np.std(SPREAD, ddof=1), (20_000, seeds))
        if margin is None:
            return np.mean(stats.ttest_1samp(samples, 0, axis=1).pvalue < 0.05)
        below = stats.ttest_1samp(samples, margin, axis=1, alternative="less").pvalue
        return np.mean(
            np.maximum(below, stats.ttest_1samp(samples, -margin, axis=1, alternative="greater").pvalue) < 0.05
        )

    assert power(needed - 1) < 0.81 and power(needed) > 0.79 and power(needed - 3) < 0.79


def test_an_effect_of_nothing_needs_more_seeds_than_anyone_has():
    (finding,) = judge([shifted(1e-6)], [None])
    assert finding.seeds_needed is None and "over 1000" in finding.reason


MARGIN, STUDIES = 0.1, 1500


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize(
    "effects",
    [[0, 0, 0, 0], [MARGIN, -MARGIN, MARGIN, -MARGIN], [0, MARGIN, -3 * MARGIN, 0.2 * MARGIN]],
    ids=["no effects", "at the margin", "mixed"],
)
def test_false_verdicts_stay_under_5_percent_and_intervals_cover_95(effects, seeds, monkeypatch):
    """Arms share a baseline and each seed's luck, as in a real study. Zero and the margin are the worst cases."""
    monkeypatch.setattr("lit_tidegsa.study.stats.seeds_needed", lambda *_: None)
    draw, effects = np.random.default_rng(seeds), np.array(effects, float)
    margin = MARGIN if effects.any() else None  # With a margin, `equivalent` would hide most false differences.
    false_difference = false_equivalence = covered = 0
    for _ in range(STUDIES):
        losses = 3 + draw.normal(0, 0.1, seeds) + draw.normal(0, 0.04, (5, seeds)) + np.append(0, effects)[:, None]
        findings = list(zip(judge((losses[1:] - losses[0]).tolist(), [None] * 4, True, margin), effects, strict=True))
        false_difference += any(
            (one.verdict == "better" and true >= 0) or (one.verdict == "worse" and true <= 0) for one, true in findings
        )
        false_equivalence += any(one.verdict == "equivalent" and abs(true) >= MARGIN for one, true in findings)
        covered += sum(one.ci[0] <= true <= one.ci[1] for one, true in findings)

    for errors in (false_difference, false_equivalence):
        assert stats.binomtest(errors, STUDIES, 0.05, alternative="greater").pvalue > 0.05
    assert covered / (4 * STUDIES) == pytest.approx(0.95, abs=0.012)


def test_dropped_comparisons_count_in_the_correction():
    (alone,), (among,) = (judge([shifted(0.013)], [None], dropped=dropped) for dropped in (0, 6))
    assert (alone.verdict, among.verdict) == ("worse", "inconclusive") and among.p_adjusted == 7 * alone.p


def split_seeds(draw, learns, seeds):
    """Each arm's accuracies: at the ceiling with its own probability, and otherwise at chance."""
    learnt = draw.random((len(learns), seeds)) < np.array(learns)[:, None]
    return np.where(learnt, 0.99, 0.29) + draw.normal(0, 0.003, learnt.shape)


@pytest.mark.parametrize(
    ("learns", "margin", "seeds"),
    [((0.8, 0.95), 0.02, 5), ((0.97, 1.0), 0.02, 120), ((0.7, 1.0), 0.2, 20), ((0.05, 0.2), 0.1, 10)],
)
def test_seeds_that_split_give_no_false_equivalence(learns, margin, seeds, monkeypatch):
    monkeypatch.setattr("lit_tidegsa.study.stats.seeds_needed", lambda *_: None)
    assert 0.7 * (learns[1] - learns[0]) >= margin
    draw, counts = np.random.default_rng(0), {None: 0, 0.75: 0}
    for _ in range(STUDIES):
        a, b = split_seeds(draw, learns, seeds)
        for gap in counts:
            counts[gap] += judge([list(a - b)], [None], False, margin, [gap])[0].verdict == "equivalent"
    assert counts[0.75] <= 0.05 * STUDIES
    assert seeds != 5 or counts[None] > 0.2 * STUDIES  # What the t tests give alone.


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_equal_arms_whose_seeds_split_are_not_told_apart(seeds, monkeypatch):
    monkeypatch.setattr("lit_tidegsa.study.stats.seeds_needed", lambda *_: None)
    draw, errors = np.random.default_rng(1), 0
    for _ in range(STUDIES):
        scores = split_seeds(draw, [0.5] * 5, seeds)
        findings = judge((scores[1:] - scores[0]).tolist(), [None] * 4, False, gaps=[0.75] * 4)
        errors += any(one.verdict != "inconclusive" for one in findings)
    assert errors <= 0.05 * STUDIES


def test_enough_seeds_at_the_ceiling_do_show_equivalence():
    def finding(seeds):
        a, b = split_seeds(np.random.default_rng(0), (1, 1), seeds)
        return judge([list(a - b)], [None], False, 0.1, [0.75])[0]

    # By the rule of three, the share of unseen failures is under 3 / n, and must be under 0.1 / 0.75.
    few = finding(5)
    assert few.verdict == "inconclusive" and "split" in few.reason and 20 <= few.seeds_needed <= 25
    assert finding(25).verdict == "equivalent"
