"""What `data.source` names: documents by split, and the files that they come from."""

import dataclasses
import functools
import glob
import os
import re
import sysconfig
import tokenize
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_tidegsa.console import log
from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.readers import Rows, Tally, find_column, is_known, read_documents, texts
from lit_tidegsa.errors import SettingError, UserError

Documents = Callable[[Tally], Iterator[str]]
"""Starts a new pass over some documents."""

_SPLIT_WORDS = {"train": "train", "training": "train", "test": "test"}
_SPLIT_WORDS |= dict.fromkeys(["validation", "valid", "val", "dev"], "val")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|copying)(\.(md|txt|rst))?", re.IGNORECASE)
_NOT_LIBRARY_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


@dataclass(frozen=True)
class Source:
    label: Any
    """With the content of `files`, this identifies the source."""
    files: list[Path]
    open: Callable[[], dict[str, Documents]]
    """The source's own splits: always `train`, and `val` and `test` if it has them. It may use the network."""


def find_source(config: DataConfig) -> Source:
    """Locate a source without reading it."""
    if config.source == "builtin:python":
        files = _python_files()
        return Source(config.source, files, lambda: {"train": functools.partial(_python_documents, files)})
    if config.source.startswith("hf:"):
        name, _, subset = config.source.removeprefix("hf:").partition(":")
        folder = Path(name).expanduser()
        if not folder.is_dir():
            return Source(config.source, [], functools.partial(_open_dataset, name, subset, config))
        files = _files_under(folder)
        label = [subset, [path.relative_to(folder).as_posix() for path in files]]
        return Source(label, files, functools.partial(_open_dataset, str(folder), subset, config))

    files, passed_over = _local_files(config.source)
    splits = _own_splits(files)

    def open_files() -> dict[str, Documents]:
        if passed_over:
            log.warning(f"{len(passed_over)} files are not data by their names and are left out: {passed_over[0]}, ...")
        return {split: functools.partial(_file_documents, paths, config) for split, paths in splits.items()}

    label = [[split, [path.suffixes[-2:] for path in paths]] for split, paths in splits.items()]
    return Source(label, [path for paths in splits.values() for path in paths], open_files)


def _local_files(source: str) -> tuple[list[Path], list[Path]]:
    """The files to read, and those passed over. A name that exists is never taken for a glob."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path], []
    if path.is_dir():
        matches = [path]
    else:
        root = next((parent for parent in path.parents if parent.is_dir()), Path())
        pattern = str(path.relative_to(root))
        matches = [root / name for name in sorted(glob.glob(pattern, root_dir=root, recursive=True))]  # noqa: PTH207
    if not matches:
        raise SettingError("data.source", f"there is no file, folder or match for {path.absolute()}")
    inside = [file for match in matches if match.is_dir() for file in _files_under(match)]
    data = {file for file in inside if is_known(file) and not _ABOUT_THE_DATA.fullmatch(file.name)}
    data |= {match for match in matches if match.is_file()}
    if not data:
        raise SettingError(
            "data.source",
            f"{path.absolute()} holds no text, JSONL, CSV or Parquet files; name other files by a glob such as *.py",
        )
    return sorted(data), [file for file in inside if file not in data]


def _files_under(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)


def _own_splits(files: list[Path]) -> dict[str, list[Path]]:
    """Files go by their names if every one is named for one split, and some for training. Otherwise all are one."""
    root = os.path.commonpath([file.absolute().parent for file in files])
    splits: dict[str, list[Path]] = {}
    for file in files:
        words = re.findall("[a-z]+", str(file.absolute().relative_to(root)).lower())
        named = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
        if len(named) != 1:
            return {"train": files}
        splits.setdefault(named.pop(), []).append(file)
    return splits if "train" in splits else {"train": files}


def _file_documents(files: Iterable[Path], config: DataConfig, tally: Tally) -> Iterator[str]:
    for path in files:
        yield from read_documents(path, config, tally)


def _python_files() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    files = []
    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name not in _NOT_LIBRARY_PROSE and name.isidentifier()]
        # _sysconfigdata holds the paths of the machine that built this Python.
        files += [Path(parent, name) for name in names if name.endswith(".py") and "_sysconfigdata" not in name]
    return sorted(path for path in files if path.is_file())


def _python_documents(files: list[Path], tally: Tally) -> Iterator[str]:
    from pydoc_data.topics import topics

    yield from topics.values()
    for path in files:
        with tokenize.open(path) as file:
            text = file.read()
        tally.closed_bytes += path.stat().st_size
        if text.strip():
            yield text


def _open_dataset(name: str, subset: str, config: DataConfig) -> dict[str, Documents]:
    try:
        splits = _dataset_splits(name, subset, config)
    except Exception as error:  # The hub's client, fsspec and datasets each have their own errors.
        raise SettingError("data.source", f"cannot open {config.source}: {error}") from None
    named = {_SPLIT_WORDS[split]: documents for split, documents in splits.items() if split in _SPLIT_WORDS}
    if "train" not in named:
        raise SettingError("data.source", f"{config.source} has no train split, only {', '.join(splits)}")
    return named


def _dataset_splits(name: str, subset: str, config: DataConfig) -> dict[str, Documents]:
    import datasets

    datasets.disable_progress_bars()
    if any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json")):
        saved = datasets.load_from_disk(name)
        streams = saved if isinstance(saved, dict) else {"train": saved}
    else:
        builder = datasets.load_dataset_builder(name, subset or None)
        if Path(name).is_dir() and builder.name in ("csv", "json", "text"):
            # `datasets` guesses the types in these formats, which turns text such as NA or 007 into something else.
            by_line = dataclasses.replace(config, text_unit="line")
            return {
                str(split): functools.partial(_file_documents, list(map(Path, paths)), by_line)
                for split, paths in builder.config.data_files.items()
            }
        streams = builder.as_streaming_dataset()
    return {str(split): functools.partial(_streamed_documents, rows, config) for split, rows in streams.items()}


def _streamed_documents(rows: Iterable[dict[str, Any]], config: DataConfig, tally: Tally) -> Iterator[str]:
    def values() -> Rows:
        number = 0
        try:
            for number, row in enumerate(rows, 1):
                yield f"row {number}", row[find_column(row, config, config.source)]
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{config.source}: the stream broke after row {number}: {error!r}") from None

    return texts(values(), config.source, config, tally)
