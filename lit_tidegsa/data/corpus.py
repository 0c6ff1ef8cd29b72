"""A tokenised corpus on disk.

A folder holds `train.bin`, `val.bin` and `test.bin` (little-endian ids), `counts.npy`, `corpus.json`,
`tokenizer.json` unless the tokens are bytes, and a `checksum` of them all. A recall task has no `train.bin`, since its
training examples are drawn as they are needed; its other two hold each example's inputs and then its answers. A split
that comes from a user's token files has no file here either, and `corpus.json` says where its ids lie.

`held_out.facts` holds what was measured of the held-out text. It has a checksum of its own, so that it can be added to
a folder that other processes are reading.
"""

import dataclasses
import functools
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.recall import tasks
from lit_tidegsa.data.spans import JoinedIds, Span
from lit_tidegsa.data.splits import HELD_OUT, SPLITS
from lit_tidegsa.data.tokenizer import Tokenizer, id_type
from lit_tidegsa.util.files import digest, replacing

ORIGIN = "origin.json"
_FACTS, _FACTS_FORMAT = "held_out.facts", 1
"""The format goes up whenever the same tokens would give other facts. They are then measured again."""
_CHECKED_BLOCKS, _BLOCK_BYTES = 64, 2**20


@dataclass(frozen=True)
class TokenFiles:
    """The tokens of a corpus."""

    folder: Path
    fingerprint: str
    """A hash of the tokens in each split, and of nothing else."""
    documents: int
    """The number of documents in all splits. One whose end a cap or the budget cut off is not counted."""
    tokens: dict[str, int]
    """The number of tokens in each split. For a task, it is the number of answers in each held-out split."""
    text_bytes: dict[str, int]
    """The UTF-8 length of the held-out splits. It is 0 where that is not known, and there is then no bpb."""
    skipped_rows: int
    vocab_size: int
    end_of_text: int
    tokenizer_fingerprint: str
    spans: dict[str, list[Span]] = field(default_factory=dict, kw_only=True)
    """Where the ids lie, for each split that stays in a user's token files."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Opens a corpus folder. Raises OSError or ValueError if it is incomplete or damaged."""
        if (folder / "checksum").read_bytes() != _checksum(folder):
            raise ValueError("its files have changed since they were written")
        facts = json.loads((folder / "corpus.json").read_bytes())
        stored = facts.pop("spans", {})
        spans = {split: [Span(*span[:-1], tuple(span[-1])) for span in stored[split]] for split in stored}  # type: ignore[call-arg]
        if not all(span.is_unchanged() for split in spans.values() for span in split):
            raise ValueError("its token files have changed")
        return cls(folder, **facts, spans=spans)

    def spans_of(self, split: str) -> list[Span]:
        own = Span(str(self.folder / f"{split}.bin"), 0, id_type(self.vocab_size).str, self.tokens[split])
        return self.spans.get(split, [own])

    def ids(self, split: str) -> Any:
        """A split's ids, as an array. Training tokens that lie in a user's files can only be sliced."""
        if split not in self.spans:
            return np.memmap(self.folder / f"{split}.bin", id_type(self.vocab_size), mode="r")
        joined = JoinedIds(self.spans[split])
        return joined if split == "train" else joined[:].astype(id_type(self.vocab_size))

    @functools.cached_property
    def origin(self) -> dict[str, Any]:
        """What was noted of the source while it was read. The first release noted nothing."""
        try:
            return json.loads((self.folder / ORIGIN).read_bytes())
        except (OSError, ValueError):
            return {}

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """How often each id occurs in the training split."""
        return np.load(self.folder / "counts.npy")

    @property
    def tokenizer_definition(self) -> str | None:
        path = self.folder / "tokenizer.json"
        return path.read_text(encoding="utf-8") if path.exists() else None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer that made the corpus. A recall task has none."""
        return Tokenizer(self.tokenizer_definition, self.end_of_text, self.vocab_size)


@dataclass(frozen=True)
class Corpus(TokenFiles):
    """The tokens, and the facts that decide what their held-out scores can be compared with."""

    held_out_text: dict[str, str]
    """For "val" and "test", a digest of the text, whatever the tokenizer. For a task, it is of the examples."""
    lossy: bool
    """Whether the tokens fail to spell the held-out text, so that bpb cannot be compared with another tokenizer's."""
    overlap: dict[str, float]
    """For "val" and "test", the share of the text that is also in the training tokens."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls.noted(TokenFiles.open(folder))

    @classmethod
    def noted(cls, files: TokenFiles) -> Self:
        """Reads the facts stored beside the tokens. Raises OSError or ValueError if they are missing or damaged."""
        checksum, _, text = (files.folder / _FACTS).read_text(encoding="utf-8").partition("\n")
        if checksum != digest([_FACTS_FORMAT, files.fingerprint, text]):
            raise ValueError(f"{_FACTS} has changed since it was written")
        return cls(**dataclasses.asdict(files), **json.loads(text))

    def note(self) -> None:
        """Writes the facts beside the tokens. One writer at a time."""
        text = json.dumps({"held_out_text": self.held_out_text, "lossy": self.lossy, "overlap": self.overlap})
        with replacing(self.folder / _FACTS) as file:
            file.write(f"{digest([_FACTS_FORMAT, self.fingerprint, text])}\n{text}".encode())


def write_task(config: DataConfig, folder: Path) -> TokenFiles:
    """Writes a recall task's held-out examples. A task has no counts or text, so no deciles or bits per byte."""
    shapes, examples, hashed = config.shapes, config.task.examples, hashlib.sha256()
    layout, answers = shapes[0], dict.fromkeys(HELD_OUT, 0)
    for split in answers:
        with replacing(folder / f"{split}.bin") as file:
            for index in range(examples):
                shape = shapes[index % len(shapes)]
                drawn = tasks.example(shape, split, str(index))
                ids = np.append(drawn.inputs, drawn.answers[0]).astype(id_type(layout.vocab_size))
                answers[split] += shape.queries
                hashed.update(ids.data)
                file.write(ids.data)
    corpus = TokenFiles(
        folder=folder,
        fingerprint=digest([config.corpus_settings(), hashed.hexdigest()]),
        documents=2 * examples,
        tokens=answers,
        text_bytes=dict.fromkeys(answers, 0),
        skipped_rows=0,
        vocab_size=layout.vocab_size,
        end_of_text=tasks.BLANK,
        tokenizer_fingerprint=digest([layout.keys, layout.values, layout.noise]),
    )
    seal(corpus, np.zeros(layout.vocab_size, np.int64))
    return corpus


def seal(corpus: TokenFiles, counts: np.ndarray) -> None:
    with replacing(corpus.folder / "counts.npy") as file:
        np.save(file, counts)
    with replacing(corpus.folder / "corpus.json") as file:
        facts = {key: value for key, value in dataclasses.asdict(corpus).items() if key != "folder"}
        file.write(json.dumps(facts, indent=1).encode())
    with replacing(corpus.folder / "checksum") as file:
        file.write(_checksum(corpus.folder))


def _checksum(folder: Path) -> bytes:
    """Hashes every file's length and content. A large file is sampled, so that opening a corpus stays quick."""
    hashed = hashlib.sha256()
    for name in (*(f"{split}.bin" for split in SPLITS), "counts.npy", "corpus.json", "tokenizer.json"):
        if (path := folder / name).exists():
            size = path.stat().st_size
            hashed.update(f"{name} {size}".encode())
            with path.open("rb") as file:
                for offset in range(0, size, max(_BLOCK_BYTES, -(-size // _CHECKED_BLOCKS))):
                    file.seek(offset)
                    hashed.update(file.read(_BLOCK_BYTES))
    return hashed.hexdigest().encode()
