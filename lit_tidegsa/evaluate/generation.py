"""Continuing prompts in batches: from the cache, or by full passes where a part's cache is wrong."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_tidegsa.data.tokenizer import Tokenizer
from lit_tidegsa.nn.cache import Cache
from lit_tidegsa.nn.decoder import Decoder
from lit_tidegsa.nn.draws import named_generator
from lit_tidegsa.nn.parts.checks.models import cache_fault_of
from lit_tidegsa.nn.parts.checks.parts import CheckedPart
from lit_tidegsa.nn.parts.checks.specimen import naming_failures
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.progress import bar

PREFILL = 512
"""Prompt tokens per forward pass. The limit keeps a recurrent model's memory from growing with the prompt's length."""

Stop = Callable[[int, list[int]], bool]
"""Given a prompt's index and its new ids so far, whether it is finished."""


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen: the likeliest at temperature 0. `top_k` applies before `top_p`."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"temperature: expected a number from 0 up, got {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top-p: expected a number above 0 and at most 1, got {self.top_p}")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top-k: expected a whole number from 1 up, got {self.top_k}")

    def generator(self, index: int) -> torch.Generator:
        """Returns the random generator for one prompt, so that its text does not depend on the others in its batch."""
        return named_generator(f"{self.seed}/{index}")

    def choose(self, logits: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        """Picks each row's next token: logits [B, vocab] to ids [B]."""
        if self.temperature == 0:
            return logits.argmax(-1)
        logits, order = logits.double().sort(descending=True, stable=True)
        chances = ((logits - logits[:, :1])[:, : self.top_k] / self.temperature).softmax(-1)
        if self.top_p < 1:
            chances = chances * (chances.cumsum(-1) - chances < self.top_p)
        sums = chances.cumsum(-1)
        draws = torch.cat([torch.rand(1, dtype=torch.float64, generator=one) for one in generators]).to(sums.device)
        return order.gather(1, torch.searchsorted(sums, draws[:, None] * sums[:, -1:]))[:, 0]


def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    *,
    tokenizer: Tokenizer | None = None,
    end_ids: Collection[int] = (),
    stop: Stop | None = None,
    sampling: Sampling | None = None,
    batch_size: int = 16,
) -> list[list[int]]:
    """Generates a continuation of each prompt, and returns the new ids in the prompts' order. Greedy by default.

    With a tokenizer, only ids that it knows are emitted, and its end-of-text token finishes a row, as any of
    `end_ids` does. The id that finishes a row, in that way or through `stop`, is the last in its list.
    """
    rows = [[int(token) for token in prompt] for prompt in prompts]
    known = model.arch.vocab_size or 0
    for index, row in enumerate(rows):
        if not row or not 0 <= min(row) <= max(row) < known:
            raise UserError(f"prompt {index}: needs at least one token, and only ids from 0 to {known - 1}")
    if batch_size < 1 or max_new_tokens < 0:
        raise UserError("batch_size must be at least 1, and max_new_tokens at least 0")
    sampling, ends = sampling or Sampling(), {*end_ids, *([tokenizer.end_of_text] if tokenizer else [])}
    new: list[list[int]] = [[] for _ in rows]
    # Prompts of similar length share a batch. The longest go first, so that an out-of-memory error comes early.
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index])) if max_new_tokens else []
    # The last generated token is never fed to the model, hence the - 1.
    fault = cache_fault_of(model, len(rows[order[0]]) + max_new_tokens - 1) if order else None
    # The model learns of padding only through the cache, so with a faulty cache a batch holds prompts of one length.
    groups = [list(group) for _, group in itertools.groupby(order, lambda index: fault and len(rows[index]))]
    batches = [group[start : start + batch_size] for group in groups for start in range(0, len(group), batch_size)]
    done, uncached = 0, None if fault is None or fault.only_padded else fault.part
    with torch.inference_mode(), bar("Generating", len(order) * max_new_tokens) as show:
        for batch in batches:
            generators, going = [sampling.generator(index) for index in batch], set(batch)
            decoding = _Decoding(model, [rows[index] for index in batch], uncached)
            while going:
                logits = decoding.advance()[:, : tokenizer.used_size if tokenizer else None]
                decoding.pending = sampling.choose(logits, generators)[:, None]
                for index, token in zip(batch, decoding.pending[:, 0].tolist(), strict=True):
                    if index in going:
                        new[index].append(token)
                        if (stop and stop(index, new[index])) or token in ends or len(new[index]) == max_new_tokens:
                            going.remove(index)
                show(done * max_new_tokens + len(batch) * max(len(new[index]) for index in batch))
            done += len(batch)
    return new


class _Decoding:
    """A batch being decoded: left-padded rows, their cache, and the pending ids [B, T] that the model has not read."""

    def __init__(self, model: Decoder, rows: list[list[int]], uncached: CheckedPart | None) -> None:
        """`uncached` is a part whose cache is wrong, if there is one."""
        device, longest = model.norm.weight.device, max(map(len, rows))
        padding = [longest - len(row) for row in rows]
        self.model, self.uncached = model, uncached
        self.cache = Cache(torch.tensor(padding, device=device) if any(padding) else None)
        self.read = torch.empty(len(rows), 0, dtype=torch.long, device=device)
        """Without a cache, the ids that each pass reads again."""
        self.pending = torch.tensor(
            [row[:1] * gap + row for gap, row in zip(padding, rows, strict=True)], device=device
        )

    def advance(self) -> Tensor:
        """Feeds the pending ids to the model, and returns the next token's logits, [B, vocab]."""
        if self.uncached:
            self.read = torch.cat([self.read, self.pending], dim=1)
            with naming_failures(self.uncached, f"in a full pass over {self.read.shape[1]:,} tokens"):
                last = self.model.hidden(self.read)[:, -1]
        else:
            for ids in self.pending.split(PREFILL, dim=1):
                last = self.model.hidden(ids, self.cache)[:, -1]
        logits = self.model.logits(last)
        if not logits.isfinite().all():
            raise UserError("the model's logits are not finite. Its training diverged, or it needs a wider --dtype")
        return logits
