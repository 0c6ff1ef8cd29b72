"""Diagnostics and interventions on a trained model. This file lists them, and imports no torch.

`bench.Bench(subject, Settings()).measure(name)` runs one. A new probe is a function from a `Bench` to a `Result`, and
an entry in `PROBES`.
"""

import os
import re
from dataclasses import dataclass
from typing import Literal

from lit_tidegsa.evaluate.options import Options
from lit_tidegsa.util.errors import SettingError, UserError, nearest
from lit_tidegsa.util.schema import bounded

USUAL_SPLIT, USUAL_REACH, USUAL_BATCH = "test", 4, 1


@dataclass(frozen=True)
class Settings(Options):
    """The flags of `tidegsa probe`. A non-default value is added to the key of each probe that reads it."""

    text: str | None = None
    """A file to read; by default the run's held-out text."""
    text_column: str | None = None
    """The column or JSON key with the text; by default text."""
    split: Literal["test", "val"] | None = None
    """Which of the run's held-out splits to read; by default test."""
    tokens: int | None = bounded(None, least=1)
    """Maximum tokens to read; by default the probe's own limit, or the whole text if it has none."""
    length: int | None = bounded(None, least=1)
    """Tokens per window; by default the training length."""
    reach: int | None = bounded(None, least=1)
    """The longest sequence to try, as a multiple of the window length; by default 4."""
    batch: int | None = bounded(None, least=1)
    """Sequences per batch; by default 1."""
    pairs: str | None = None
    """For separation: a CSV file with the columns template, first, second and perhaps group; by default the built-in
    pairs."""
    words: tuple[str, ...] = ()
    """For nearest: the tokens to look up; by default a few rare and common ones."""
    against: str | None = None
    """A second model to compare with. Each metric becomes the first model's value minus this one's."""

    def __post_init__(self) -> None:
        for name in ("text", "pairs", "against"):
            if isinstance(path := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(path))
        super().__post_init__()

    def check(self) -> None:
        if self.text and self.split:
            raise SettingError("split", "is for the run's own text; give either a split or a text")
        if self.text_column and not self.text:
            raise SettingError("text_column", "needs a text file to read the column from")


@dataclass(frozen=True)
class Probe:
    function: str
    """`file.function` in this package."""
    summary: str
    metrics: str
    """The metrics' names, separated by spaces. `{a,b}` stands for either, `#` for a number and `*` for a name."""
    reads: tuple[str, ...] = ()
    """The `Settings` that it depends on."""
    tokens: int | None = None
    """How many tokens it reads by default. None means the whole text."""

    def gives(self, metric: str) -> bool:
        """Whether some model could give a metric of this name."""
        pattern = self.metrics.translate(str.maketrans({"{": "(", ",": "|", "}": ")", " ": "|"}))
        return bool(re.fullmatch(pattern.replace("#", r"\d+").replace("*", "[^/]+"), metric))


_TEXT = ("text", "text_column", "split", "tokens", "length")
_CHANGE = "{loss,ppl,increase}"
_BY_BAND = "{,_rare,_common}"
_STAGE = "{,layer_#/}stage_#"

PROBES = {
    "deciles": Probe(
        "deciles.deciles",
        "loss by how often the target occurs in training",
        "loss{,_rare,_common,_unseen,_decile_#}",
        (*_TEXT, "against"),
    ),
    "routing": Probe(
        "routing.routing",
        "the weight of each TIDE bank and of the null bank, by layer and decile",
        f"{{,layer_#/,last/}}null{_BY_BAND} {{,layer_#/,last/}}{{bank_#,entropy}}",
        _TEXT,
    ),
    "removal": Probe(
        "interventions.removal",
        "loss with TIDE's memory removed from one layer at a time",
        f"{{intact,layer_#,all}}/{_CHANGE}",
        _TEXT,
        65_536,
    ),
    "identity": Probe(
        "interventions.identity",
        "loss when TIDE's memory is given wrong token ids",
        f"{{intact,random,previous,same_decile,rare_only,common_only}}/{_CHANGE}",
        _TEXT,
        65_536,
    ),
    "bits": Probe(
        "compression.bits",
        "perplexity against bytes, with TIDE's tables at 16, 8 and 4 bits",
        "{intact,bits_#}/{loss,ppl,increase,bytes}",
        _TEXT,
        65_536,
    ),
    "rank": Probe(
        "compression.rank",
        "perplexity against bytes, with TIDE's tables at reduced SVD rank",
        "{intact,cut_#}/{loss,ppl,increase,bytes}",
        _TEXT,
        65_536,
    ),
    "distance": Probe(
        "geometry.distance",
        "cosine distance between each bank and the input embedding, and among banks",
        f"{{,bank_#/}}distance{_BY_BAND} between_banks",
    ),
    "neighbours": Probe(
        "geometry.neighbours",
        "overlap of each bank's ten nearest neighbours with the input embedding's",
        f"{{,bank_#/}}jaccard{_BY_BAND}",
    ),
    "nearest": Probe(
        "geometry.nearest", "the ten nearest neighbours of a few tokens, in each table", "jaccard", ("words",)
    ),
    "separation": Probe(
        "separation.separation",
        "distance between the hidden states of confusable words, by layer",
        "*/{one_token,split}/{input,layer_#,last}/{raw,normalised}",
        ("pairs", "against"),
    ),
    "updates": Probe(
        "training.updates",
        "how many training steps touched each row, beside 1 − (1 − f)^(BT)",
        f"{{steps,expected}}{_BY_BAND} untouched",
    ),
    "gradients": Probe(
        "training.gradients",
        "gradient energy by bank and decile during training",
        f"{{input,banks,bank_#}}/energy{_BY_BAND} ratio{_BY_BAND}",
    ),
    "offload": Probe(
        "offload.offload",
        "decoding with TIDE's tables on disk behind a row cache",
        "{memory,cache_#}/{ms,p99_ms,lookup_ms,hit_rate,resident_bytes,disk_bytes,logit_error}",
        (*_TEXT, "batch"),
        256,
    ),
    "gates": Probe(
        "gates.gates",
        "distributions of the erase and write gates and of the decay",
        f"{_STAGE}/{{erase,write,decay}}",
        _TEXT,
        16_384,
    ),
    "half-life": Probe(
        "half_life.half_life",
        "for how many tokens a memory keeps what is written to it",
        f"{_STAGE}/{{decay_half_life,write_half_life,retained}}",
        _TEXT,
        16_384,
    ),
    "slots": Probe(
        "slots.slots",
        "how many of the slots are written and read",
        "{,layer_#/}{write,read}/{slots,per_token,directions,idle}",
        _TEXT,
        16_384,
    ),
    "states": Probe(
        "states.states",
        "the norm and rank of the recurrent states along a text",
        f"{_STAGE}/{{norm,growth,rank}}",
        (*_TEXT, "reach"),
        16_384,
    ),
    "position": Probe(
        "position.position",
        "loss by position, beyond the training length",
        "{loss,excess}_{#x,beyond}",
        (*_TEXT, "reach", "against"),
        131_072,
    ),
    "decoding": Probe(
        "speed.decoding",
        "decoding time and memory against length",
        "length_#/{ms,cache_bytes,prefill_ms}",
        ("length", "reach", "batch", "against"),
    ),
    "throughput": Probe(
        "speed.throughput",
        "training speed and activation memory against length",
        "length_#/{tokens_per_s,activation_bytes}",
        ("length", "reach", "batch", "against"),
    ),
}


def readers_of(setting: str) -> list[str]:
    """Returns the names of the probes that read a setting."""
    return [name for name, probe in PROBES.items() if setting in probe.reads]


def find_probe(name: str) -> Probe:
    if name not in PROBES:
        raise UserError(f"there is no probe {name!r}. {nearest(name, PROBES)}")
    return PROBES[name]
