"""Ladders, on made-up curves whose multiplier and trend are known."""

import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import lit_tidegsa
from lit_tidegsa.study.collect import collect, open_study
from lit_tidegsa.study.report import summary
from lit_tidegsa.study.scaling import multiplier, slope
from lit_tidegsa.study.stats import Evidence, Rules, verdicts

THETA, STEPS, LR = "model.arch.rope_theta", "trainer.max_steps", "model.optim.lr"
SIZES = {"s": {STEPS: 8}, "m": {STEPS: 32}, "l": {STEPS: 128}}
STUDY = {"arms": {"dense": {}, "new": {"set": {THETA: 2}}}, "seeds": [0, 1, 2], "sizes": SIZES, "ladder": list(SIZES)}
NOISE = np.random.default_rng(0).normal(0, 0.001, (2, 129, 4))


def law(cost, power=0.3):
    return 2 + 2 * cost**-power


@pytest.mark.parametrize(("spacing", "true", "noise"), [(4, 2, 0.01), (4, 1.3, 1e-4), (10, 5, 1e-4), (4, 0.6, 0.02)])
def test_the_multiplier_is_found_and_its_interval_covers_it(spacing, true, noise):
    draw, costs, found = np.random.default_rng(0), [1, spacing, spacing**2], []
    for _ in range(150):
        luck = draw.normal(0, 0.05, 5)  # A seed moves all its runs alike.
        theirs = [[(cost, law(cost) + one + draw.normal(0, noise)) for cost in costs] for one in luck]
        found.append(multiplier([(spacing, law(spacing * true) + one + draw.normal(0, noise)) for one in luck], theirs))
    assert np.median([one.value for one in found]) == pytest.approx(true, rel=0.02 if spacing == 4 else 0.07)
    assert sum(not one.ci[0] < true < one.ci[1] for one in found) <= stats.binom.isf(0.01, len(found), 0.05)


def test_on_a_straight_line_it_is_the_t_interval_of_the_logs():
    true = [1.5, 2, 1.8]
    found = multiplier([(1, -math.log(x)) for x in true], [[(cost, -math.log(cost)) for cost in (1, 3, 20)]] * 3)
    expected = stats.ttest_1samp(np.log(true), 0).confidence_interval()
    assert (found.value, *found.ci) == pytest.approx((stats.gmean(true), *np.exp(expected)))


def test_beyond_the_ladder_there_is_only_a_bound():
    theirs = [[(cost, law(cost)) for cost in (1, 4, 16)]] * 3
    for factors, bound, value in [([9, 9, 9], "at_least", 4), ([0.1, 0.1, 0.1], "at_most", 0.25)]:
        found = multiplier([(4, law(4 * x)) for x in factors], theirs)
        assert (found.bound, found.value, found.ci) == (bound, pytest.approx(value), None)
    one_beyond = multiplier([(4, law(4 * x)) for x in (3, 3.5, 9)], theirs)
    assert one_beyond.bound == "at_least" and one_beyond.value < 3
    assert multiplier([(4, law(4 * x)) for x in (0.1, 1, 9)], theirs) is None
    # A size that does worse than a smaller one is no way to reach a loss.
    assert multiplier([(1, 2.5)], [[(1, 3), (4, 3.2), (16, 2)]]).value == pytest.approx(4)


def test_the_trends_interval_covers_the_true_slope():
    draw, flops = np.random.default_rng(0), [1e9, 5e9, 1e11]
    differences = -0.3 + 0.01 * np.log(flops) + draw.normal(0, 0.02, (4000, 4, 3)) * [3, 1, 0.5]
    found = [verdicts([Evidence([slope(flops, seed) for seed in one.tolist()])], Rules())[0] for one in differences]
    assert sum(not one.ci[0] < 0.01 < one.ci[1] for one in found) <= stats.binom.isf(0.01, len(found), 0.05)


def loss(config):
    """The new arm is worth twice the compute, so its gain in nats shrinks."""
    is_new, steps = config.model.arch.rope_theta == 2, config.trainer.max_steps
    return law(steps / 8 * (1 + is_new)) + NOISE[int(is_new), steps % 129, config.seed_everything]


def scaling(project):
    (found,) = project("report", "study.yaml", "--json").json["scaling"]
    return found


def test_a_ladder_is_one_study_with_one_report(project, study, made_up):
    made_up(loss, flags=["--size", "s"], **STUDY)
    assert scaling(project)["reason"] == "the size m has not started"
    assert len(made_up(loss, **STUDY)) == 12
    assert project("plan", "study.yaml", "--json").json["runs"] == 18
    whole = project("report", "study.yaml", "--json").json
    assert whole["sizes"]["m"] == project("report", "study.yaml", "--json", "--size", "m").json

    (found,) = whole["scaling"]
    for size in "sm":
        assert found["multipliers"][size]["value"] == pytest.approx(2, rel=0.02)
        assert found["time_multipliers"][size]["value"] == pytest.approx(2**0.5, rel=0.02)
        assert found["multipliers"][size]["ci"][0] < 2 < found["multipliers"][size]["ci"][1]
    assert found["multipliers"]["l"] is None and found["bounds"] == {"l": {"at_least": pytest.approx(1)}}
    arms = [one["arms"] for one in whole["sizes"].values()]
    differences = [[one["new"]["values"][seed] - one["dense"]["values"][seed] for seed in "012"] for one in arms]
    slopes = np.polyfit(np.log([one["dense"]["train_flops"] for one in arms]), differences, 1)[0]
    trend, test = found["trend"], stats.ttest_1samp(slopes, 0)
    assert (trend["slope"], *trend["ci"]) == pytest.approx((slopes.mean(), *test.confidence_interval()))
    assert trend["verdict"] == "shrinks" and not found["exploratory"]

    text = project("report", "study.yaml").out
    assert text.splitlines()[2].startswith("new's gain over dense shrinks with compute")
    assert (
        f"at m, dense needs {found['multipliers']['m']['value']:.2f}× the FLOPs" in text and len(text.splitlines()) < 25
    )
    (folder,) = project.folder.glob("mlruns/reports/*")
    assert {path.stem for path in folder.glob("figures/*.svg")} == {"scaling", "trend"}
    assert lit_tidegsa.results("study.yaml").scaling["multiplier"].isna().tolist() == [False, False, True]
    turned = project("report", "study.yaml", "--json", "--against", "new").json["scaling"][0]
    assert turned["exploratory"] and turned["multipliers"]["m"]["value"] == pytest.approx(0.5, rel=0.02)

    assert "dense vs new: deficit narrows" in project("report", "study.yaml", "--against", "new").out

    study.write(**STUDY | {"ladder": ["s", "m"]})
    assert scaling(project)["exploratory_because"] == "l left the ladder after the results"


def test_a_comparison_that_only_one_size_makes_shows_no_multiplier_in_mlflow(project, study, made_up):
    arms, pair = STUDY["arms"] | {"other": {"set": {THETA: 3}}}, ["new", "dense"]
    sizes = {"s": SIZES["s"] | {"compare": [pair, ["new", "other"]]}, "m": SIZES["m"]}
    made_up(loss, arms=arms, seeds=[0, 1], compare=[pair], sizes=sizes, ladder=list(sizes))
    studies, experiment = open_study(Path("study.yaml"))
    rows = {
        row.cells["against"]: row.cells for row in summary.rows(collect(studies, experiment)) if row.name == "new (s)"
    }
    assert {"multiplier", "trend"} <= rows["dense"].keys()
    assert not {"multiplier", "trend"} & rows["other"].keys() and rows["other"]["mean"] == rows["dense"]["mean"]


def test_a_size_that_is_added_after_the_trend_was_seen_is_a_second_test(project, study, made_up):
    made_up(loss, **STUDY | {"ladder": ["s", "m"], "sizes": {size: SIZES[size] for size in "sm"}})
    first = scaling(project)["trend"]
    assert len(made_up(loss, **STUDY)) == 6
    found = scaling(project)
    assert first["p_adjusted"] == first["p"] and found["trend"]["p_adjusted"] == 2 * found["trend"]["p"]
    assert not found["exploratory"]


def test_a_ladder_chosen_after_the_results_is_exploratory_and_other_text_gives_no_curve(project, study, made_up):
    sizes = {"s": SIZES["s"], "m": SIZES["m"] | {"data.max_eval_bytes": 300}}
    two = STUDY | {"sizes": sizes, "seeds": [0, 1], "ladder": None}
    made_up(loss, flags=["--size", "s", "--size", "m"], **two)
    assert made_up(loss, **two | {"ladder": ["s", "m"]}) == [] and "no multiplier or trend" in made_up.outcome.err
    found = scaling(project)
    assert found["exploratory_because"] == "the ladder was chosen after its sizes had results"
    assert "different test text" in found["reason"] and found["multipliers"] == {"s": None, "m": None}
    assert found["trend"]["verdict"] == "inconclusive"


def test_each_size_starts_its_search_at_the_best_rate_of_the_size_below(project, study, made_up):
    def best_at_four_times_the_base(config):
        return 3 + math.log(config.model.optim.lr / 0.04) ** 2 + config.model.arch.rope_theta / 1e5

    two = STUDY | {"ladder": ["s", "m"], "seeds": [0], "set": {LR: 0.01}, "tune": ...}
    made_up(best_at_four_times_the_base, **two)
    trials = lit_tidegsa.results("study.yaml").trials.query("arm == 'new'")
    assert trials.groupby("size")[LR].agg(list).to_dict() == {
        "s": [0.01, 0.005, 0.02, 0.04, 0.08],
        "m": [0.04, 0.02, 0.08],
    }
    assert made_up(best_at_four_times_the_base, flags=["--size", "m"], **two) == []


def test_a_budget_in_tokens_per_parameter_is_the_baselines_for_every_arm(project, study):
    arms = {"dense": {}, "tide": {"set": {"model.arch.tide.banks": 2}}}
    sizes = {"s": {"tokens_per_param": 2}, "m": {"tokens_per_param": 2, "model.arch.d_model": 32}}
    planned = project("plan", study.write(arms=arms, sizes=sizes, ladder=["s", "m"]), "--json").json
    for one in planned["sizes"].values():
        steps = math.ceil(2 * one["arms"]["dense"]["params"] / (24 * 5))
        assert [arm["config"]["trainer"]["max_steps"] for arm in one["arms"].values()] == [steps, steps]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ladder": ["s", "mm"]}, "ladder: there is no size 'mm'. Did you mean m?"),
        ({"ladder": ["s"]}, "ladder: must list at least two sizes"),
        ({"ladder": ["s", "m", "s"]}, "none twice"),
        ({"ladder": "s"}, "ladder: expected a list"),
        ({"ladder": ["m", "s"]}, "ladder: list the sizes from the least compute to the most"),
        ({"sizes": SIZES | {"l": {STEPS: 128, "seeds": [7, 8]}}}, "ladder: its sizes must share their seeds"),
        ({"sizes": SIZES | {"l": {STEPS: 128, "looks": [2, 3]}}}, "ladder: the sizes m and l must have the same"),
        ({"sizes": SIZES | {"l": {STEPS: 128, "arms": {"dense": {}}}}}, "ladder: no comparison"),
        ({"tokens_per_param": 2}, "sizes.s: tokens_per_param and trainer.max_steps both set the budget"),
    ],
)
def test_a_mistake_is_named_before_training(project, study, change, words):
    assert words in project.refused("sweep", study.write(**STUDY | change))
