"""The manual's links lead somewhere, and its studies and training commands are valid."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from benchmarks import results
from lit_tidegsa.study.plan import make_plan
from lit_tidegsa.study.spec import read_study
from lit_tidegsa.train.settings import parse_request

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def test_every_link_has_a_target():
    links = [(page, *link) for page, text in PAGES.items() for link in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text)]
    assert len(links) > 20
    for page, name, anchor in links:
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), (page, name)
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)


@pytest.mark.parametrize("page", ["README.md", "docs/studies.md"])
def test_every_study_plans(page, tmp_path):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    (tmp_path / "sweeps").mkdir()
    studies = re.findall(r"```yaml\n(.*?)```", PAGES[ROOT / page], re.DOTALL)
    assert studies
    for text in studies:
        (tmp_path / "sweeps" / "study.yaml").write_text(text, encoding="utf-8")
        plan = make_plan(read_study(tmp_path / "sweeps" / "study.yaml"))
        assert len(plan.distinct_arms) == len(plan.arms) > 1


def test_the_tables_of_results_follow_from_the_seeds():
    rows, text = results.read_rows(), PAGES[results.PAGE]
    for study in results.STUDIES:
        plan = make_plan(read_study(ROOT / f"sweeps/{study.name}.yaml", study.size))
        assert (study.baseline, study.margin) == (plan.baseline, plan.study.spec.margin)
        for metric in study.metrics:
            seeds = {arm: list(map(int, values)) for arm, values in results.values_of(study, metric, rows).items()}
            assert seeds == {arm: list(plan.study.spec.seeds) for arm in plan.arms}
        assert results.table(study, rows) in text


def test_every_fit_command_parses(monkeypatch):
    monkeypatch.chdir(ROOT)
    commands = [line for text in PAGES.values() for line in re.findall(r"^lightning fit (.*)", text, re.MULTILINE)]
    assert len(commands) > 3
    for command in commands:
        assert parse_request(shlex.split(command, comments=True)).settings.config().tokens > 0
