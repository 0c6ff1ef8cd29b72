"""What a metric's name tells: which way is better, and between which runs it can be compared."""

import re
from typing import Literal

from lit_tidegsa.train import scores

Direction = Literal["minimize", "maximize"]

MEASURED = ("eval/", "probe/")
"""The prefixes of the metrics that a measurement logs."""
COSTS = ("train/seconds", "train/flops", "train/mfu", "train/tokens", "train/tokens_per_second")
"""The metrics of how a run went, which do not depend on what it learnt or on any text."""
LOGGED = (
    *(f"{split}/{name}" for split in ("val", "test") for name in scores.NAMES),
    *(f"train/{name}" for name in ("loss", "loss_max", "lr", "grad_norm")),
    *COSTS,
)
"""The metrics that a run logs with no callback of the user's."""

_LOWER = r"(loss|excess)(_.*)?|ppl|bpb|increase|stale|(.*_)?(perplexity|ms|bytes)|bits_per_byte"
_HIGHER = r"accuracy(\..*)?|mfu|tokens_per_s(econd)?|hit_rate"
_LOWER_SCORES = r"(.*_)?(loss|nll|error|seconds|flops)"
_HIGHER_SCORES = r"(.*_)?(acc|accuracy)|acc_norm|exact_match|em|f1"


def known_direction(metric: str) -> Direction | None:
    """Returns which way is better, judging by the metric's name.

    It returns None for a metric that may have no better direction, such as a gate's mean.
    """
    name, is_probe = metric.rpartition("/")[2], metric.startswith("probe/")
    if re.fullmatch(_HIGHER, name) or (not is_probe and re.fullmatch(_HIGHER_SCORES, name)):
        return "maximize"
    if re.fullmatch(_LOWER, name) or (not is_probe and re.fullmatch(_LOWER_SCORES, name)):
        return "minimize"
    is_score = name in ("contains", "score", "mean") or name.isdecimal()  # RULER names its scores by length.
    return "maximize" if metric.startswith("eval/") and is_score else None


def depends_on_tokenizer(metric: str) -> bool:
    """Whether the metric is counted per token, so that shorter tokens improve it without any real gain."""
    if metric.startswith("eval/") and not metric.startswith("eval/text/"):
        return metric.rpartition("/")[2].partition(".")[0] == "loss"  # A benchmark scores items, words or bytes.
    return not (is_per_byte(metric) or metric in ("train/seconds", "train/flops", "train/mfu"))


def is_timed(metric: str) -> bool:
    """Whether the metric is a timing, which other work on the machine can change."""
    return bool(re.fullmatch(r"seconds|mfu|tokens_per_s(econd)?|(.*_)?ms", metric.rpartition("/")[2]))


def is_per_byte(metric: str) -> bool:
    return metric.rpartition("/")[2] in ("bpb", "bits_per_byte", "byte_perplexity", "word_perplexity")


def depends_on_training_text(metric: str) -> bool:
    """Whether the metric is taken on the training text, or on tokens that are grouped by their frequency in it."""
    by_frequency = re.fullmatch(r"loss_(rare|common|unseen|decile_\d)", metric.rpartition("/")[2])
    return bool(by_frequency) or metric.startswith("train/loss")
