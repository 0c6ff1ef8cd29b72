"""What makes two runs the same run."""

import sys

import pytest

from lit_tidegsa.config.absent import WHEN_ABSENT, stored_arch, stored_config
from lit_tidegsa.config.identity import settings_key, users_code
from lit_tidegsa.config.run import RunConfig


def key(settings):
    return settings_key(RunConfig.from_dict({"model.recipe": "classic"} | settings).resolved(4096))


@pytest.mark.parametrize(
    ("settings", "released"),
    [
        ({}, "87a55350e56cd964"),
        ({"model.arch.d_model": 64, "model.arch.tide.banks": 8, "model.optim.lr": 0.01}, "1b3b30b94d8b4b70"),
        (
            {
                "model.arch.mixers": ["gsa2", "swa"],
                "model.arch.window": 32,
                "model.arch.gsa2.slots": 16,
                "trainer.max_steps": 250,
            },
            "9748f0054dc5185f",
        ),
        (
            {
                "model.arch.mixers": ["mamba3"],
                "trainer.precision": "bf16-mixed",
                "data.seq_len": 128,
                "trainer.limit_val_batches": 12,
            },
            "cf475cd08f579c32",
        ),
        (
            {
                "trainer.callbacks": [
                    {"class_path": "lightning.pytorch.callbacks.EarlyStopping", "init_args": {"monitor": "val/loss"}}
                ],
                "trainer.val_check_interval": 50,
            },
            "75e5f92afe1a1f66",
        ),
    ],
)
def test_the_keys_of_the_first_release_stay(settings, released):
    assert key(settings) == released


def test_how_often_a_run_is_looked_at_makes_a_new_run_only_for_a_callback():
    looks = {"trainer.log_every_n_steps": 1, "trainer.val_check_interval": 7}
    assert key(looks | {"trainer.num_sanity_val_steps": 2, "data.allow_overlap": True}) == key({})
    watcher = {"trainer.callbacks": [{"class_path": "EarlyStopping", "init_args": {"monitor": "val/loss"}}]}
    assert key(watcher | looks) != key(watcher)


def test_turning_tf32_off_makes_a_new_run():
    assert key({"model.tf32": False}) != key({"model.tf32": True}) == key({})


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """Writes modules into the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    yield write
    for name in [name for name in sys.modules if name.startswith("keyed")]:
        del sys.modules[name]


FILES = {
    "keyed_hook.py": "import os, pytest\nfrom keyed import first\nraise SystemExit\nclass Hook: ...",
    "keyed/__init__.py": "",
    "keyed/first.py": "def late():\n    from .deep.second import X",
    "keyed/deep/second.py": "from .. import third, first\nimport importlib\nimportlib.import_module('keyed_by_name')",
    "keyed/third.py": "X = 1",
    "keyed_by_name.py": "X = 1",
}
HOOK = {"trainer.callbacks": [{"class_path": "keyed_hook.Hook"}]}


@pytest.mark.parametrize("edited", FILES)
def test_a_key_holds_each_local_module_that_a_callback_imports_without_running_any(modules, edited):
    modules(FILES | {"keyed/unused.py": "X = 1"})
    before = key(HOOK)
    modules({edited: f"# A comment.\n{FILES[edited]}", "keyed/unused.py": "X = 2"})
    assert key(HOOK) == before
    modules({edited: f"{FILES[edited]}\nY = 2"})
    assert key(HOOK) != before


def test_a_key_holds_the_version_of_an_installed_package(modules, monkeypatch):
    modules(FILES)
    assert users_code(RunConfig.from_dict(HOOK))["pytest"] == f"pytest {pytest.__version__}"
    before = key(HOOK)
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0")
    assert key(HOOK) != before


def test_a_setting_that_a_users_mixer_reads_without_saying_so_is_in_the_key(modules):
    modules({"keyed_mixer.py": "from lit_tidegsa.nn.mixers.attention import Attention\nclass Mine(Attention): ..."})
    mine = {"model.arch.mixers": ["keyed_mixer.Mine"]}
    assert key(mine | {"model.arch.window": 3}) != key(mine) and key({"model.arch.window": 3}) == key({})


def test_a_stored_config_is_read_against_the_table_and_not_todays_defaults(monkeypatch):
    monkeypatch.setitem(WHEN_ABSENT, "model.arch.embedding_norm", True)  # As if the default had once been true.
    assert stored_config({"model": {"arch": {"d_model": 8}}}).model.arch.embedding_norm
    assert stored_arch({"d_model": 8}).embedding_norm and not stored_arch({"embedding_norm": False}).embedding_norm
    assert key({"model.arch.embedding_norm": True}) == "87a55350e56cd964" != key({})
