"""The published results are what the bundles in docs/results give, and the bundles are of the shipped studies."""

import functools
import math
import re
from pathlib import Path

import pytest
from scipy import stats

import lit_tidegsa
from lit_tidegsa.study.looks import level
from lit_tidegsa.util.yaml_io import parse_yaml

ROOT = Path(__file__).parents[1]
BUNDLES = ROOT / "docs/results"
STUDIES = re.search(r"^STUDIES \?= (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
SECTIONS = (ROOT / "docs/results.md").read_text(encoding="utf-8").replace("−", "-").split("\n## ")
INTERVAL = r"[-+]?\d+\.\d+ \[[-+]?\d+\.\d+, [-+]?\d+\.\d+\]"
MULTIPLIERS = ("multiplier", "time_multiplier")

each_study = pytest.mark.parametrize("name", STUDIES)


@functools.cache
def frames(name):
    return lit_tidegsa.results(BUNDLES / name)


def study_file(path):
    return parse_yaml(path.read_text(encoding="utf-8"), path.name)


def section(name):
    (text,) = (text for text in SECTIONS if f"`sweeps/{name}.yaml`" in text)
    return text


def rows(name):
    """The cells of each table row in the study's section."""
    return [line.strip("| ").split(" | ") for line in section(name).splitlines() if line.startswith("| ")]


def difference(test):
    return f"{test.diff:+.3f}" + ("" if math.isnan(test.ci_low) else f" [{test.ci_low:+.3f}, {test.ci_high:+.3f}]")


def multiplier(point, key):
    value, low, high, least, most = (point[key + end] for end in ("", "_ci_low", "_ci_high", "_at_least", "_at_most"))
    if math.isnan(value):
        return f"< {math.ceil(most * 100) / 100:.2f}" if math.isnan(least) else f"> {math.floor(least * 100) / 100:.2f}"
    return f"{value:.2f} [{low:.2f}, {high:.2f}]"


def trend(point):
    slope, low, high = (point["slope" + end] * math.log(10) for end in ("", "_ci_low", "_ci_high"))
    return f"{slope:+.3f} [{low:+.3f}, {high:+.3f}]"


def intervals(name):
    found = frames(name)
    points = found.scaling.to_dict("records")
    return {
        *(difference(test) for table in (found.comparisons, found.effects) for test in table.itertuples()),
        *(multiplier(point, key) for point in points for key in MULTIPLIERS),
        *map(trend, points),
    }


def test_make_results_runs_the_published_studies():
    assert sorted(STUDIES) == sorted(path.name for path in BUNDLES.iterdir())


@each_study
def test_a_bundle_is_of_the_shipped_study_file(name):
    assert study_file(BUNDLES / name / "study.yaml") == study_file(ROOT / f"sweeps/{name}.yaml")


@each_study
def test_every_run_completed_and_no_tuned_learning_rate_is_at_an_edge(name):
    assert set(frames(name).runs["ended"]) == {"completed"}
    for _, trials in frames(name).trials.groupby(["size", "arm"], dropna=False):
        rates = trials["model.optim.lr"]
        assert rates.min() < rates[trials["best"]].item() < rates.max()


@each_study
def test_a_bundles_intervals_are_scipys(name):
    found, looks = frames(name), tuple(study_file(BUNDLES / name / "study.yaml").get("looks", ()))
    tested = found.comparisons.dropna(subset="p")
    assert len(tested) > 1
    for test in tested.itertuples():
        runs = found.runs[found.runs["size"] == test.size] if test.size else found.runs
        first, second = (runs[runs["arm"] == arm][test.metric][: test.pairs] for arm in (test.arm, test.against))
        expected = stats.ttest_rel(first, second).confidence_interval(1 - level(0.05, looks))
        assert (test.ci_low, test.ci_high) == pytest.approx(expected)


@each_study
def test_every_interval_on_the_page_is_from_the_sections_bundle(name):
    assert set(re.findall(INTERVAL, section(name))) <= intervals(name)


@each_study
def test_every_declared_comparison_has_its_row(name):
    points = {(one["arm"], one["against"], one["size"]): one for one in frames(name).scaling.to_dict("records")}
    for test in frames(name).comparisons.itertuples():
        row = [f"`{test.arm}`", f"`{test.against}`", test.size or str(test.pairs), difference(test), test.verdict]
        if point := points.get((test.arm, test.against, test.size)):
            row += [multiplier(point, key) for key in MULTIPLIERS]
        assert row in [cells[: len(row)] for cells in rows(name)]


def test_the_readmes_intervals_are_on_the_page():
    found = re.findall(INTERVAL, (ROOT / "README.md").read_text(encoding="utf-8").replace("−", "-"))
    assert found and set(found) <= set(re.findall(INTERVAL, "".join(SECTIONS)))
