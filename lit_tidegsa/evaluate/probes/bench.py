"""The `Bench` that a probe receives, which also turns the probe's result into a finding."""

import copy
import importlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from lit_tidegsa.data.tokenizer import Tokenizer
from lit_tidegsa.evaluate.finding import Finding, NotApplicable, varied
from lit_tidegsa.evaluate.probes import USUAL_BATCH, USUAL_REACH, USUAL_SPLIT, Probe, Settings, find_probe
from lit_tidegsa.evaluate.probes.comparison import compared
from lit_tidegsa.evaluate.probes.result import Result
from lit_tidegsa.evaluate.probes.text import ProbeText, Sample
from lit_tidegsa.evaluate.subject import Subject
from lit_tidegsa.nn.decoder import Block
from lit_tidegsa.nn.loss import score
from lit_tidegsa.nn.memories.tide import Banks, Injection
from lit_tidegsa.nn.parts.checks.models import cache_fault_of, require_causal_model
from lit_tidegsa.train.scores import frequency_groups
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.files import digest
from lit_tidegsa.util.progress import tracked

T = TypeVar("T")

_TOKENS_PER_PASS = 4096


class Bench:
    """One model and one choice of settings. `other` is the model that `settings.against` names."""

    def __init__(self, subject: Subject, settings: Settings | None = None, other: Subject | None = None) -> None:
        self.subject, self.model, self.other = subject, subject.model, other
        self.settings = settings or Settings()
        if self.settings.against and other is None:
            raise UserError(f"against: open {self.settings.against} too, and pass it to Bench as `other`")
        self.length = self.settings.length or subject.context
        self.reach, self.batch = self.settings.reach or USUAL_REACH, self.settings.batch or USUAL_BATCH
        self.text = ProbeText(subject, self.settings)
        self.tokens = self.settings.tokens
        self._name = ""
        self._sample: Sample | None = None

    def measure(self, name: str) -> Finding:
        """Runs the named probe. Raises `NotApplicable` if the model lacks the part that the probe examines."""
        probe = find_probe(name)
        self.tokens, self._name, self._sample = self.settings.tokens or probe.tokens, name, None
        result = self._run(probe)
        other = self.other if "against" in probe.reads else None
        if other is not None:
            result = compared(result, self._twin(other)._run(probe), self.subject.name, other.name)
        sample = cast(Sample | None, self._sample)
        inputs = [result.inputs, sample and sample.digest]
        if other is not None:
            inputs.append([float(tensor.sum(dtype=torch.float64)) for tensor in other.model.parameters()])
        caption = f"{result.caption} {sample.description}" if sample else result.caption
        key = varied(f"probe/{name}", **self._departures(probe))
        return Finding(key, result.metrics, result.rows, result.draw, caption, digest(inputs))

    def sample(self, length: int | None = None, whole: bool = False) -> Sample:
        """Returns the text that the probe reads, in windows. `whole` leaves out a last window that is not full."""
        self._sample = self.text.sample(length or self.length, self.tokens, whole)
        require_causal_model(self.model, self._sample.inputs.shape[1])
        return self._sample

    def require_cache(self, length: int) -> None:
        """Refuses the probe if the model's cache is wrong at this length.

        A fault that needs padding is ignored, since no probe pads its rows.
        """
        if (fault := cache_fault_of(self.model, length)) and not fault.only_padded:
            raise NotApplicable(f"{fault.problem}. Correct its use of the cache")

    def tracked(self, items: Collection[T]) -> Iterator[T]:
        """Iterate with a progress bar under the probe's name."""
        return tracked(items, self._name)

    def passes(self, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yield a few rows of each tensor at a time, on the model's device."""
        rows = max(1, _TOKENS_PER_PASS // tensors[0].shape[1])
        for start in self.tracked(range(0, len(tensors[0]), rows)):
            yield tuple(tensor[start : start + rows].to(self.subject.device) for tensor in tensors)

    def nats(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Returns each target's loss in nats, [windows, T], with 0 where no target is scored."""
        return torch.cat([score(self.model, *part)[0].cpu().double() for part in self.passes(inputs, targets)])

    @property
    def counts(self) -> Tensor | None:
        """How often each of the model's ids occurs in training. None for a recall task or a model from elsewhere."""
        counts = self.subject.token_counts
        if counts is None or not counts.any():
            return None
        return torch.nn.functional.pad(counts.cpu(), (0, self.vocab_size - len(counts)))

    def groups(self) -> Tensor:
        """Returns each id's frequency decile, or `UNSEEN`."""
        if (counts := self.counts) is None:
            raise NotApplicable("the model has no counts of its training text, from which the deciles come")
        return frequency_groups(counts)

    @property
    def vocab_size(self) -> int:
        return len(self.model.embedding.weight)

    @property
    def known(self) -> Tensor:
        """A mask of the ids that the model knows: those seen in training or, without counts, those of the tokenizer."""
        counts, tokenizer = self.counts, self.subject.stored_tokenizer
        if counts is not None:
            return counts > 0
        return torch.arange(self.vocab_size) < (tokenizer.used_size if tokenizer else self.vocab_size)

    @property
    def tokenizer(self) -> Tokenizer:
        try:
            return self.subject.tokenizer
        except UserError as error:
            raise NotApplicable(str(error)) from None

    def banks(self, with_tables: bool = False) -> Banks:
        if self.model.banks is None:
            raise NotApplicable("the model has no TIDE banks")
        if with_tables and not self.model.banks.tables:
            raise NotApplicable("the model's banks read the input embedding, and have no tables of their own")
        return self.model.banks

    def injections(self) -> dict[int, Injection]:
        """Returns the modules that add TIDE's memory, by the index of their layer."""
        self.banks()
        found = {index: cast(Block, layer).tide for index, layer in enumerate(self.model.layers)}
        return {index: injection for index, injection in found.items() if injection is not None}

    def _run(self, probe: Probe) -> Result:
        file, function = probe.function.split(".")
        training = self.model.training
        try:
            self.model.eval()
            with torch.no_grad():
                return getattr(importlib.import_module(f"{__package__}.{file}"), function)(self)
        finally:
            self.model.train(training)

    def _twin(self, other: Subject) -> "Bench":
        """Returns a bench for the other model, with this one's text, lengths and deciles."""
        ours, theirs = (one.stored_tokenizer and one.stored_tokenizer.fingerprint for one in (self.subject, other))
        if ours != theirs or (ours is None and len(other.model.embedding.weight) != self.vocab_size):
            raise UserError(f"--against: {other.name} has another tokenizer, so its tokens cannot be compared")
        twin = copy.copy(self)
        twin.model = other.model
        return twin

    def _departures(self, probe: Probe) -> dict[str, Any]:
        """Returns the non-default settings that the probe reads, in the form that they take in its key."""
        settings = self.settings
        usual: dict[str, Any] = {"tokens": probe.tokens, "length": self.subject.context}
        usual |= {"split": USUAL_SPLIT, "reach": USUAL_REACH, "batch": USUAL_BATCH}
        named = {name: value for name, value in settings.given.items() if name != "against"}
        if self.other is not None:
            named["against"] = (self.other.run_id or "")[:8] or Path(self.other.name).name
        for name, path in (("text", settings.text), ("pairs", settings.pairs)):
            if path is not None:
                named[name] = Path(path).name
        if settings.words:
            named["words"] = digest(settings.words)[:8]
        return {name: value for name, value in named.items() if name in probe.reads and value != usual.get(name)}
