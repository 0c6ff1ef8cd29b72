"""Every table and figure against SciPy and NumPy, on values that are known."""

import html
import re

import numpy as np
import pytest
from scipy import stats

from lit_tidegsa.study.plan import make_plan
from lit_tidegsa.study.report import notation, series, trained
from lit_tidegsa.study.results import gather

PAIRS = [("tide", "dense"), ("wide", "dense"), ("normed", "dense"), ("wide", "tide")]
VERDICTS = ["better", "inconclusive", "equivalent", "worse"]


def expected(losses):
    """The difference, its interval, p and Holm's p for each pair."""
    tests = [stats.ttest_rel(losses[arm], losses[against]) for arm, against in PAIRS]
    p = np.array([test.pvalue for test in tests])
    adjusted = np.empty(len(p))
    adjusted[p.argsort()] = np.maximum.accumulate(np.sort(p) * np.arange(len(p), 0, -1)).clip(max=1)
    return [
        (np.mean(losses[arm]) - np.mean(losses[against]), *test.confidence_interval(), test.pvalue, holm)
        for (arm, against), test, holm in zip(PAIRS, tests, adjusted, strict=True)
    ]


def lines_of(report, form, table):
    """Each row as words and numbers with one space between them."""
    if form == "terminal":
        text = report.text.replace(" vs ", " ")
    elif form == "html":
        text = re.search(f'(?s)<table id="table-{table}">.*?</table>', report.read("report.html"))[0]
        text = html.unescape(re.sub("<[^>]*>", " ", text.replace("\n", "").replace("</tr>", "\n")))
    else:
        text = report.read(f"tables/{table}.{form}").replace(r"\textless{}", "<")
    return [" ".join(re.sub(r"[|&,\[\]]", " ", re.sub("[${}]", "", line)).split()) for line in text.splitlines()]


def test_csv_holds_scipys_numbers_at_full_precision(known):
    records = known.report.records("comparisons")
    assert [(one["arm"], one["against"]) for one in records] == PAIRS
    assert [one["verdict"] for one in records] == VERDICTS
    for record, numbers in zip(records, expected(known.losses), strict=True):
        found = [float(record[key]) for key in ("diff", "ci_low", "ci_high", "p", "p_adjusted")]
        assert found == pytest.approx(numbers, rel=1e-9)
    for record, losses in zip(known.report.records("arms"), known.losses.values(), strict=True):
        assert [float(record[f"seed_{seed}"]) for seed in range(4)] == losses
        assert [float(record["mean"]), float(record["sd"])] == pytest.approx([np.mean(losses), stats.tstd(losses)])
        assert float(record["model.optim.lr"]) == pytest.approx(10**-1.5)


@pytest.mark.parametrize("form", ["terminal", "html", "md", "tex"])
def test_rounded_tables_hold_scipys_numbers(known, form):
    lines = lines_of(known.report, form, "comparisons")
    for pair, (diff, low, high, _, holm), verdict in zip(PAIRS, expected(known.losses), VERDICTS, strict=True):
        p = "<0.001" if holm < 0.001 else f"{holm:.3f}"
        start = f"{' '.join(pair)} {diff:+.4f} {low:+.4f} {high:+.4f} {p} {verdict}"
        assert any(line.startswith(start) for line in lines), (start, lines)
    lines = lines_of(known.report, form, "arms")
    for name, losses in known.losses.items():
        start = f"{name} {np.mean(losses):.4f} {stats.tstd(losses):.4f} 4 lr=0.0316"
        assert any(line.startswith(start) for line in lines), (start, lines)


def test_costs_are_the_plans_and_stand_beside_each_comparison(known):
    costs = {name: arm.costs for name, arm in make_plan(known.study).arms.items()}
    for record in known.report.records("costs"):
        assert {key: float(record[key]) for key in costs["dense"]} == costs[record["arm"]]
    for record in known.report.records("comparisons"):
        for key in ("params", "train_flops", "state_size"):
            assert float(record[f"{key}_ratio"]) == costs[record["arm"]][key] / costs[record["against"]][key]
    lines = known.report.text.splitlines()
    under = {line.split("  ")[0]: lines[place + 1] for place, line in enumerate(lines) if " vs " in line}
    assert f"unmatched: params ×{costs['tide']['params'] / costs['dense']['params']:.2f}," in under["tide vs dense"]
    flops = costs["wide"]["train_flops"] / costs["tide"]["train_flops"]
    assert costs["wide"]["params"] == costs["tide"]["params"]
    assert under["wide vs tide"].strip() == f"matched on params: params same, FLOPs ×{flops:.2f}, state same"


def test_sizes_table_has_each_size_that_ran(known):
    records = known.report.records("sizes")
    assert {one["size"] for one in records} == {"short", "long"}
    (record,) = [one for one in records if (one["size"], one["arm"]) == ("long", "tide")]
    interval = stats.ttest_rel([3.0, 3.05], [3.1, 3.2]).confidence_interval()
    assert (float(record["ci_low"]), float(record["ci_high"])) == pytest.approx(interval)


def test_a_decile_is_the_arm_minus_the_other_like_every_difference(lab, known):
    results = gather(known.study, lab.store)
    parts = series.decile_differences(results, results.comparisons[0])
    assert [part.decile for part in parts] == list(range(10))
    for part in parts:
        dense, tide = (np.array(known.losses[name]) * (10 - part.decile) for name in ("dense", "tide"))
        interval = stats.ttest_rel(tide, dense).confidence_interval()
        assert (part.mean - part.reach, part.mean + part.reach) == pytest.approx(interval)
        assert part.mean < 0


def test_curves_follow_from_the_step(lab, known):
    results = gather(known.study, lab.store)
    metric, curves = series.loss_curves(results)
    curve, costs = curves["wide"], results.plan.arms["wide"].costs
    assert metric == "val/loss"
    assert curve.tokens == [step * 4 * 32 for step in (10, 20, 30, 40)]
    assert curve.flops[-1] == costs["train_flops"]
    assert curve.seconds == pytest.approx([2.5, 5, 7.5, 10])
    assert curve.losses[-1] == pytest.approx(known.losses["wide"])


def test_curves_fall_back_on_training_loss_where_validation_is_sparse(lab, known, monkeypatch):
    def histories(run_ids, key, whole=lab.store.histories):
        found = whole(run_ids, key)
        return {run_id: {40: curve[40]} for run_id, curve in found.items()} if key == "val/loss" else found

    monkeypatch.setattr(lab.store, "histories", histories)
    metric, curves = series.loss_curves(gather(known.study, lab.store))
    assert (metric, len(curves["dense"].losses)) == ("train/loss", 4)
    assert curves["dense"].losses[-1] == pytest.approx(np.add(known.losses["dense"], 1))


def test_the_baseline_is_described_with_the_settings_that_tuning_gave_it(lab):
    study = lab.study({"a": {}}, seeds=[0], tune={"space": {"model.optim.lr": {"choices": [0.0123]}}})
    lab.run(study, {"a": [3.0]}, {"a": [({"model.optim.lr": 0.0123}, 3.0)]})
    assert "learning rate 0.0123" in trained.facts(gather(study, lab.store))["recipe"]


def test_tuning_towards_a_higher_loss_is_noted(lab):
    notes = make_plan(lab.study({"a": {}}, tune={"direction": "maximize"})).notes
    assert notes == ["The tuning is set to maximize val/loss, which is the reverse of the usual."]


def test_rounding_never_changes_what_a_number_says():
    assert [notation.p_value(p) for p in (0.04996, 0.05, 0.00099, 0.0123)] == ["<0.05", "0.050", "<0.001", "0.012"]
    ratios = {1.0: "same", 1.00004: "+0.004%", 0.95: "-5.0%", 0.003: "×0.00300", 2.051: "×2.05", 1234.0: "×1,234"}
    assert {value: notation.ratio(value) for value in ratios} == ratios
    assert notation.Digits(3).interval((-0.2, -0.00004)) == "[-0.200, -4e-05]"
