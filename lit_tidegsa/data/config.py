"""The settings under `data`."""

import statistics
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from lit_tidegsa.data.recall.config import READS, Shape, TaskConfig
from lit_tidegsa.util.errors import SettingError, nearest
from lit_tidegsa.util.schema import Section, bounded

HF_TOKEN_BUDGET = 100_000_000
BYTE_IDS = 257
MAX_STEP_TOKENS = 2**28
MAX_TASK_TOKENS = 2**30


@dataclass(frozen=True)
class DataConfig(Section):
    """The text, its tokens and the batches."""

    source: str = "builtin:python"
    """A file, folder or glob, of text or tokens; hf:NAME[@REVISION][:CONFIG]; builtin:python; or task:NAME."""
    tokenizer: str = "bpe:4096"
    """bpe:N, trained on the training split; bytes; a tokenizer.json; or a Hugging Face model name."""
    seq_len: int = bounded(256, least=1, most=2**24)
    """Tokens per sequence."""
    batch_size: int = bounded(16, least=1, most=2**20)
    """Sequences per optimiser step, summed over all devices."""
    micro_batch_size: int | None = bounded(None, least=1)
    """Maximum sequences per forward pass; by default a device's whole share of the batch."""
    text_column: str = "text"
    """The column or JSON key that holds the text."""
    text_unit: Literal["file", "paragraph", "line", "article"] = "file"
    """What counts as one document in a plain-text file. article also joins WikiText's rows into articles."""
    max_tokens: int | None = bounded(None, least=1)
    """Stop reading at this many training tokens. By default files are read whole, and an hf: source to 100M."""
    max_eval_bytes: int = bounded(4_000_000, least=1)
    """Maximum bytes of text in the validation split, and likewise in the test split."""
    held_out: str | None = None
    """A source for validation and test, which arms with different training data can share. By default, `source`."""
    allow_overlap: bool = False
    """Accept held-out text of which over 20% is also in the training text."""
    file_format: Literal["text", "json", "csv", "parquet"] | None = None
    """How to read the files of `source` and `held_out`, whatever their extension."""
    token_type: Literal["uint16", "uint32"] | None = None
    """The width of the ids in token files that do not state it. By default, the narrowest that fits the tokenizer."""
    task: TaskConfig = field(default_factory=TaskConfig)

    def rank_batch(self, ranks: int) -> int:
        """Returns the sequences per step of the rank that has the most."""
        return -(-self.batch_size // ranks)

    def micro_batch(self, ranks: int) -> int:
        """Returns the most sequences that any rank has in one forward pass."""
        return min(self.micro_batch_size or self.batch_size, self.rank_batch(ranks))

    def check(self) -> None:
        for key in ("source", "tokenizer", "text_column", "held_out"):
            if (value := getattr(self, key)) is not None and not value.strip():
                raise SettingError(key, "is empty")
        if self.batch_size * self.seq_len > MAX_STEP_TOKENS:
            raise SettingError(
                "batch_size", f"times seq_len is more than {MAX_STEP_TOKENS:,} tokens per step; lower one of them"
            )
        for key, name in {"source": self.source, "held_out": self.held_out or ""}.items():
            if name.startswith("builtin:") and name != "builtin:python":
                raise SettingError(key, f"there is no {name}; the one built-in source is builtin:python")
            if name.startswith("hf:") and not name.split(":")[1].partition("@")[0].strip():
                raise SettingError(key, "hf: needs the name of a data set, as in hf:NAME or hf:NAME:CONFIG")
        if self.held_out and (self.task_name or self.held_out.startswith("task:")):
            raise SettingError("held_out", "is only for text, since a task draws its own held-out examples; remove it")
        if self.task_name is not None:
            if self.task_name not in READS:
                raise SettingError(
                    "source", f"there is no {self.source}. {nearest(self.source, (f'task:{name}' for name in READS))}"
                )
            if self.task.examples * self.seq_len > MAX_TASK_TOKENS:
                raise SettingError(
                    "task.examples", f"times seq_len is more than {MAX_TASK_TOKENS:,} tokens per split; lower it"
                )
            if self.task.examples < len(self.shapes):
                raise SettingError("task.examples", "is too few to hold each entry of pairs; raise it")
        size = self.tokenizer.removeprefix("bpe:")
        if self.tokenizer.startswith("bpe:") and not (size.isdecimal() and BYTE_IDS <= float(size) <= 2**24):
            raise SettingError("tokenizer", f"bpe:N needs a whole number from {BYTE_IDS} to {2**24}, got {size!r}")

    @property
    def token_budget(self) -> int | None:
        return self.max_tokens or (HF_TOKEN_BUDGET if self.source.startswith("hf:") else None)

    @property
    def task_name(self) -> str | None:
        """The name of the recall task, or None if the source is text."""
        return self.source.removeprefix("task:") if self.source.startswith("task:") else None

    @property
    def shapes(self) -> list[Shape]:
        """The shapes that a task's examples cycle through, one for each entry of `task.pairs`."""
        return self.task.shapes(self.task_name, self.seq_len) if self.task_name else []

    @property
    def chance(self) -> float | None:
        """The accuracy on a task's held-out answers without the skill that it tests. None if the source is text."""
        shapes = self.shapes
        weights = [shape.queries * len(range(n, self.task.examples, len(shapes))) for n, shape in enumerate(shapes)]
        return statistics.fmean([shape.chance for shape in shapes], weights) if shapes else None

    @property
    def unread(self) -> list[str]:
        """The keys that have no effect with this source."""
        read = [f"task.{key}" for key in READS[self.task_name]] if self.task_name else _TEXT_KEYS
        return [key for key in CORPUS_KEYS if key not in ("source", *read)]

    def corpus_settings(self) -> dict[str, Any]:
        """The settings that decide the tokens, as opposed to how they are batched."""
        if self.task_name:
            return {"shapes": list(map(asdict, self.shapes)), "examples": self.task.examples}
        settings = {key: getattr(self, key) for key in _TEXT_KEYS} | {"max_tokens": self.token_budget}
        # Stored studies are found by these settings, so a key that the first release lacked is named only if it is set.
        return {key: value for key, value in settings.items() if value is not None or key not in _LATER_KEYS}


_LATER_KEYS = ("held_out", "file_format", "token_type")
_TEXT_KEYS = ("source", "tokenizer", "text_column", "text_unit", "max_tokens", "max_eval_bytes", *_LATER_KEYS)
CORPUS_KEYS = (*_TEXT_KEYS, *(f"task.{key}" for key in TaskConfig.types()))
