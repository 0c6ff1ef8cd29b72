"""The settings under `data`."""

from dataclasses import dataclass
from typing import Any, Literal

from lit_tidegsa.errors import SettingError
from lit_tidegsa.schema import Section, bounded

HF_TOKEN_BUDGET = 100_000_000
BYTE_IDS = 257


@dataclass(frozen=True)
class DataConfig(Section):
    """The text, its tokens and the batches."""

    source: str = "builtin:python"
    """A file, folder or glob; hf:NAME[:CONFIG]; or builtin:python, the running Python's library and docs."""
    tokenizer: str = "bpe:4096"
    """bpe:N, trained on the training split; bytes; a tokenizer.json; or a Hugging Face model name."""
    seq_len: int = bounded(256, least=1)
    """Tokens a sequence."""
    batch_size: int = bounded(16, least=1)
    """Sequences an optimiser step, over all ranks."""
    micro_batch_size: int | None = bounded(None, least=1)
    """The most sequences in one forward pass; by default a rank's whole share of the batch."""
    text_column: str = "text"
    """The column or JSON key that holds the text."""
    text_unit: Literal["file", "paragraph", "line"] = "file"
    """What counts as one document in a plain-text file."""
    max_tokens: int | None = bounded(None, least=1)
    """Stop reading at this many training tokens. By default files are read whole, and an hf: source to 100M."""
    max_eval_bytes: int = bounded(4_000_000, least=1)
    """The cap on the text of the validation split, and on that of the test split."""

    def check(self) -> None:
        for key in ("source", "tokenizer", "text_column"):
            if not getattr(self, key).strip():
                raise SettingError(key, "is empty")
        if self.source.startswith(("builtin:", "task:")) and self.source != "builtin:python":
            raise SettingError("source", f"there is no {self.source}; the one built-in source is builtin:python")
        if self.source.startswith("hf:") and not self.source.split(":")[1].strip():
            raise SettingError("source", "hf: needs the name of a data set, as in hf:NAME or hf:NAME:CONFIG")
        size = self.tokenizer.removeprefix("bpe:")
        if self.tokenizer.startswith("bpe:") and not (size.isdecimal() and BYTE_IDS <= int(size) <= 2**24):
            raise SettingError("tokenizer", f"bpe:N needs a whole number from {BYTE_IDS} to {2**24}, got {size!r}")

    @property
    def token_budget(self) -> int | None:
        return self.max_tokens or (HF_TOKEN_BUDGET if self.source.startswith("hf:") else None)

    def corpus_settings(self) -> dict[str, Any]:
        """The settings that decide the tokens, as opposed to how they are batched."""
        return {key: getattr(self, key) for key in CORPUS_KEYS} | {"max_tokens": self.token_budget}


CORPUS_KEYS = ("source", "tokenizer", "text_column", "text_unit", "max_tokens", "max_eval_bytes")
