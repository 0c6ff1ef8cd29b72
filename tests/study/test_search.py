import math
import statistics

import pytest

from lit_tidegsa.study.jobs import Trial, best_trial, edges
from lit_tidegsa.study.search import propose, pruning_step
from lit_tidegsa.study.spec import TuneSpec
from lit_tidegsa.train.tracking import Run

LR = "model.optim.lr"
RANGE = {LR: {"low": 1e-4, "high": 1.0, "log": True}}


def trial(number, tuned, value, ending="completed"):
    return Trial(number, tuned, value, Run("", "", {"tidegsa.ended": ending}, {}, {}))


def search(objective, direction="minimize", **settings):
    tune, trials = TuneSpec.from_dict(settings), []
    for number in range(tune.budget):
        tuned = propose(tune, direction, number, [(one, {}) for one in trials])
        value = objective(tuned)
        trials.append(trial(number, tuned, value, "diverged" if value is None else "completed"))
    return trials


def distance_from(best):
    return lambda tuned: abs(math.log10(tuned[LR] / best))


def test_arms_share_the_opening_trials_and_a_search_repeats_exactly():
    low, again, high = (
        [one.tuned[LR] for one in search(distance_from(best), space=RANGE, trials=8)] for best in (1e-3, 1e-3, 0.3)
    )
    assert low == again and low[:4] == high[:4] and low[4:] != high[4:]
    assert sorted(low[:4]) == pytest.approx([10**-3.5, 10**-2.5, 10**-1.5, 10**-0.5])
    assert len(set(low)) == 8


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_later_trials_close_in_on_the_best_though_some_diverge(direction, sign):
    def objective(tuned):
        return None if tuned[LR] > 0.05 else sign * distance_from(1e-3)(tuned)

    searches = [search(objective, direction, space=RANGE, trials=8, seed=seed) for seed in range(10, 20)]
    assert statistics.fmean(abs(best_trial(trials, direction).value) for trials in searches) < 0.25  # Opening: 0.5.
    assert all(len(trials) == 8 and any(one.value is None for one in trials[:4]) for trials in searches)


@pytest.mark.parametrize(("trials", "expected"), [(99, 6), (6, 6), (5, 5)])
def test_no_combination_of_choices_is_tried_twice(trials, expected):
    space = {LR: {"choices": [0.1, 0.2, 0.3]}, "model.optim.betas": {"choices": [[0.9, 0.95], [0.9, 0.99]]}}
    tried = [one.tuned for one in search(lambda tuned: tuned[LR], space=space, trials=trials)]
    assert len({str(tuned) for tuned in tried}) == len(tried) == expected
    assert all(tuned["model.optim.betas"] in space["model.optim.betas"]["choices"] for tuned in tried)


def test_a_range_is_whole_only_where_the_setting_is():
    space = {"model.arch.mixer_options.width": {"low": 1, "high": 9}, "model.optim.weight_decay": {"low": 0, "high": 1}}
    for one in search(lambda _: 1.0, space=space, trials=4):
        assert [type(value) for value in one.tuned.values()] == [int, float]


@pytest.mark.parametrize(
    ("curve", "direction", "step"),
    [
        ({10: 9, 20: 9, 30: 9, 40: 9}, "minimize", 20),
        ({10: 9, 20: 4.5, 30: 4.4, 40: 9}, "minimize", 30),
        ({10: 9, 20: 4.5, 30: 3.9, 40: 9}, "minimize", None),
        ({10: 9, 20: 9, 30: 9}, "maximize", None),
    ],
)
def test_pruning_is_by_step_after_a_third_of_the_run(curve, direction, step):
    tune = TuneSpec.from_dict({"space": RANGE, "prune": True})
    earlier = [(trial(n, {LR: 0.1}, 2 + n), {10: 5 + n, 20: 4 + n, 30: 3 + n, 40: 2 + n}) for n in range(3)]
    assert pruning_step(tune, direction, earlier, curve, 40) == step


@pytest.mark.parametrize(
    ("space", "tried", "best", "warning"),
    [
        (RANGE, [1e-3, 1e-2, 1e-1], 1e-2, None),
        (RANGE, [1e-3, 1e-2, 1e-1], 1e-1, "upper edge of the trials"),
        (RANGE, [1e-4, 2e-4, 1e-1], 2e-4, "lower edge of the space"),
        ({LR: {"choices": [0.3, 0.1, 0.2]}}, [0.1, 0.2, 0.3], 0.3, "upper edge of the space"),
        ({LR: {"choices": [0.3, 0.1, 0.2]}}, [0.1, 0.2, 0.3], 0.2, None),
    ],
)
def test_a_best_value_at_an_edge_is_warned_of(space, tried, best, warning):
    trials = [trial(number, {LR: value}, float(value != best)) for number, value in enumerate(tried)]
    found = edges(TuneSpec.from_dict({"space": space}), trials, best_trial(trials, "minimize"))
    assert [warning in phrase for phrase in found] == ([True] if warning else [])
