"""A stored model is not scored on its training text as if that were held out."""

import json
import os
import shutil
from pathlib import Path

import pytest

from lit_tidegsa.config.absent import stored_config
from lit_tidegsa.data.cache import prepare
from lit_tidegsa.train.warm_start import source_overlap

QUICK = ("--trainer.max_steps=1", "--trainer.val_check_interval=1")


@pytest.fixture
def trained(project):
    """A checkpoint. `seen.jsonl` holds a part of its training text, and `new.jsonl` and `newer.jsonl` none."""
    rows = Path("corpus.jsonl").read_text().splitlines()
    for name, part in {"corpus": rows[:400], "seen": rows[:300], "new": rows[400:800], "newer": rows[800:]}.items():
        project.write(f"{name}.jsonl", "\n".join(part))
    return str(project.checkpoint(project.fit(*QUICK)))


def forget_tokens():
    shutil.rmtree(os.environ["TIDEGSA_CACHE"])


def test_a_start_that_has_seen_the_held_out_text_is_refused(project, trained):
    def overlap(**data):
        settings = {"data.source": "new.jsonl", "data.tokenizer": "bytes", "model.start.source": trained}
        config = stored_config(settings | {"data": data})
        return source_overlap(config, prepare(config.data))

    flags = ("--config", "tiny.yaml", *QUICK, f"--model.start.source={trained}", "--data.source=new.jsonl")
    assert "was trained on" in project.refused("fit", *flags, "--data.held_out=seen.jsonl")
    project.fit(*flags[2:], "--data.held_out=seen.jsonl", "--data.allow_overlap=true")
    assert overlap() == {"val": 0, "test": 0}

    forget_tokens()
    assert overlap(held_out="seen.jsonl")["test"] > 0.9
    Path("corpus.jsonl").rename("moved.jsonl")
    assert overlap(held_out="seen.jsonl")["test"] > 0.9
    forget_tokens()
    assert overlap(held_out="seen.jsonl") is None


def test_the_text_of_an_earlier_start_counts_too(project, trained):
    second = project.checkpoint(project.fit(*QUICK, f"--model.start.source={trained}", "--data.source=new.jsonl"))
    flags = ("--ckpt_path", second, "--data.source=newer.jsonl")
    assert "was trained on" in project.refused("test", *flags, "--data.held_out=seen.jsonl")
    assert "test/bpb" in project("test", *flags).out


def test_a_checkpoint_is_not_tested_on_its_training_text(project, trained):
    flags = ("--ckpt_path", trained, "--data.source=new.jsonl", "--data.held_out=seen.jsonl")
    assert "data.allow_overlap" in project.refused("validate", *flags)
    assert "test/bpb" in project("test", *flags, "--data.allow_overlap=true").out

    shutil.copy("new.jsonl", "corpus.jsonl")
    forget_tokens()
    assert "has changed since" in project.refused("test", "--ckpt_path", trained)


def test_eval_states_the_share_that_was_trained_on(project, trained):
    ids = prepare(stored_config({"data": {"source": "corpus.jsonl", "tokenizer": "bytes", "max_eval_bytes": 600}}).data)
    training = bytes(ids.ids("train").clip(max=255).tolist())
    rows = [*Path("seen.jsonl").read_text().splitlines()[:30], *Path("new.jsonl").read_text().splitlines()[:30]]
    texts = [json.loads(row)["text"].encode() for row in rows]
    project.write("mixed.jsonl", "\n".join(rows))
    outcome = project("eval", trained, "--text", "mixed.jsonl", "new.jsonl", "--json", "--no-log")
    expected = sum(text in training for text in texts) / len(texts)
    assert outcome.json["text"]["mixed.jsonl"]["overlap"] == pytest.approx(expected, abs=0.01)
    assert "overlap" not in outcome.json["text"]["new.jsonl"] and "not held-out scores" in outcome.err


def test_a_run_with_overlap_is_evaluated_but_resumes_only_if_allowed(project):
    shutil.copy("corpus.jsonl", "copy.jsonl")
    path = project.checkpoint(project.fit(*QUICK, "--data.held_out=copy.jsonl", "--data.allow_overlap=true"))
    assert project("eval", path, "--json", "--no-log").json["text"]["copy.jsonl"]["overlap"] == 1
    assert "100.0%" in project.refused("fit", "--ckpt_path", path, "--data.allow_overlap=false")
    assert project.fit("--ckpt_path", path, "--trainer.max_steps=2").params["data.held_out"] == "copy.jsonl"
