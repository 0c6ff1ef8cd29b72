"""A researcher's mixer, named by import path. Each test works in a folder that is not on `sys.path`."""

import copy
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import lit_tidegsa
from lit_tidegsa.nn.config import ArchConfig
from lit_tidegsa.nn.decoder import Decoder, costs_of, keys_read
from lit_tidegsa.util.errors import SettingError

DOCS = Path(__file__).parents[2] / "docs"
PAGE, REFERENCE = ((DOCS / name).read_text(encoding="utf-8") for name in ("own-part.md", "parts.md"))
EXAMPLE, USE = (re.findall(r"```python\n(.*?)```", text, re.S)[0] for text in (PAGE, REFERENCE))

LAB = """
from __future__ import annotations

from typing import Literal

import torch
from torch import nn

from lit_tidegsa.nn.mixers import Cost, Mixer
from lit_tidegsa.nn.mixers.attention import Attention


class Bare(Mixer):
    def forward(self, x, cache):
        return x

    def own_cost(self, seq_len):
        return Cost()


class Layers(Bare):
    def __init__(self, arch, backend, width: int = 64):
        super().__init__(arch, backend)
        self.first = nn.Parameter(torch.randn(width))
        self.maps = nn.Sequential(nn.Linear(arch.d_model, width), nn.LayerNorm(width), nn.Linear(width, arch.d_model))
        self.square = nn.Linear(50, 50)
        self.conv = nn.Conv1d(300, 300, 4, groups=300)
        self.uniform = nn.Parameter(3 + torch.rand(500))
        self.ramp = nn.Parameter(torch.arange(5.0))
        self.empty = nn.Parameter(torch.empty(2000))
        self.register_buffer("features", torch.randn(9))
        self.register_buffer("unsaved", torch.randn(9), persistent=False)
        self.closed = nn.Linear(50, 50)
        nn.init.zeros_(self.closed.weight)
        self.closed.bias.data.fill_(-2)
        self.wide = nn.Linear(50, 50, bias=False)
        nn.init.normal_(self.wide.weight, std=5)


class Options(Bare):
    reads = {"window"}

    def __init__(
        self, arch, backend, size: int, rate: float | None = None,
        *, on=True, kind: Literal["a", "b"] = "a", taps=(), **rest
    ):
        super().__init__(arch, backend)
        self.got = size, rate, on, kind, taps


class Gated(Attention):
    def __init__(self, arch, backend):
        super().__init__(arch, backend)
        self.gate = nn.Linear(arch.d_model, arch.d_model)

    def forward(self, x, cache):
        return super().forward(x, cache) * self.gate(x).sigmoid()


class Costless(Mixer):
    forward = Bare.forward


class Idle(Mixer):
    own_cost = Bare.own_cost


class Deaf(Bare):
    def __init__(self, arch):
        super().__init__(arch, "auto")


class Vague(Bare):
    def own_cost(self, seq_len):
        return 12


class Hidden(Bare):
    def __init__(self, arch, backend):
        super().__init__(arch, backend)
        self.matrix = nn.Parameter(torch.eye(3))
        self.cells = nn.ModuleList([nn.GRUCell(3, 3)])


def function(arch, backend):
    raise AssertionError("only a Mixer may be called")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_mixers.py").write_text(EXAMPLE, encoding="utf-8")
    (tmp_path / "my_lab").mkdir()
    for name, text in {"__init__": "", "mixers": LAB, "needy": "import my_absent", "broken": "def"}.items():
        (tmp_path / "my_lab" / f"{name}.py").write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith(("my_mixers", "my_lab"))]:
        del sys.modules[name]


@pytest.fixture
def lab(small):
    """The settings of a small model with one of the mixers above."""
    return lambda name, **options: small | {"mixers": [f"my_lab.mixers.{name}"], "mixer_options": options}


def costs(settings):
    return costs_of(ArchConfig.from_dict(settings), seq_len=16, tokens=1)


def test_the_documented_model_has_its_costs_and_trains_and_decodes_as_built(capsys):
    exec(USE, names := {})
    assert capsys.readouterr().out.strip() == re.search(r"# prints (.*)", USE)[1]

    model, ids = names["model"], torch.randint(256, (2, 33), generator=torch.Generator().manual_seed(0))
    F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    torch.optim.AdamW(model.parameters()).step()
    cache = model.new_cache()
    assert_close(torch.cat([model(token, cache) for token in ids.split(1, dim=1)], 1), model(ids), atol=1e-5, rtol=0)


def test_check_prints_what_the_page_shows(capsys):
    pytest.importorskip("jsonargparse")  # The other tests here need only torch.
    from lit_tidegsa import cli

    command, shown = re.search(r"```sh\ntidegsa (check .*?)\n```.*?```text\n(.*?)```", PAGE, re.S).groups()
    assert cli.main(["init"]) == 0
    assert cli.main([*shlex.split(command), "--trainer.accelerator=cpu"]) == 0
    assert shown in capsys.readouterr().out


def test_the_documented_mixer_trains_decodes_and_is_counted(small, scrambled, ids):
    settings = {"mixers": ["my_mixers:MovingAverage"], "mixer_options.width": 11}
    model = scrambled(settings)
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(2):
        losses.append(F.cross_entropy(model(ids[:, :19]).flatten(0, 1), ids[:, 1:20].flatten()))
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    assert losses[1] < losses[0]
    assert all(parameter.grad.any() for parameter in model.parameters())

    cache = model.new_cache(torch.tensor([0, 6, 39]))
    logits = torch.cat([model(piece, cache) for piece in ids.split([37, 1, 2, 60], dim=1)], dim=1)
    assert_close(logits[2, 39:], model(ids[2:, 39:])[0], atol=1e-5, rtol=0)

    found, without = costs(small | settings), costs(small | {"mixers": ["my_lab.mixers.Bare"]})
    assert found["params"] - without["params"] == 2 * (3 * 24 * 11 + 11)
    assert found["flops_per_token"] - without["flops_per_token"] == 3 * 2 * (2 * 3 * 24 * 11 + 3 * 11)
    assert found["state_size"] == 2 * 11 == sum(state[0].numel() for state in cache.states.values())


def test_a_config_imports_nothing(lab):
    arch = ArchConfig.from_dict(lab("Options", size=3))
    assert ArchConfig.from_dict(arch.resolved().to_dict()).flat()["mixer_options.size"] == 3
    assert len({arch, arch.updated({}), arch.updated({"mixer_options.size": 4})}) == 2
    assert "my_lab" not in sys.modules


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("my_absent.Mine", "cannot import my_absent .* Install it"),
        ("my_lab.absent:Mine", "cannot import my_lab.absent .* Install it"),
        ("my_lab.needy.Mine", "cannot import my_lab.needy .*'my_absent'.* Try: python"),
        ("my_lab.broken.Mine", "cannot import my_lab.broken .SyntaxError"),
        ("my_lab.mixers.Layer", "no class Layer. Did you mean Layers?"),
        ("my_lab.mixers", "no class mixers"),
        ("my_lab.mixers.function", "must be a subclass"),
        ("torch.nn.Identity", "must be a subclass"),
        ("my_lab.mixers.Costless", "define own_cost"),
        ("my_lab.mixers.Idle", "define forward"),
        ("my_lab.mixers.Deaf", r"\(self, arch, backend\)"),
    ],
)
@pytest.mark.parametrize("use", [lit_tidegsa.build, lambda settings: keys_read(ArchConfig.from_dict(settings))])
def test_a_bad_path_or_class_is_explained(small, use, path, problem):
    with pytest.raises(SettingError, match=problem) as caught:
        use(small | {"mixers": [path]})
    assert caught.value.key == "mixers"


def test_each_mixer_gets_the_options_it_takes(lab):
    settings = lab("Options", size=4.0, rate=1, on="no", kind="b", taps=[1, 2], width=5)
    settings["mixers"] = ["my_lab.mixers:Options", "my_lab.mixers.Layers"]
    first, second = (layer.mixer for layer in lit_tidegsa.build(settings).layers)
    assert repr(first.got) == "(4, 1.0, False, 'b', [1, 2])"
    assert second.first.shape == (5,)
    added = keys_read(ArchConfig.from_dict(settings)) - keys_read(ArchConfig.from_dict(lab("Bare")))
    assert added == {"window", *(f"mixer_options.{name}" for name in ("size", "rate", "on", "kind", "taps", "width"))}


@pytest.mark.parametrize(
    ("options", "key", "problem"),
    [
        ({}, "size", "is required by Options"),
        ({"size": 1, "rat": 2}, "rat", "Did you mean rate?"),
        ({"size": 1, "backend": "torch"}, "backend", "is not an option"),
        ({"size": 1.5}, "size", "expected a whole number"),
        ({"size": 1, "on": "maybe"}, "on", "expected true or false"),
        ({"size": 1, "kind": "c"}, "kind", "expected one of a, b"),
    ],
)
def test_a_bad_option_is_named(lab, options, key, problem):
    with pytest.raises(SettingError, match=problem) as caught:
        lit_tidegsa.build(lab("Options", **options))
    assert caught.value.key == f"mixer_options.{key}"


def test_start_values_follow_the_seed_and_the_name(lab):
    def start(seed, **options):
        return lit_tidegsa.build(lab("Layers", **options), seed).state_dict()

    with torch.random.fork_rng(devices=[]):
        before = torch.get_rng_state()
        first = start(0)
        assert torch.equal(torch.get_rng_state(), before)
        assert not torch.are_deterministic_algorithms_enabled()
        torch.rand(5)
        assert_close(start(0), first, atol=0, rtol=0)
    reseeded, wider = start(1), start(0, width=70)
    for name in ("square.weight", "conv.weight", "uniform", "empty", "features", "wide.weight"):
        key = f"layers.0.mixer.{name}"
        assert torch.equal(first[key], wider[key]), name
        assert not torch.equal(first[key], reseeded[key]), name
        assert not torch.equal(first[key], first[f"layers.1.mixer.{name}"]), name


def test_loading_the_weights_restores_every_buffer(lab):
    model = lit_tidegsa.build(lab("Layers"), seed=5)
    loaded = Decoder(model.arch)
    loaded.load_state_dict(model.state_dict())
    assert_close(dict(loaded.named_buffers()), dict(model.named_buffers()), atol=0, rtol=0)


def test_stock_layers_start_like_ours_and_chosen_values_are_kept(lab):
    mixer = lit_tidegsa.build(lab("Layers")).layers[0].mixer.requires_grad_(False)
    for drawn in (mixer.square.weight, mixer.maps[0].weight, mixer.empty):
        assert drawn.std() == pytest.approx(0.02, rel=0.1)
    assert 0.49 < mixer.conv.weight.abs().max() <= 0.5
    assert not mixer.square.bias.any() and not mixer.conv.bias.any()
    assert mixer.maps[1].weight.eq(1).all()
    assert 3 <= mixer.uniform.min() < 3.05 and 3.95 < mixer.uniform.max() <= 4
    assert mixer.ramp.tolist() == [0, 1, 2, 3, 4]
    assert mixer.closed.weight.eq(0).all() and mixer.closed.bias.eq(-2).all()
    assert mixer.wide.weight.std() == pytest.approx(5, rel=0.1)


def test_a_subclass_of_ours_shares_its_start_values_and_costs(small, lab, ids):
    plain, gated = lit_tidegsa.build(small).state_dict(), lit_tidegsa.build(lab("Gated"))
    assert_close({name: gated.state_dict()[name] for name in plain}, plain, atol=0, rtol=0)
    assert costs(lab("Gated"))["flops_per_token"] - costs(small)["flops_per_token"] == 3 * 2 * 2 * 24 * 24
    assert torch.equal(copy.deepcopy(gated)(ids), gated(ids))


def test_stock_layers_are_counted_wherever_they_are_held(lab):
    weights = 2 * 24 * 64 + 3 * 50 * 50 + 300 * 4
    assert costs(lab("Layers"))["flops_per_token"] - costs(lab("Bare"))["flops_per_token"] == 3 * 2 * 2 * weights


@pytest.mark.parametrize(
    ("name", "problem"), [("Vague", "must return a Cost"), ("Hidden", "matrix, cells.0.weight_ih, cells.0.weight_hh")]
)
def test_work_that_nothing_counts_is_refused(lab, name, problem):
    with pytest.raises(SettingError, match=f"^mixers: {name}.own_cost .*{problem}"):
        costs(lab(name))
