import math
import statistics

import pytest

from lit_tidegsa.study.launch.search import propose, pruning_step
from lit_tidegsa.study.spec import TuneSpec
from lit_tidegsa.study.tuning import Trial, best_trial, edges, next_step, opening_trials, reachable_choices
from lit_tidegsa.tracking.store import Run

LR = "model.optim.lr"
RANGE = {LR: {"low": 1e-4, "high": 1.0, "log": True}}


def trial(number, tuned, value, ending="completed"):
    return Trial(number, tuned, value, Run("", "", {"tidegsa.ended": ending}, {}, {}))


def search(objective, direction="minimize", **settings):
    tune, trials = TuneSpec.from_dict(settings), []
    opening = opening_trials(tune)
    for number in range(tune.budget):
        earlier = [(one, {}) for one in trials]
        tuned = opening[number] if number < len(opening) else propose(tune, direction, number, earlier)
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


def widened(objective, **settings):
    """The whole search: the budget's trials, and then each step past an edge."""
    tune, trials = TuneSpec.from_dict(settings), search(objective, **settings)
    while tuned := next_step(tune, trials, "minimize"):
        value = objective(tuned)
        trials.append(trial(len(trials), tuned, value, "diverged" if value is None else "completed"))
    best = best_trial(trials, "minimize")
    return [one.tuned for one in trials[tune.budget :]], best.tuned, list(map(str, edges(tune, trials, best)))


@pytest.mark.parametrize(
    ("best", "widen", "steps", "edge"),
    [
        (2e-3, 4, [], None),
        (1.6e-2, 4, [8e-3, 1.6e-2, 3.2e-2], None),
        (5e-4, 4, [5e-4, 2.5e-4], None),
        (1.0, 4, [8e-3, 1.6e-2, 3.2e-2, 6.4e-2], "0.064 is at the upper edge"),
        (1e-5, 0, [], "0.001 is at the lower edge"),
    ],
)
def test_a_search_steps_outward_until_its_best_value_is_inside(best, widen, steps, edge):
    space = {LR: {"choices": [2e-3, 1e-3, 4e-3]}}
    taken, chosen, found = widened(distance_from(best), space=space, widen=widen)
    assert [one[LR] for one in taken] == steps
    assert found == ([f"{LR} = {edge}"] if edge else []) and (edge or chosen[LR] == best)
    assert set(steps) <= set(reachable_choices(TuneSpec.from_dict({"space": space, "widen": widen}), LR))


def test_a_range_widens_too_and_a_divergence_closes_an_edge():
    def objective(tuned):
        return None if tuned[LR] > 0.02 else -tuned[LR]

    space = {LR: {"low": 1e-4, "high": 1e-2, "log": True}}
    taken, chosen, found = widened(objective, space=space, trials=4, sampler="random")
    assert [one[LR] for one in taken] == pytest.approx([10**-1.75, 10**-1.25])
    assert chosen == taken[0] and not found


@pytest.mark.parametrize(
    ("key", "choices", "sign", "steps"),
    [
        ("model.optim.weight_decay", [0, 0.1], 1, []),
        ("model.optim.warmup", [0.3, 0.6], -1, [1.0]),
        ("model.optim.warmup", [0.0, 0.4], -1, [0.8, 1.0]),
        ("model.arch.mixer_options.order", [2, 3], 1, [1]),
        ("model.optim.table_rows", ["all", "touched"], 0, []),
    ],
)
def test_the_limit_of_a_setting_is_no_edge(key, choices, sign, steps):
    taken, _, found = widened(lambda tuned: sign and sign * tuned[key], space={key: {"choices": choices}})
    assert [one[key] for one in taken] == steps and not found


def test_each_setting_is_widened_from_the_best_trial():
    def objective(tuned):
        return distance_from(4e-3)(tuned) + abs(tuned["model.optim.weight_decay"] - 0.4)

    space = {LR: {"choices": [1e-3, 2e-3]}, "model.optim.weight_decay": {"choices": [0.1, 0.2]}}
    _, chosen, found = widened(objective, space=space)
    assert list(chosen.values()) == [4e-3, 0.4] and not found


def test_a_linear_range_halves_towards_zero_and_stays_at_an_edge():
    space = {LR: {"low": 1e-4, "high": 1e-2}}
    taken, chosen, found = widened(distance_from(2e-6), space=space, sampler="random")
    assert [one[LR] for one in taken] == pytest.approx([9.25e-4 / 2**step for step in (1, 2, 3, 4)])
    assert chosen == taken[-1] and "lower edge" in found[0]


def test_the_learning_rate_goes_down_if_every_trial_diverges():
    def objective(tuned):
        return None if tuned[LR] > 0.2 else -tuned[LR]

    taken, chosen, found = widened(objective, space={LR: {"choices": [1.0, 0.5, 2.0]}})
    assert [one[LR] for one in taken] == [0.25, 0.125, 0.0625] and chosen[LR] == 0.125 and not found
