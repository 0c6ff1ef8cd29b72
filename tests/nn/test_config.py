"""The settings under `model.arch`: their defaults, their checks, and which of them a model reads."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lit_tidegsa
from lit_tidegsa.nn.config import ArchConfig
from lit_tidegsa.nn.decoder import keys_read
from lit_tidegsa.nn.parts.kinds import MIXER
from lit_tidegsa.util.errors import SettingError

ROOT = Path(__file__).parents[2]

# Values to try for each key. None is the small model's own.
OTHERS = {
    "vocab_size": [38],
    "d_model": [26],
    "n_layers": [3],
    "n_heads": [4],
    "n_kv_heads": [1],
    "head_dim": [10],
    "mlp_hidden": [21],
    "mixers": [["gdn2", "gsa"]],
    "mlp": ["relu2"],
    "memories": [["x0"]],
    "init": ["fan_in"],
    "qk_norm": [True],
    "positions": ["none", "rope"],
    "short_conv": [True, False],
    "window": [3],
    "rope_theta": [10],
    "rope_scaling.factor": [3],
    "rope_scaling.context": [50],
    "rope_scaling.low_freq_factor": [2],
    "rope_scaling.high_freq_factor": [20],
    "tie_embeddings": [True],
    "embedding_norm": [True],
    "norm_eps": [0.1],
    "tide.banks": [3],
    "tide.bank_dim": [5],
    "tide.null_bank": [False],
    "tide.router": ["context", "static"],
    "tide.router_bias": [True],
    "tide.tables": ["own", "input"],
    "tide.layers": [[1]],
    "gsa2.slots": [4],
    "gsa2.key_dim": [3],
    "gsa2.value_dim": [4],
    "gsa2.code_rank": [2],
    "gsa2.key_rule": ["delta2"],
    "gsa2.value_rule": ["oja2"],
    "gsa2.key_gates": ["coupled"],
    "gsa2.value_gates": ["coupled"],
    "gsa2.activation": ["softmax"],
    "gsa2.scaling": ["none"],
    "gsa2.readout_norm": [False],
    "gsa2.key_decay_init": ["fast"],
    "gsa2.output": ["head_norm"],
    "gdn2.decay": ["head"],
    "gdn2.erase": [True, False],
    "gdn2.negative_eigenvalues": [True],
    "mamba3.output_norm": [True],
    "mamba3.state_dim": [11],
    "mamba3.head_dim": [7],
    "mamba3.expand": [1],
    "mamba3.rank": [2],
}


def test_every_key_is_tried_and_documented():
    assert set(OTHERS) == set(ArchConfig().flat())
    page = (ROOT / "docs" / "models.md").read_text(encoding="utf-8")
    table = "".join(re.findall(r"^\|.*", page.split("\n## Settings\n")[1].split("\n## ")[0], re.M))
    assert sorted(re.findall(r"`([\w.]+)`", table)) == sorted(ArchConfig.types())


@pytest.mark.parametrize(
    "settings",
    [
        *({"mixers": [name]} for name in MIXER.built_in),
        {"rope_scaling.factor": 2, "rope_scaling.context": 100},
        {"mixers": ["gsa2"], "gsa2.key_dim": 5},
        {"mixers": ["gdn2", "swa"], "gsa2.key_dim": 5},
        {"mixers": ["gdn2"], "gdn2.erase": False},
        {"positions": "none"},
        {"tide.banks": 2},
        {"tide.banks": 2, "tide.router": "static"},
        {"tide.banks": 2, "tide.router": "uniform", "tide.tables": "input"},
    ],
    ids=str,
)
def test_keys_read_is_exact(small, ids, settings):
    def behaviour(changes):
        try:
            model = lit_tidegsa.build(small | settings | changes)
        except SettingError:
            return None
        with torch.no_grad():
            return {name: x.shape for name, x in model.state_dict().items()}, model(ids[:1, :12]).tolist()

    base = behaviour({})
    effective = {key for key in OTHERS if any(behaviour({key: value}) not in (base, None) for value in OTHERS[key])}
    arch = ArchConfig.from_dict(small | settings)
    assert keys_read(arch) == keys_read(arch.resolved()) == effective


@pytest.mark.parametrize("name", MIXER.built_in)
def test_resolving_the_nulls_changes_nothing(ids, name):
    arch = ArchConfig.from_dict({"vocab_size": 37, "d_model": 24, "mixers": [name], "n_layers": 1, "tide.banks": 1})
    resolved = arch.resolved()
    assert [key for key, value in resolved.flat().items() if value is None] == ["short_conv"]
    assert (resolved.head_dim, resolved.n_kv_heads, resolved.mlp_hidden, resolved.gsa2.code_rank) == (6, 4, 64, 6)
    first, second = (lit_tidegsa.build(one.to_dict() | {"init": "normal"}) for one in (arch, resolved))
    assert torch.equal(first(ids[:, :5]), second(ids[:, :5]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vocab_size": None}, "vocab_size: is required"),
        ({"mixers": []}, "mixers: needs at least one"),
        ({"mixers": ["mamba"]}, "mixers: unknown mixer 'mamba'. Did you mean mamba3?"),
        ({"mixers": ["./mine.py:Mine"]}, "mixers: unknown mixer .* package.module.Class"),
        ({"mixers": ["gsa2", "swa", "gsa"]}, "mixers: names 3 mixers"),
        ({"n_heads": 5, "head_dim": None}, "n_heads: 5 does not divide"),
        ({"n_kv_heads": 3}, "n_kv_heads: 3 does not divide"),
        ({"head_dim": 7}, "head_dim: rotary"),
        *(({"tide.banks": 1, "tide.layers": layers}, "tide.layers: must list") for layers in ([], [2], [0, 0])),
        ({"tide.banks": 1, "tide.tables": "input", "tide.bank_dim": 5}, "tide.bank_dim: a bank that reads"),
        ({"mlp": "swiglu2"}, "mlp: unknown MLP 'swiglu2'. Did you mean swiglu?"),
        ({"mlp": "torch.nn.Linear"}, "mlp: torch.nn.Linear must be a subclass of lit_tidegsa.nn.mlps.Mlp"),
        ({"memories": ["x0", "x0"]}, "memories: needs classes of distinct names"),
        ({"memories": ["value-embeddings"], "mixers": ["gsa2"]}, "memories: a memory adds to attention's values"),
        ({"memories": ["bigram"], "memory_options.bigram_rows": 0}, "memory_options.bigram_rows: must be from 1"),
        ({"memory_options.bigram_rows": 9}, "memory_options.bigram_rows: is not an option of any token memory"),
        ({"gsa2.slots": 0}, "gsa2.slots: must be at least 1"),
        ({"mamba3.state_dim": 3}, "mamba3.state_dim: must be at least 4"),
        ({"mixer_options.width": 3}, "mixer_options.width: is not an option of attention"),
    ],
)
def test_a_mistake_is_named(small, settings, message):
    with pytest.raises(SettingError, match=f"^{message}"):
        lit_tidegsa.build(small | settings)


@pytest.mark.parametrize(("width", "heads"), [(3, 1), (47, 1), (48, 2), (128, 4), (131, 4), (144, 5)])
def test_mamba3_takes_any_width(width, heads):
    model = lit_tidegsa.build({"vocab_size": 5, "d_model": width, "n_layers": 1, "mixers": ["mamba3"]})
    assert model.arch.resolved().mamba3_heads == heads
    assert model.layers[0].mixer.x.weight.shape == (64 * heads, width)
    assert model(torch.tensor([[1, 2, 3]])).isfinite().all()


def test_the_models_need_torch_alone():
    script = """
import importlib, pkgutil, sys
import lit_tidegsa.nn.config
assert "torch" not in sys.modules, "reading a config must not wait for torch"
import torch
before = set(sys.modules)
for package in ("ops", "nn"):
    root = importlib.import_module(f"lit_tidegsa.{package}")
    for module in pkgutil.walk_packages(root.__path__, f"{root.__name__}."):
        if ".kernels." not in module.name:
            importlib.import_module(module.name)
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {"torch"})
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["lit_tidegsa"], done.stderr


def test_the_documented_python_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "models.md").read_text(encoding="utf-8"), re.S)
    names = {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        exec(code, names)
    assert (names["logits"].shape, names["state"].shape) == ((2, 1, 256), (2, 4, 16, 16))
