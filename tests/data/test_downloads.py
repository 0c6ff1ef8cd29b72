"""Corpora as people download them."""

import gzip
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from lit_tidegsa.cli import main
from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.readers import Tally, stream_documents
from lit_tidegsa.util.errors import UserError


def documents(path, tally=None, **settings):
    return list(stream_documents(path, DataConfig(**settings), tally or Tally()))


@pytest.mark.parametrize(
    "between", ["\n<|endoftext|>\n", "\r\n<|endoftext|>\r\n", "<|endoftext|>\n", "\n<|end_of_text|>"]
)
def test_markers_divide_stories(between, prose, tmp_path):
    stories = [f"{text}\n\nThe end." for text in prose(5)]
    (tmp_path / "stories.txt").write_bytes((between.join(stories) + between).encode())
    assert documents(tmp_path / "stories.txt") == stories


def test_a_quoted_marker_divides_nothing(tmp_path):
    for name, text in {"a.txt": 'GPT-2 ends a text with "<|endoftext|>".\n', "a.md": "a\n<|endoftext|>\nb"}.items():
        (tmp_path / name).write_text(text)
        assert documents(tmp_path / name) == [text]


@pytest.mark.parametrize("name", ["valid.txt", "valid.jsonl.gz", "valid.parquet"])
@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 19447282\n", "git lfs pull"),
        (b"/annex/objects/SHA256E-s19--0a.txt\n", "git annex get"),
        (b"Entry not found", "error message"),
        (b"<!DOCTYPE html>\n<html><body>Sign in</body></html>", "web page"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
    ],
)
def test_a_stand_in_for_a_split_is_refused_by_name(name, content, problem, prose, jsonl, prepare):
    folder = jsonl(prose(30), "d/train.jsonl").parent
    (folder / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}: .*{problem}"):
        prepare(folder)


def test_a_file_in_another_format_than_its_name_says(prose, jsonl, tmp_path):
    content = jsonl(texts := prose(3)).read_bytes()
    for name, held, problem in [
        ("a.txt", content, "set data.file_format to json"),
        ("a.txt", b"id,text\n1,one\n", "set data.file_format to csv"),
        ("a.jsonl", gzip.compress(content), r"holds \.gz data"),
    ]:
        (tmp_path / name).write_bytes(held)
        with pytest.raises(UserError, match=problem):
            documents(tmp_path / name)
    (tmp_path / "a.txt").write_bytes(content)
    assert documents(tmp_path / "a.txt", file_format="json") == texts
    assert documents(tmp_path / "a.txt", file_format="text") == [content.decode()]


def test_sparks_parts_are_read_as_json(prose, jsonl, prepare):
    folder = jsonl(prose(300)[:100], "d/part-00000").parent
    jsonl(prose(300)[100:], "d/part-00001")
    (folder / "_SUCCESS").touch()
    expected = prepare(jsonl(prose(300))).fingerprint
    assert prepare(folder).fingerprint == prepare(folder / "part-*").fingerprint == expected
    (folder / "part-00001").write_bytes((folder / "part-00001").read_bytes()[20:])
    with pytest.raises(UserError, match="part-00001, line 1: not valid JSON"):
        prepare(folder)


def test_twins_are_refused_as_ambiguous(prose, tmp_path, prepare):
    (tmp_path / "train.txt").write_text(" ".join(prose(30)), encoding="utf-8")
    (tmp_path / "train.txt.raw").write_text(" ".join(prose(30, seed=1)), encoding="utf-8")
    with pytest.raises(UserError, match=r"train\.txt and .*train\.txt\.raw .* glob"):
        prepare(tmp_path)
    assert prepare(tmp_path / "*.txt").documents == 1


def test_half_an_emoji_is_mended_and_counted(prose, jsonl, prepare, messages):
    corpus = prepare(jsonl([*prose(300), "cut \ud83d"]))
    assert corpus.fingerprint == prepare(jsonl([*prose(300), "cut \ufffd"], "mended.jsonl")).fingerprint
    assert corpus.origin["mended_rows"] == 1 and "repaired 1 row" in messages.text


def test_wikitexts_rows_are_joined_into_articles(tmp_path, messages):
    articles = [f" = Title {n} = \n \n Text . \n \n = = Part = = \n \n More . \n \n" for n in range(3)]
    lines = [line * bool(line.strip()) for line in (" \n" + "".join(articles)).splitlines(keepends=True)]
    pyarrow.parquet.write_table(pyarrow.table({"text": lines}), path := tmp_path / "train.parquet")
    assert documents(path, text_unit="article") == articles
    (tmp_path / "trimmed.txt").write_text("".join(line.strip() + "\n" for line in lines))
    assert len(documents(tmp_path / "trimmed.txt", text_unit="article")) == 3
    tally = Tally()
    assert len(documents(path, tally)) == 12
    tally.report()
    tally.report({"data.text_unit": "--text-unit"})
    assert "set data.text_unit to article" in messages.text and "set --text-unit to article" in messages.text


def test_a_saved_data_set_needs_no_prefix(prose, tmp_path, prepare, spelled):
    splits = {"train": prose(30), "validation": prose(3, seed=1), "test": prose(3, seed=2)}
    tables = {split: datasets.Dataset.from_dict({"text": texts}) for split, texts in splits.items()}
    datasets.DatasetDict(tables).save_to_disk(tmp_path / "saved")
    corpus = prepare(tmp_path / "saved")
    assert [spelled(corpus, split) for split in ("train", "val", "test")] == list(splits.values())


def test_prepare_lists_the_files_of_each_split_on_a_cache_hit_too(prose, jsonl, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["train", "extra", "eval"]):
        jsonl(prose(30, seed=seed), f"d/{name}.jsonl")
    (tmp_path / "d/SHA256SUMS.txt").write_text("0a  train.jsonl\n")

    def printed(*flags):
        assert main(["prepare", "--data.source=d", "--data.tokenizer=bytes", *flags]) == 0
        return capsys.readouterr().out

    first, again = printed("--json"), printed("--json")
    found = json.loads(again)
    assert found["files"] == {"train": ["d/extra.jsonl", "d/train.jsonl"], "val": [], "test": ["d/eval.jsonl"]}
    assert (first, found["taken_from_training"], found["left_out"]) == (again, ["val"], ["d/SHA256SUMS.txt"])
    assert "tokens from d/eval.jsonl" in printed()
    shared = json.loads(printed("--json", "--data.held_out=d/extra.jsonl"))
    assert shared["files"] == {"train": ["d/train.jsonl"], "val": ["d/extra.jsonl"], "test": ["d/extra.jsonl"]}
    assert "d/eval.jsonl" in shared["left_out"]
