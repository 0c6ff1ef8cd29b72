"""The manual's links lead somewhere, and its commands and YAML are valid."""

import collections
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from lit_tidegsa import cli
from lit_tidegsa.config.arguments import read_settings
from lit_tidegsa.evaluate.probes import PROBES
from lit_tidegsa.study.launch.slurm import read_cluster
from lit_tidegsa.study.plan import make_plan
from lit_tidegsa.study.spec import read_study
from lit_tidegsa.train.lightning_cli import RunCLI
from lit_tidegsa.util.yaml_io import parse_yaml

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
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], (page, anchor)


def blocks(*languages):
    """Each fenced block, with the name of its page."""
    pattern = rf"```(?:{'|'.join(languages)})\n(.*?)```"
    return [(page.name, block) for page, text in PAGES.items() for block in re.findall(pattern, text, re.DOTALL)]


def commands():
    """The words of each command in a shell block, and of each in the prose that names a file."""
    lines = [line for _, block in blocks("sh", "bash") for line in block.replace("\\\n", " ").splitlines()]
    lines += re.findall(r"`((?:tidegsa|lightning) [^`]*\.yaml[^`]*)`", "".join(PAGES.values()))
    return [words for line in lines if (words := shlex.split(line.replace("[--json]", "--json"), comments=True))]


@pytest.fixture
def followed(tmp_path, monkeypatch):
    """A folder with the shipped files, and those that the pages tell the reader to save."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert cli.main(["init"]) == 0
    saved = re.findall(r"[Ss]ave this as `(.*?)`:\n\n```\w+\n(.*?)```", "".join(PAGES.values()), re.DOTALL)
    assert len(saved) >= 3
    for name, content in saved:
        Path(name).write_text(content, encoding="utf-8")
    shutil.copy("configs/tiny.yaml", "X.yaml")
    Path("STUDY.yaml").write_text("arms: {dense: {}}")
    yield
    for name, _ in saved:
        sys.modules.pop(name.removesuffix(".py"), None)


def test_every_yaml_block_is_a_study_a_config_or_a_cluster(followed):
    kinds = collections.Counter()
    for page, text in blocks("yaml"):
        path, keys = Path("sweeps/block.yaml"), parse_yaml(text, page).keys()
        path.write_text(text, encoding="utf-8")
        if "arms" in keys:
            plan = make_plan(read_study(path))
            assert len(plan.distinct_arms) == len(plan.arms) > 1, page
            kinds["study"] += 1
        elif "jobs" in keys:
            assert read_cluster(path).jobs > 1
            kinds["cluster"] += 1
        elif "doc_to_text" not in keys:  # The tests of the harness run that one.
            assert read_settings(["--config", str(path)]).config().tokens > 0
            kinds["config"] += 1
    assert kinds["study"] >= 5 and kinds["config"] >= 4 and kinds["cluster"]


def test_every_command_parses_and_names_files_that_exist(followed):
    seen, targets = set(), re.findall(r"^([\w/]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for words in commands():
        starts = [index for index, word in enumerate(words) if word in ("lightning", "tidegsa", "lit_tidegsa")]
        if words[0] == "make":
            assert words[1] in targets
        elif "python" in words:
            assert (ROOT / f"{words[words.index('-m') + 1].replace('.', '/')}.py").exists(), words
        elif not starts:
            assert words[0] in ("pip", "export", "mkdir", "mlflow"), words
        else:
            command, *arguments = words[starts[0] + 1 :]
            seen.add(command)
            if command in ("fit", "test"):
                assert RunCLI(command, arguments).settings.config().tokens > 0
            elif command in ("prepare", "check"):
                assert read_settings([one for one in arguments if one != "--json"]).config().tokens > 0
            elif hasattr(options := cli.command_parser(command).parse_args(arguments), "study"):
                assert all(read_study(options.study, size).spec.arms for size in options.size or [None])
            elif command == "probe":
                assert set(options.names or ()) <= PROBES.keys()
    assert seen >= {"fit", "init", "prepare", "plan", "sweep", "status", "report", "ui", "eval", "probe", "export"}


def test_the_first_study_has_the_runs_and_tokens_that_its_page_says(followed):
    plan, text = make_plan(read_study(Path("sweeps/mine.yaml"))), PAGES[ROOT / "docs/first-study.md"]
    assert f"the {plan.runs} runs" in text and f"= {plan.arms['dense'].config.tokens:,} of them" in text


def test_the_readme_lists_every_page():
    listed = re.findall(r"\| \[.*\]\(docs/(.*)\) \|", PAGES[ROOT / "README.md"])
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))
