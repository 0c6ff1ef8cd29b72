"""What holds for every probe."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from pytest import approx

from lit_tidegsa.data.tokenizer import train_bpe
from lit_tidegsa.evaluate.finding import NotApplicable
from lit_tidegsa.evaluate.probes import PROBES
from lit_tidegsa.util.errors import UserError


def test_the_list_needs_no_torch_and_is_documented():
    code = "import sys, lit_tidegsa.cli.probe; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    page = (Path(__file__).parents[3] / "docs" / "probes.md").read_text(encoding="utf-8")
    documented = dict(re.findall(r"^### ([\w-]+)\n(?:(?!#).*\n)*?Metrics: (`.*`)$", page, re.MULTILINE))
    assert documented == {name: f"`{probe.metrics.replace(' ', '` `')}`" for name, probe in PROBES.items()}
    assert set(re.findall(r"\[`([\w-]+)`\]\(#\1\)", page)) == PROBES.keys()


def test_a_probe_knows_the_names_of_its_metrics():
    assert PROBES["routing"].gives("layer_12/null_rare") and PROBES["half-life"].gives("stage_1/retained")
    assert not any(map(PROBES["routing"].gives, ["nul", "layer_/null", "null_rarer", ""]))


def test_the_model_is_left_as_it_was(subject_with, measure, tmp_path):
    subject = subject_with(banks=2, mixers=["gsa2", "swa"])
    model, ids = subject.model.train(), torch.arange(90, 120)[None]
    (tmp_path / "pairs.csv").write_text("template,first,second\nA {},b,c")
    before, modules, random_state = model(ids), list(model.modules()), torch.get_rng_state()
    for name in sorted(PROBES.keys() - {"updates", "gradients"}):
        measure(subject, name, tokens=4, length=4, reach=1, pairs=tmp_path / "pairs.csv")
        assert torch.equal(model(ids), before) and list(model.modules()) == modules, name
        assert all(one.training and not one._forward_hooks and not one._forward_pre_hooks for one in modules), name
        assert all(weight.grad is None and not weight.requires_grad for weight in model.parameters()), name
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("name", ["removal", "identity", "bits", "routing"])
def test_an_interruption_leaves_no_trace(name, subject_with, measure):
    subject = subject_with()
    model, modules, passes = subject.model, list(subject.model.modules()), [None] * (name != "routing")
    with model.norm.register_forward_hook(lambda *_: passes.pop()), pytest.raises(IndexError):
        measure(subject, name)
    assert list(model.modules()) == modules and not any(one._forward_hooks or one._forward_pre_hooks for one in modules)


def test_other_settings_get_other_keys_and_other_text_another_digest(subject_with, measure, tmp_path):
    subject = subject_with()
    usual = measure(subject, "removal", tokens=65_536, length=16, reach=2)
    assert usual.key == "probe/removal.text_text.txt"
    assert measure(subject, "removal", tokens=32, length=8).key == "probe/removal.text_text.txt.tokens_32.length_8"
    assert measure(subject, "distance", tokens=32).key == "probe/distance"
    assert measure(subject_with(seed=1), "removal").inputs == usual.inputs
    (tmp_path / "text.txt").write_text("another text")
    assert measure(subject, "removal").inputs != usual.inputs


def test_against_is_refused_without_the_other_model(subject_with, measure):
    with pytest.raises(UserError, match="`other`"):
        measure(subject_with(), "deciles", against="dense")


def test_against_gives_differences(subject_with, measure, text):
    tide, dense = subject_with(), replace(subject_with(banks=0), name="runs/dense", token_counts=None)
    found = measure(tide, "deciles", dense)
    ours, theirs = measure(tide, "deciles").metrics, measure(subject_with(banks=0), "deciles").metrics
    assert found.key.endswith(".against_dense")
    assert found.metrics == approx({name: ours[name] - theirs[name] for name in ours})
    assert found.rows[0]["difference"] == approx(found.metrics["loss_decile_0"])
    with pytest.raises(UserError, match="another tokenizer"):
        measure(tide, "deciles", replace(dense, stored_tokenizer=train_bpe(257, [text])))


def test_what_does_not_apply_says_why(subject_with, measure):
    for subject, names, reason in [
        (subject_with(banks=0), "routing removal identity bits rank distance neighbours nearest offload", "no TIDE"),
        (subject_with(tide={"tables": "input"}), "bits rank distance neighbours nearest offload", "no tables"),
        (replace(subject_with(), token_counts=None), "deciles updates", "no counts"),
        (replace(subject_with(), stored_tokenizer=None), "separation nearest", "--tokenizer"),
        (subject_with(), "gradients", "model.probe_gradients"),
        (subject_with(), "deciles removal position", "--text"),
    ]:
        for name in names.split():
            with pytest.raises(NotApplicable, match=reason):
                measure(subject, name, text=None)
