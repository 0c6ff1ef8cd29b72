"""Tokens are the same for any number of workers and after any interruption."""

import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest

from lit_tidegsa.data import assembly, building, segments, shards
from lit_tidegsa.data.workers import WORKERS_VARIABLE
from lit_tidegsa.util.errors import ChangeASetting, UserError

FIRST_RELEASE = {
    "whole": ({}, "3dff97a232693a33 b4b2706a4889c7d7 3000 6"),
    "capped": ({"max_eval_bytes": 20_000}, "3de70283820cd527 8e20db9c27fe88f8 3000 6"),
    "budget": ({"max_tokens": 1_500_000}, "67eee21f9ce2df23 eead8d3dd6556be0 1433 3"),
    "both": (
        {"max_tokens": 3_450_000, "max_eval_bytes": 20_000},
        "f0640bd2b990e611 54188420d5e13ea8 2906 6",
    ),
}
"""Settings, with the cache key, fingerprint, documents and skipped rows that release 0.1.0 gives `source`."""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Six files of 0.6 MB, with blank lines and repeated documents."""
    folder = tmp_path_factory.mktemp("shards")
    for part in range(6):
        lines = [hashlib.shake_128(b"%d" % (n % 2900)).hexdigest(300 + n % 600) for n in range(part, 3000, 6)]
        (folder / f"{part}.jsonl").write_text("".join(f'{{"text": "{line}"}}\n' for line in lines) + "\n")
    return folder


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(shards, "SMALLEST_SHARD", 1)
    monkeypatch.setattr(segments, "SEGMENT_CHARACTERS", 400_000)
    monkeypatch.setenv(WORKERS_VARIABLE, "1")


def identity(corpus):
    return f"{corpus.folder.name} {corpus.fingerprint} {corpus.documents} {corpus.skipped_rows}"


@pytest.mark.parametrize(("case", "workers"), [("whole", 1), ("capped", 2), ("budget", 3), ("both", 2)])
def test_workers_give_the_tokens_of_the_first_release(case, workers, source, small_parts, prepare, monkeypatch):
    settings, expected = FIRST_RELEASE[case]
    monkeypatch.setenv(WORKERS_VARIABLE, str(workers))
    corpus = prepare(source, **settings)
    assert identity(corpus) == expected
    assert np.array_equal(corpus.counts, np.bincount(corpus.ids("train"), minlength=257))
    assert not (corpus.folder / building.WORK).exists()


def interrupt(monkeypatch, owner, name, after):
    """Stops each build just after its `after`th call of a function."""
    function, calls = getattr(owner, name), []

    def stopping(*arguments, **options):
        result = function(*arguments, **options)
        calls.append(name)
        if len(calls) == after:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(owner, name, stopping)


@pytest.mark.parametrize("case", FIRST_RELEASE)
def test_a_build_that_is_stopped_at_every_stage_ends_the_same(case, source, small_parts, prepare, messages):
    settings, expected = FIRST_RELEASE[case]
    stages = [
        (segments._Writer, "commit", 1),
        (segments._Writer, "_collect", 2),
        (assembly.Assembler, "_copy", 3),
        (assembly.Assembler, "_append", 5),
        (assembly.Assembler, "finish", 1),
        (building, "seal", 1),
    ]
    for stage in stages:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt(patch, *stage)
            prepare(source, **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments._Writer, "add", lambda *_: pytest.fail("finished text was tokenised again"))
        corpus = prepare(source, **settings)
    assert identity(corpus) == expected and messages.text.count("Resuming from") == len(stages)
    assert corpus.ids("train").size == corpus.counts.sum() == corpus.tokens["train"]


def test_damage_to_unfinished_tokens_is_found(source, small_parts, prepare, own_cache):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, assembly.Assembler, "_append", 3)
        prepare(source)
    with next(own_cache.glob("corpora/*.partial/train.bin")).open("r+b") as file:
        file.write(b"\0\0")
    with pytest.raises(UserError, match="damaged; run this again"):
        prepare(source)
    assert identity(prepare(source)) == FIRST_RELEASE["whole"][1]


KILLED = """
import sys
from lit_tidegsa.data import assembly, cache, config, shards

def stall(*arguments):
    print("a shard is done", flush=True)
    sys.stdin.read()

shards.SMALLEST_SHARD, assembly.Assembler._append = 1, stall
cache.prepare(config.DataConfig(sys.argv[1], tokenizer="bytes"))
"""


def test_a_killed_process_leaves_its_parts_and_no_workers(source, small_parts, prepare, messages):
    command, environment = [sys.executable, "-c", KILLED, source], os.environ | {WORKERS_VARIABLE: "2"}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline()
        child.kill()
        child.communicate(timeout=60)  # The workers hold the pipe open for as long as they live.
    assert identity(prepare(source)) == FIRST_RELEASE["whole"][1]
    assert "Resuming from" in messages.text


def test_a_workers_error_keeps_its_type_and_advice(prose, jsonl, small_parts, prepare, monkeypatch):
    monkeypatch.setenv(WORKERS_VARIABLE, "2")
    folder = jsonl(prose(400), "d/a.jsonl").parent
    (folder / "b.jsonl").write_text('{"body": "x"}\n')
    with pytest.raises(ChangeASetting, match=r"b\.jsonl, line 1: no column.*set data\.text_column") as caught:
        prepare(folder)
    assert "set --text-column" in caught.value.naming("--text-column")


def test_a_bad_number_of_workers_is_named(prose, jsonl, prepare, monkeypatch):
    monkeypatch.setenv(WORKERS_VARIABLE, "0")
    with pytest.raises(UserError, match=WORKERS_VARIABLE):
        prepare(jsonl(prose(30)))
