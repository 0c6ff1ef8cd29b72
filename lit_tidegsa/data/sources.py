"""Finds the files or data set that `data.source` names, and gives its documents by split."""

import contextlib
import dataclasses
import functools
import os
import sys
import sysconfig
import tokenize
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lit_tidegsa.data import token_files
from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.contents import is_known, named_reading
from lit_tidegsa.data.decoding import file_kind
from lit_tidegsa.data.documents import Document
from lit_tidegsa.data.hf_datasets import is_saved, open_dataset
from lit_tidegsa.data.listing import data_files, files_under, own_splits, some
from lit_tidegsa.data.readers import Tally, reading_of_file, stream_documents
from lit_tidegsa.data.shards import Documents, Shard, file_shards
from lit_tidegsa.data.splits import HELD_OUT
from lit_tidegsa.data.stamps import content_digest, remembered, stamps
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import SettingError, UserError

_NOT_LIBRARY_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


@dataclass(frozen=True)
class Source:
    config: DataConfig
    """The settings with which it is read."""
    label: Any
    """With the content of `files`, this identifies the source."""
    files: list[Path]
    open: Callable[..., dict[str, Documents]]
    """The source's own splits: `train`, `val` and `test`, if it has them. It may take `Revisions`, and use the hub."""
    splits: dict[str, list[Path]] = field(default_factory=dict)
    """The files of each split, if the source is a file, folder or glob."""
    left_out: list[Path] = field(default_factory=list)
    """The files that its folder or glob holds, but that are not read."""
    pooled: bool = False
    """Whether all its files are named as held out, and are trained on for lack of others."""

    @property
    def size(self) -> int:
        """The bytes of its files; 0 for a data set on the hub."""
        return sum(path.stat().st_size for path in self.files)

    @property
    def holds_tokens(self) -> bool:
        return bool(self.splits) and not self.config.file_format and token_files.is_token_file(self.files[0])

    @property
    def scored_files(self) -> list[Path]:
        """The files that validation and test come from if this is `data.held_out`."""
        return self.splits.get("val", []) + self.splits.get("test", []) or self.splits.get("train", [])

    def identity(self) -> list[Any]:
        """What the cache knows the source by: its content, or for token files their stamps, which need no read."""
        if self.holds_tokens:
            indexes = [path for file in self.files for path in token_files.companions(file) if path.exists()]
            return [self.label, stamps(self.files + indexes)]
        question = ["readings", self.config.text_column, self.config.file_format, bool(self.config.token_budget)]
        readings = remembered(stamps(self.files), [question, self.label], self._unusual_readings)
        return [self.label, content_digest(self.files), *readings]

    def report(self) -> None:
        """Logs which files are left out, and which are held out by their names."""
        if self.left_out:
            log.warning(f"left out of {self.config.source}: {some(self.left_out, 2)}")
        if self.pooled:
            log.warning(f"{some(self.files)}: all are named as held out, so they are pooled and split anew")
        elif len(self.splits) > 1:
            named = (f"{split} is {some(paths, 2)}" for split, paths in self.splits.items())
            log.info(f"Splits by name: {'; '.join(named)}")

    def _unusual_readings(self) -> list[Any]:
        """The files that are not read as their extension says. An invalid one is refused now if it would be read."""
        unusual = []
        for index, path in enumerate(self.files):
            if self.splits or is_known(path):
                try:
                    reading: str = reading_of_file(path, self.config)
                except UserError:
                    if self.splits and not self.config.token_budget:
                        raise
                    reading = "refused"
                if reading != named_reading(path):
                    unusual.append([index, reading])
        return unusual


def find_source(config: DataConfig) -> Source:
    """Locate `data.source` without reading it. Files that `data.held_out` scores are no part of it."""
    held_out = find_held_out(config)
    return _locate(config, {path.resolve() for path in held_out.scored_files} if held_out else set())


def find_held_out(config: DataConfig) -> Source | None:
    """Locate `data.held_out` without reading it."""
    if config.held_out is None:
        return None
    own = dataclasses.replace(config, source=config.held_out, held_out=None, max_tokens=None)
    with _as_held_out():
        source = _locate(own, set(), training=False)
    return dataclasses.replace(source, open=_as_held_out()(source.open))


@contextlib.contextmanager
def _as_held_out() -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise SettingError("data.held_out" if error.key == "data.source" else error.key, error.problem) from None


def _locate(config: DataConfig, scored: set[Path], training: bool = True) -> Source:
    if config.source == "builtin:python":
        files = _python_files()
        documents = Documents(
            [Shard(functools.partial(_python_documents, files), sum(s for _, s, *_ in stamps(files)))]
        )
        return Source(config, [config.source, sys.version_info[:3]], files, lambda *_: {"train": documents})
    if config.source.startswith("hf:"):
        name, _, subset = config.source.removeprefix("hf:").partition(":")
        return _dataset(name, subset, config, training)
    if is_saved(Path(config.source).expanduser()):
        return _dataset(config.source, "", config, training)

    files, left_out = data_files(config)
    splits = own_splits(files)
    pooled = training and "train" not in splits
    if pooled:  # There is nothing else to train on, so these files are what was meant.
        splits = {"train": files}
    left_out += sorted(set(files).difference(*splits.values()))
    if scored:
        left_out += [path for split in HELD_OUT for path in splits.get(split, []) if path.resolve() not in scored]
        splits = {"train": [path for path in splits["train"] if path.resolve() not in scored]}
        if not splits["train"]:
            raise SettingError(
                "data.held_out",
                f"{config.held_out} holds all the files of data.source, which leaves none to train on; "
                "name only some of them, or other text",
            )

    def open_files(*_: Any) -> dict[str, Documents]:
        read = functools.partial(_file_documents, config)
        return {split: Documents(file_shards(paths, read)) for split, paths in splits.items()}

    label = [[split, [file_kind(path) for path in paths]] for split, paths in splits.items()]
    files = [path for paths in splits.values() for path in paths]
    return Source(config, label, files, open_files, splits, left_out, pooled)


def _dataset(name: str, subset: str, config: DataConfig, training: bool) -> Source:
    folder = Path(name).expanduser()
    if folder.is_file() or (name.startswith((".", "/", "~")) and not folder.is_dir()):
        raise SettingError("data.source", f"there is no folder {folder.absolute()}; name a file without hf:")
    if not folder.is_dir():
        return Source(config, config.source, [], functools.partial(open_dataset, name, subset, config, training))
    files = files_under(folder)
    label = [subset, [path.relative_to(folder).as_posix() for path in files]]
    return Source(config, label, files, functools.partial(open_dataset, str(folder), subset, config, training))


def _file_documents(config: DataConfig, files: Iterable[Path], tally: Tally) -> Iterator[Document]:
    for path in files:
        yield from stream_documents(path, config, tally)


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
