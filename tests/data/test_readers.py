import bz2
import csv
import gzip
import io
import json
import lzma

import fsspec
import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.readers import Tally, stream_documents
from lit_tidegsa.util.errors import UserError

quick = settings(derandomize=True, database=None, deadline=None, max_examples=40)
COMPRESS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": zstandard.compress}
TRICKY = ["NA", "007", "7", "null", "1e3", "True", " padded ", 'a, "b"; c|d\te', "é語🙂", "a\u2028b\x85c\x0cd", "text"]


def table(texts, delimiter=","):
    written = io.StringIO()
    csv.writer(written, delimiter=delimiter).writerows([["id", "text", "tag"], *([1, text, "x"] for text in texts)])
    return written.getvalue().encode()


def parquet(texts):
    written = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"id": range(len(texts)), "text": texts}), written, row_group_size=100)
    return written.getvalue()


FORMATS = {
    ".txt": lambda texts: "".join(text + "\n" for text in texts).encode(),
    ".jsonl": lambda texts: "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in texts).encode(),
    ".json": lambda texts: json.dumps([{"id": 1, "text": text} for text in texts], indent=1).encode(),
    ".csv": table,
    ".tsv": lambda texts: table(texts, "\t"),
    ".parquet": parquet,
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def run(name, content, tally=None, **settings):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(stream_documents(folder / name, DataConfig(**settings), tally or Tally()))

    return run


@pytest.mark.parametrize("compression", COMPRESS)
@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_gives_the_same_tokens(kind, compression, tmp_path, prose, jsonl, prepare, spelled):
    texts = TRICKY + prose(250)
    path = tmp_path / f"x[1] copy{kind}{compression}".upper()
    path.write_bytes(COMPRESS[compression](FORMATS[kind](texts)))
    corpus = prepare(path, text_unit="line")
    assert sorted(text for split in corpus.tokens for text in spelled(corpus, split)) == sorted(texts)
    assert corpus.fingerprint == prepare(jsonl(texts)).fingerprint


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("kind", [".txt", ".jsonl", ".json", ".csv"])
def test_what_editors_add_is_undone(kind, encoding, line_end, read):
    content = "\ufeff" + FORMATS[kind](TRICKY).decode().replace("\r\n", "\n").replace("\n", line_end)
    assert read(f"a{kind}", content.encode(encoding), text_unit="line") == TRICKY


@quick
@given(
    texts=st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0")).filter(str.strip), min_size=1),
    kind=st.sampled_from([".jsonl", ".json", ".csv", ".tsv", ".parquet"]),
)
def test_any_text_arrives_as_written(read, texts, kind):
    assert read(f"a{kind}", FORMATS[kind](texts)) == texts


@settings(quick, max_examples=80)
@given(
    texts=st.lists(st.text('aé🙂 ,;|\t"\n', min_size=1).filter(str.strip), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t|"),
    header=st.sampled_from(["text", "TEXT", "Text", " text "]),
    others=st.tuples(st.integers(0, 2), st.integers(0, 2)).filter(any),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    blanks=st.lists(st.integers(0, 5), max_size=3),
)
def test_a_table_saved_in_any_mix_of_ways(read, texts, delimiter, header, others, encoding, line_end, blanks):
    rows = [[*["id"] * others[0], text, *["tag"] * others[1]] for text in [header, *texts]]
    for count, at in enumerate(blanks):
        rows.insert(at, [""] * (sum(others) + 1) if count % 2 else [])
    written = io.StringIO()
    csv.writer(written, delimiter=delimiter, lineterminator="\n").writerows(rows)
    assert read("My [1].CSV", written.getvalue().replace("\n", line_end).encode(encoding)) == texts


def test_a_later_file_may_have_other_columns(tmp_path, prose, jsonl, prepare):
    texts = ["NA", "007", *prose(250)]
    (tmp_path / "set [1]").mkdir()
    (tmp_path / "set [1]/a.csv").write_text("\ufefftext\n" + "\n".join(texts[:100]), encoding="utf-8")
    (tmp_path / "set [1]/b.csv").write_bytes(table(texts[100:], ";"))
    assert prepare(tmp_path / "set [1]").fingerprint == prepare(jsonl(texts)).fingerprint


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:300"])
def test_a_fault_far_into_a_file_keeps_its_line(tokenizer, prose, jsonl, prepare):
    path = jsonl(prose(1000))
    path.write_bytes(path.read_bytes() + '{"text": "café"}'.encode("latin-1"))
    with pytest.raises(UserError, match=r"corpus\.jsonl, line 1001: is not UTF-8"):
        prepare(path, tokenizer=tokenizer)


@settings(quick, max_examples=200)
@given(kind=st.sampled_from(list(FORMATS)), compression=st.sampled_from(list(COMPRESS)), data=st.data())
def test_a_mangled_file_is_read_or_refused_by_name(read, kind, compression, data):
    content = bytearray(COMPRESS[compression](FORMATS[kind](TRICKY)))
    at = data.draw(st.integers(0, len(content)))
    content[at : at + data.draw(st.integers(0, 20))] = data.draw(st.binary(max_size=4))
    try:
        assert all(text.strip() for text in read(f"a{kind}{compression}", bytes(content)))
    except UserError as error:
        assert f"a{kind}{compression}" in str(error)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id;text\n1;one, two\n2;three\n"),
        ("a.csv", "id|text\n1|one, two\n2|three"),
        ("a.csv", "sep=;\nid;text\n1;one, two\n2;three\n"),
        ("a.csv", 'ID, Text \n1, "one, two"\n2, three\n'),
        ("a.csv", '"id", "text"\n"1", "one, two"\n"2", "three"\n'),
        ("a.csv", '\n,,\ntext,,\n"one, two",,,\n,,\nthree,,\n'),
        ("a.csv", 'My corpus,\n# Exported today\n\nid,text\n1,"one, two"\n2,three\n'),
        ("a.csv", 'id,text\n1,"one, two"\n\ufeffid,text\n2,three\n'),
        ("a.tsv", "text\none, two\nthree\n"),
        ("a.jsonl", '{"TEXT": "one, two"}\n\n\ufeff{"extra": [1], "text": "three"}'),
        ("a.json", '[{"text": "one, two", "score": NaN}, {"text": "three"}]'),
        ("a.ndjson", '{"Text": "no", "text": "one, two"}\n{"text": "three"}\n'),
    ],
)
def test_files_as_people_save_them(name, content, read):
    assert read(name, content) == ["one, two", "three"]


@pytest.mark.parametrize(
    ("name", "content", "place", "remedy"),
    [
        ("a.txt", "one\ntwo\ncafé\n".encode("latin-1"), "line 3", "Latin-1.*save the file as UTF-8"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "line 2", "save the file as UTF-8"),
        ("a.txt", "\none\n".encode("utf-16-le"), "line 1", "byte-order mark"),
        ("a.txt", "\ufeffone".encode("utf-32-le"), "line 1", "UTF-32.*save the file as UTF-8"),
        ("a.txt", "\ufeffone".encode("utf-32-be"), "line 1", "UTF-32.*save the file as UTF-8"),
        pytest.param(
            "a.txt", ("\ufeff" + "🙂" * 99).encode("utf-32-le"), "line 1", "UTF-32", id="UTF-32 with few NULs"
        ),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "line 2", "cut short.*save the file as UTF-8"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3", "correct or remove"),
        ("a.json", '\n[\n{"text": "a"},\n{"text": }\n]', "line 4", "correct or remove"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}\n', "line 2", "store it as a string"),
        ("a.jsonl", '{"text": {"a": "b"}}\n', "line 1", "store it as a string"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2", "body.*data.text_column"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n', "line 1", "rename"),
        ("a.jsonl", '"a"\n', "line 1", "expected an object"),
        pytest.param("a.jsonl", '{"text": ' + "[" * 100_000, "line 1", "too deep", id="deep"),
        pytest.param("a.jsonl", '{"id": ' + "1" * 5000 + "}", "line 1", "too long", id="long number"),
        ("a.csv", "id,body\n1,a\n", "line 1", "body.*data.text_column"),
        ("a.csv", "kind,body,tag\n,b,c\ntext,a,d\nimage,b,e\n", "line 1", "body.*data.text_column"),
        ("a.csv", "body\ntext\nmore\n", "line 1", "body.*data.text_column"),
        ("a.csv", ",body\n0,text\n1,more\n", "line 1", "body.*data.text_column"),
        ("a.csv", "text,text\na,b\n", "line 1", "rename"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4", "put double quotes"),
        ("a.csv", "id,text\n1,a\n2", "line 3", "put double quotes"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3", "close each quote"),
        ("a.csv", "", "empty", "needs a header"),
        pytest.param("a.parquet", parquet([1, 2]), "row 1", "store it as a string", id="numbers in Parquet"),
        pytest.param("a.parquet", parquet(["a"])[:-9], "Parquet", "fetch or write it again", id="cut Parquet"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_remedy(name, content, place, remedy, read):
    with pytest.raises(UserError, match=rf"{name}.*{place}\b.*{remedy}"):
        read(name, content)


@pytest.mark.parametrize("compression", [name for name in COMPRESS if name])
def test_a_cut_archive_is_refused_and_joined_ones_are_read(compression, read, prose):
    text = "\n".join(prose(4000))
    packed = COMPRESS[compression](text.encode())
    assert read(f"a.txt{compression}", packed + packed) == [text + text]
    for length in (len(packed) // 2, len(packed) - 1):
        with pytest.raises(UserError, match="fetch it again"):
            read(f"a.txt{compression}", packed[:length])


def test_zstd_with_a_long_window_is_read(read):
    packer = zstandard.ZstdCompressor(compression_params=zstandard.ZstdCompressionParameters(window_log=31))
    stream = packer.compressobj()
    assert read("a.txt.zst", stream.compress(b"one two") + stream.flush()) == ["one two"]


def test_a_damaged_second_zstd_frame_is_refused(read):
    packed = zstandard.compress(b"one two")
    with pytest.raises(UserError, match="fetch it again"):
        read("a.txt.zst", packed + b"X" + packed[1:])


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("file", ["a\n b\n\n \nc\0 and more\n"]),
        ("paragraph", ["a\n b", "c\0 and more"]),
        ("line", ["a", " b", "c\0 and more"]),
    ],
)
def test_text_unit(unit, expected, read):
    assert read("a.txt", "a\n b\n\n \nc\0 and more\n", text_unit=unit) == expected


def test_another_column_and_a_long_cell(read):
    assert read("a.csv", f"text,body\na,{'b' * 200_000}\n", text_column="body") == ["b" * 200_000]


def test_skipped_rows_are_counted_once_and_reported(tmp_path, jsonl, prose, prepare, messages):
    jsonl([*prose(300), None, "", " \n"], "data/a.jsonl")
    (tmp_path / "data/b.csv").write_text("id,text,tag\n1,,x\n2,broken\nline,y\n")
    (tmp_path / "data/c.jsonl").touch()
    assert prepare(tmp_path / "data", tokenizer="bpe:300").skipped_rows == 4
    for expected in ("a.jsonl: skipped 3 rows", "b.csv: skipped 1 row", "b.csv, line 3: the", "c.jsonl: has no rows"):
        assert messages.text.count(expected) == 1


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.csv", "a.json.gz"])
def test_a_shard_is_streamed_from_an_address(name):
    _, kind, *compression = (f".{part}" for part in name.split("."))
    with fsspec.open(f"memory://shards/{name}", "wb") as file:
        file.write(COMPRESS["".join(compression)](FORMATS[kind](TRICKY)))
    assert list(stream_documents(f"memory://shards/{name}", DataConfig(), Tally())) == TRICKY
