"""The options of the commands that take a trained model. This file imports no torch.

Each field is a flag, and its docstring is the flag's help. The fields of `EvalOptions` and of `probes.Settings` are
also the keys of a study's `measure` blocks.
"""

from dataclasses import dataclass
from typing import Any, Literal

from lit_tidegsa.util.schema import Section, bounded

DType = Literal["float32", "bfloat16", "float16", "float64"]

EVAL_READS = {
    "test": ("context",),
    "text": ("text_column", "text_unit", "max_bytes", "context"),
    "recall": ("limit", "lengths", "pairs"),
    "ruler": ("limit", "context", "lengths"),
    "benchmark": ("limit", "shots", "context"),
}
"""The options that each kind of evaluation reads, apart from `batch_tokens`, which they all read."""


@dataclass(frozen=True)
class Options(Section):
    """Options in which None, or an empty list, means that the user did not give one."""

    @property
    def given(self) -> dict[str, Any]:
        """The options that the user gave, as plain data."""
        return {name: value for name, value in self.to_dict().items() if value not in (None, [])}


@dataclass(frozen=True)
class ModelOptions(Section):
    """Which model to open, and how."""

    model: str
    """A checkpoint, an MLflow run id, an export, a Hugging Face Llama or Qwen3, or an FLA GSA or GSA2 folder."""
    trust_code: bool = False
    """Let the model import the parts that it names, which runs their code."""
    device: str = "auto"
    """cpu, cuda, cuda:N, or auto for a GPU if there is one."""
    dtype: DType = "float32"
    """The type to convert the weights to."""
    tokenizer: str | None = None
    """For a model that has no tokenizer: bytes, a tokenizer.json or a Hugging Face name."""


@dataclass(frozen=True)
class EvalOptions(Options):
    """What `evaluate` measures. With no text and no task, it scores the model's own test split."""

    text: tuple[str, ...] = ()
    """Give the loss, perplexity and bits per byte of each file, folder, glob or hf:NAME[:CONFIG]."""
    tasks: tuple[str, ...] = ()
    """Recall tasks, suites, lm-eval's tasks, a task's YAML file, or TASK=FILE to read its rows from a local copy."""
    text_column: str | None = None
    """The column or JSON key with the text; by default text."""
    text_unit: Literal["file", "paragraph", "line", "article"] | None = None
    """What counts as one document in a plain-text file; by default file. article joins WikiText's lines."""
    max_bytes: int | None = bounded(None, least=1)
    """Score only the first N bytes of each text; by default all."""
    limit: int | None = bounded(None, least=1)
    """Items to score per task, length and number of pairs. By default it is all of them for lm-eval's tasks, and 100
    for a recall task, or 200 if the model was trained on one."""
    shots: int | None = bounded(None, least=0)
    """Few-shot examples before each item of an lm-eval task; by default the task's own number, usually 0."""
    context: int | None = bounded(None, least=1)
    """Maximum tokens read at once; by default the training length, unless the task's suite has its own."""
    lengths: tuple[int, ...] = bounded((), least=1)
    """Tokens per sequence in RULER and the recall tasks; for the latter, the default follows the training length."""
    pairs: tuple[int, ...] = bounded((), least=1)
    """The numbers of key-value pairs in the recall tasks; by default 2 4 8 16, or as in the model's training."""
    batch_tokens: int | None = bounded(None, least=1)
    """Tokens per forward pass; by default 4096. Fewer tokens take less memory."""
