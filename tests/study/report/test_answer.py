"""The opening sentences claim what the comparisons support, and no more."""

import pytest

from lit_tidegsa.study.report.answer import answer
from lit_tidegsa.tracking.store import Ending

TIDE = {"set": {"model.arch.tide.banks": 2}}
CONTROL = {"match": {"arm": "tide", "equal": "params", "vary": "model.arch.mlp_hidden"}}
DENSE, LOWER = [3.50, 3.52, 3.51], [3.30, 3.321, 3.312]


def test_a_winner_with_no_control_is_called_unmatched(lab):
    lead = answer(lab.results({"dense": {}, "tide": TIDE}, {"dense": DENSE, "tide": LOWER})).lead
    assert lead.startswith("tide is better than dense (test/loss -0.199")
    assert "it is unmatched: it has 1.7" in lead
    assert "No matched control" in lead


def test_a_winner_at_no_more_cost_is_not_called_unmatched(lab):
    lead = answer(lab.results({"tide": TIDE, "dense": {}}, {"tide": DENSE, "dense": LOWER})).lead
    assert lead.startswith("dense is better than tide")
    assert "no cost more than 1% higher" in lead
    assert "unmatched" not in lead


@pytest.mark.parametrize(
    ("control", "sentence"),
    [
        ([3.45, 3.472, 3.459], "Matched on params, tide is better than wide."),
        ([3.301, 3.320, 3.314], "Matched on params, wide is equivalent to tide within ±0.02."),
        ([3.25, 3.42, 3.30], "Matched on params, wide against tide is inconclusive (about"),
        ([3.4, Ending.DIVERGED, 3.4], "is inconclusive (1 of 3 seeds of wide failed or diverged)."),
        ([3.20, 3.222, 3.209], "Matched on params, wide is better than tide, though with 2."),
    ],
)
def test_the_lead_says_what_the_control_shows(lab, control, sentence):
    arms = {"dense": {}, "tide": TIDE, "wide": CONTROL}
    results = lab.results(arms, {"dense": DENSE, "tide": LOWER, "wide": control}, margin=0.02)
    assert sentence in answer(results).lead


@pytest.mark.parametrize("listed", ["tide first", "tide second", None])
def test_the_lead_names_a_control_that_wins_however_many_lose(lab, listed):
    controls = {f"wide{index}": CONTROL | {"set": {"model.optim.warmup": index / 10}} for index in range(1, 6)}
    outcomes = {name: [3.6, 3.622, 3.609] for name in controls} | {"wide5": [3.20, 3.222, 3.209]}
    pairs = [["tide", name][:: -1 if listed == "tide second" else 1] for name in controls]
    settings = {"compare": [["tide", "dense"], *pairs]} if listed else {}
    results = lab.results(
        {"dense": {}, "tide": TIDE} | controls, {"dense": DENSE, "tide": LOWER} | outcomes, **settings
    )
    assert "wide5 is better than tide" in answer(results).lead


def test_inconclusive_is_not_worded_as_no_difference(lab):
    outcomes = {"a": DENSE, "b": [3.4, 3.6, 3.5], "c": [3.6, 3.4, 3.55]}
    lead = answer(lab.results(dict.fromkeys(outcomes), outcomes)).lead
    assert lead.startswith("No arm is shown to be better than a")
    assert "neither shown nor ruled out: b and c" in lead


def test_maximize_turns_the_verdict(lab):
    results = lab.results({"a": None, "b": None}, {"a": DENSE, "b": LOWER}, direction="maximize")
    assert answer(results).lead.startswith("b is worse than a (test/loss -0.199")


@pytest.mark.parametrize(("tag", "condition"), [("precision", "precision"), ("fp32_products", "use of TF32")])
def test_runs_in_another_precision_are_flagged_in_the_lead(lab, tag, condition):
    results = lab.results({"a": None, "b": None}, {"a": DENSE, "b": LOWER}, {name: {tag: name} for name in "ab"})
    assert f"differ in {condition}" in answer(results).lead


def test_the_opening_sentence_says_whether_the_learning_rate_was_tuned(lab, known):
    lead = answer(lab.results({"dense": {}, "tide": TIDE}, {"dense": DENSE, "tide": LOWER})).lead
    assert "one learning rate" in lead.split(". ")[0] and "one learning rate" not in known.report.text


def test_every_arm_is_accounted_for(known):
    opening = " ".join(known.report.text.splitlines()[2:4])
    assert opening.startswith("tide is better than dense")
    assert "Equivalent to dense within ±0.02: normed." in opening
    assert "neither shown nor ruled out: wide." in opening
