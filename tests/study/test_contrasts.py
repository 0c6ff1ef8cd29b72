"""`compare`, and the main effects and interactions of a grid."""

import itertools

import numpy as np
import pytest
from scipy import stats

from lit_tidegsa.study.contrasts import grid_effects
from lit_tidegsa.study.spec import StudySpec
from lit_tidegsa.study.stats import holm
from lit_tidegsa.tracking.store import Ending

THETA, WIDTH = "model.arch.rope_theta", "model.arch.mlp_hidden"
ARMS = {name: {"set": {THETA: place}} for place, name in enumerate("abc", 1)}
GRID = {"g": {"grid": {THETA: [1, 2], WIDTH: [32, 64]}}}
NOISE = np.random.default_rng(0).normal(0, 0.01, (4, 3, 4))


def loss(config):
    """The second theta costs 0.2 at the first width and gains 0.6 at the second. Width alone does nothing."""
    theta, wide = int(config.model.arch.rope_theta), config.model.arch.mlp_hidden == 64
    return 3 + (theta == 2) * (-0.6 if wide else 0.2) + NOISE[theta, int(wide), config.seed_everything]


def test_effects_equal_differences_of_the_cells_means():
    grid = {"a": [0, 1, 2], "b": [0, 1], "fixed": [7], "c": [0, 1]}
    cells = list(itertools.product(*grid.values()))
    values = np.random.default_rng(0).normal(size=(3, 2, 1, 2))
    by_arm = {"-".join(map(str, ["g", *cell])): {0: value} for cell, value in zip(cells, values.flat, strict=True)}
    effects = grid_effects(StudySpec.from_dict({"name": "x", "arms": {"g": {"grid": grid}}}))
    found = {tuple((x.key, x.later) for x in one.factors): one.contrast.by_seed(by_arm)[0] for one in effects}
    assert len(found) == 4 + 5
    assert found[("a", 2),] == pytest.approx(values[2].mean() - values[0].mean())
    assert found[("c", 1),] == pytest.approx(values[..., 1].mean() - values[..., 0].mean())
    means = values.mean((2, 3))
    assert found[("a", 1), ("b", 1)] == pytest.approx((means[1, 1] - means[0, 1]) - (means[1, 0] - means[0, 0]))
    assert grid_effects(StudySpec.from_dict({"name": "x", "arms": {"g": {"grid": {"a": [0, 1], "b": [0]}}}})) == []


def test_compare_replaces_the_default_pairs_and_cannot_be_narrowed_for_free(project, study, made_up):
    made_up(loss, arms=ARMS, seeds=[0, 1, 2], compare=[["b", "c"]])
    (one,) = study.report()["comparisons"]
    assert (one["arm"], one["against"], one["verdict"], one["exploratory"]) == ("b", "c", "worse", False)
    assert one["p_adjusted"] == one["p"] and "leaves out a" in study.report()["cautions"][0]

    study.write(arms=ARMS, seeds=[0, 1, 2], compare=[["b", "a"]])
    (late,) = study.report()["comparisons"]
    assert late["exploratory"] and late["p_adjusted"] == 2 * late["p"]


def test_a_pair_that_is_dropped_before_it_ran_still_counts(project, study, made_up):
    def crashes(config):
        return Ending.CRASHED if config.model.arch.rope_theta == 3 else loss(config)

    made_up(crashes, code=1, arms=ARMS, seeds=[0, 1])
    study.write(arms=ARMS, seeds=[0, 1], compare=[["b", "a"]])
    (one,) = study.report()["comparisons"]
    assert not one["exploratory"] and one["p_adjusted"] == 2 * one["p"]


def test_a_grid_reports_its_effects_in_one_family_with_its_comparisons(project, study, made_up):
    made_up(loss, arms=GRID, seeds=[0, 1, 2, 3])
    found = study.report()
    a, b, c, d = (np.array(list(arm["values"].values())) for arm in found["arms"].values())
    expected = {(THETA,): (c + d - a - b) / 2, (WIDTH,): (b + d - a - c) / 2, (THETA, WIDTH): (d - b) - (c - a)}
    assert [tuple(one["keys"]) for one in found["effects"]] == list(expected)
    for one, by_seed in zip(found["effects"], expected.values(), strict=True):
        test = stats.ttest_1samp(by_seed, 0)
        assert (one["diff"], one["p"], *one["ci"]) == pytest.approx(
            (by_seed.mean(), test.pvalue, *test.confidence_interval())
        )
        assert (one["grid"], one["verdict"], one["exploratory"]) == ("g", "better", False)
    tests = found["comparisons"] + found["effects"]
    assert [one["p_adjusted"] for one in tests] == holm([one["p"] for one in tests])

    text = project("report", "study.yaml").out
    assert f"{THETA} and {WIDTH} interact: changing the first from 1 to 2 works better" in text
    assert "when the second is 64 than when it is 32 (test/loss -0.8" in text
    assert f"On average, changing {WIDTH} from 32 to 64 is better" in text and "unmatched: params ×1." in text
    (figure,) = project.folder.glob("mlruns/reports/*/figures/effects.svg")
    assert f"× {WIDTH}: 32 → 64" in figure.read_text()

    # The same cells, with the effects alone. The comparisons that were made stay in the correction.
    study.write(arms=GRID, seeds=[0, 1, 2, 3], compare=[])
    assert study.report()["comparisons"] == [] and "counts 3 earlier" in study.report()["cautions"][0]
    study.write(arms=GRID, seeds=[0, 1, 2, 3], margin=0.1)
    assert all("margin was added" in one["exploratory_because"] for one in study.report()["effects"])


def test_a_real_effect_within_the_margin_is_not_called_no_difference(project, made_up):
    made_up(loss, arms=GRID, seeds=[0, 1, 2, 3], margin=0.5)
    text = project("report", "study.yaml").out
    assert f"changing {THETA} from 1 to 2 has an effect within ±0.5 (test/loss -0." in text


def test_a_grid_laid_over_finished_arms_is_exploratory_and_weighs_on_nothing(study, made_up):
    cells = {f"g-{a}-{b}": {"set": {THETA: a, WIDTH: b}} for a in (1, 2) for b in (32, 64)}
    made_up(loss, arms=cells, seeds=[0, 1])
    before = study.report()["comparisons"]
    assert made_up(loss, arms=GRID, seeds=[0, 1]) == []
    found = study.report()
    assert found["comparisons"] == before and [one["exploratory"] for one in found["effects"]] == [True] * 3


def test_one_cell_that_diverges_leaves_every_effect_without_a_verdict(study, made_up):
    def diverges(config):
        arch = config.model.arch
        return (
            Ending.DIVERGED
            if (arch.rope_theta, arch.mlp_hidden, config.seed_everything) == (2, 32, 0)
            else loss(config)
        )

    made_up(diverges, arms=GRID, seeds=[0, 1, 2], looks=[2, 3], compare=[])
    assert {(one["p"], one["reason"]) for one in study.report()["effects"]} == {
        (None, "1 of 2 seeds of g-2-32 failed or diverged")
    }


@pytest.mark.parametrize(
    ("compare", "words"),
    [
        ([["b", "aa"]], "compare: there is no arm 'aa'. Did you mean a?"),
        (["b", "a"], "compare: expected pairs of arms"),
        ([["a", "b", "c"]], "compare: expected pairs of arms"),
        ([["a", "a"]], "compare: sets a against itself"),
        ([["a", "b"], ["b", "a"]], "compare: lists a and b twice"),
        ([], "compare: is empty"),
    ],
)
def test_a_mistake_is_named_before_training(project, study, compare, words):
    assert words in project.refused("sweep", study.write(arms=ARMS, compare=compare))
