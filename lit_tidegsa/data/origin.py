"""Says which files went to which split of a corpus, whether it was just made or found in the cache."""

from typing import NamedTuple

from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.corpus import TokenFiles
from lit_tidegsa.data.sources import Source, find_held_out, find_source
from lit_tidegsa.data.splits import HELD_OUT, SPLITS, split_to_halve


class CorpusOrigin(NamedTuple):
    files: dict[str, list[str]]
    """The files of each split. With a budget or a cap, the last of them may not have been reached."""
    taken_from_training: list[str]
    """The splits that have no files of their own."""
    left_out: list[str]
    revisions: dict[str, str]
    """The commit at which each data set on the hub was read."""
    mended_rows: int


def origin_of(corpus: TokenFiles, config: DataConfig) -> CorpusOrigin:
    """Local files are listed anew, since they may have moved. A data set's are those noted when it was read."""
    if config.task_name:
        return CorpusOrigin({}, [], [], {}, 0)

    def own(source: Source, key: str) -> dict[str, list[str]]:
        splits = source.splits or corpus.origin.get(key) or {"train": []}
        return {split: list(map(str, paths)) or [source.config.source] for split, paths in splits.items()}

    source, held_out = find_source(config), find_held_out(config)
    files, left_out = own(source, "source"), source.left_out
    if held_out:
        shared = own(held_out, "held_out")
        files |= {split: shared[split_to_halve(shared) or split] for split in HELD_OUT}
        left_out = left_out + held_out.left_out
    return CorpusOrigin(
        files={split: files.get(split, []) for split in SPLITS},
        taken_from_training=[split for split in HELD_OUT if split not in files],
        left_out=list(map(str, left_out)),
        revisions=corpus.origin.get("revisions", {}),
        mended_rows=corpus.origin.get("mended_rows", 0),
    )
