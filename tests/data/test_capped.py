"""`tidegsa prepare` as a real process that is short of memory, time or disk, or is killed."""

import bz2
import gzip
import lzma
import os
import resource
import signal
import subprocess
import sys
import time

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from lit_tidegsa.data.corpus import Corpus
from lit_tidegsa.data.limits import MAX_CHARACTERS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
CAPS = {resource.RLIMIT_DATA: 2**30, resource.RLIMIT_CPU: 15}
THREADS = {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}


def start(*flags, caps=CAPS):
    child = subprocess.Popen(
        [sys.executable, "-m", "lit_tidegsa", "prepare", *flags],
        env=os.environ | THREADS,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    for kind, cap in caps.items():
        resource.prlimit(child.pid, kind, (cap, cap))
    return child


def refused(*flags, caps=CAPS):
    child = start(*flags, caps=caps)
    message = child.communicate()[1]
    assert child.returncode == 2 and "Traceback" not in message, message
    return " ".join(message.split())


@pytest.mark.parametrize(
    ("name", "compress", "line"),
    [
        ("a.jsonl.gz", gzip.compress, b"\n"),
        ("a.txt.zst", zstandard.compress, b"a word\n"),
        ("a.csv.bz2", bz2.compress, b"\n"),
        ("a.parquet.xz", lzma.compress, b"\0"),
    ],
)
def test_a_bomb_is_refused(name, compress, line, tmp_path):
    (tmp_path / name).write_bytes(compress(line * 2**22) * 2000)
    assert f"{name}: unpacks to over" in refused(f"--data.source={tmp_path / name}")


@pytest.mark.parametrize(
    ("name", "opening", "filler", "flags", "expected"),
    [
        ("a.txt", "one\n", "a", [], "line 2: text with no space or line break"),
        ("a.txt", "one\n\n", "a" * 999 + "\n", ["--data.text_unit=paragraph"], "line 3: a paragraph"),
        ("a.jsonl", '{"text": "one"}\n{"text": "', "a ", [], "line 2: a line"),
        ("a.json", '[{"text": "one"}, {"text": "', "a ", [], "item 2: an item"),
        ("a.csv", 'text\none\n"', "a" * 999 + "\n", [], "line 3: a row"),
    ],
    ids=["text", "paragraph", "JSONL", "JSON", "CSV"],
)
def test_an_endless_document_is_refused(name, opening, filler, flags, expected, tmp_path):
    (tmp_path / name).write_text(opening + filler * ((MAX_CHARACTERS + 200_000) // len(filler)))
    message = refused(f"--data.source={tmp_path / name}", *flags)
    (tmp_path / name).unlink()
    assert f"{name}, {expected} may hold at most 50,000,000 characters; " in message


@pytest.mark.parametrize(
    ("length", "compression", "expected"),
    [(MAX_CHARACTERS + 1, "snappy", "row 2: a document may hold"), (110_000_000, "zstd", "from row 1: unpacks to")],
)
def test_a_huge_parquet_cell_is_refused(length, compression, expected, tmp_path):
    table = pyarrow.table({"text": ["one", "a" * length]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", compression=compression, write_statistics=False)
    assert f"a.parquet, {expected}" in refused(f"--data.source={tmp_path / 'a.parquet'}")


def test_a_config_that_multiplies_or_never_ends_is_refused(tmp_path):
    levels = [f"n{level}: &n{level} {{<<: [{', '.join([f'*n{level - 1}'] * 9)}]}}" for level in range(1, 20)]
    (tmp_path / "a.yaml").write_text("\n".join(["n0: &n0 {a: 1}", *levels]))
    assert "a.yaml: with its aliases expanded" in refused("--config", tmp_path / "a.yaml")
    with (tmp_path / "a.yaml").open("wb") as sparse:
        sparse.truncate(2**32)
    assert "a.yaml: a config or study file may hold at most" in refused("--config", tmp_path / "a.yaml")


@pytest.mark.parametrize("room", [0, 20_000], ids=["at once", "midway"])
def test_a_full_disk_is_named_and_costs_no_other_corpus(room, prose, jsonl, prepare, own_cache):
    good, source = prepare(jsonl(prose(30), "good.jsonl")), jsonl(prose(1000))
    flags, full = [f"--data.source={source}", "--data.tokenizer=bytes"], {resource.RLIMIT_FSIZE: room}
    message = refused(*flags, caps=full)
    assert str(own_cache) in message and "File too large" in message and "has room" in message
    assert [path for path in (own_cache / "corpora").iterdir() if path.is_dir()] == [good.folder]
    assert Corpus.open(good.folder) == good
    assert prepare(source).documents == 1000
    cached = start(*flags, caps=full)
    assert (cached.communicate()[1], cached.returncode) == ("", 0)


@pytest.mark.parametrize("comes_back", [True, False])
def test_what_a_kill_leaves_is_named_and_never_used(comes_back, prose, jsonl, prepare, own_cache, messages):
    source = jsonl(prose(30_000, words=3))
    with start(f"--data.source={source}", "--data.tokenizer=bytes") as child:
        while not (written := list(own_cache.glob("corpora/*.partial/train.bin"))):
            assert child.poll() is None
            time.sleep(0.005)
        child.send_signal(signal.SIGSTOP)
        try:
            good = prepare(jsonl(prose(30), "good.jsonl"))
            assert written[0].exists(), "a live writer's work was removed"
        finally:
            child.kill()
    corpus = prepare(source if comes_back else jsonl(prose(40), "other.jsonl"))
    assert corpus.documents == sum((corpus.ids(split) == 256).sum() for split in corpus.tokens)
    assert corpus.documents == (30_000 if comes_back else 40)
    assert str(written[0].parent) in messages.text and "half-written" in messages.text
    assert not written[0].parent.exists() and Corpus.open(good.folder) == good
