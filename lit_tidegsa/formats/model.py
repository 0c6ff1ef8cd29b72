"""A stored model, under our own names for its settings and weights."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.data.tokenizer import Tokenizer
from lit_tidegsa.nn.config import ArchConfig
from lit_tidegsa.nn.decoder import Decoder
from lit_tidegsa.util.errors import UserError

TABLES = "banks.tables."
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What is known of the training of a model that this package trained."""

    config: RunConfig | None = None
    token_counts: Tensor | None = None
    """How often each id occurred in training."""
    data_fingerprint: str | None = None
    data_seed: int = 0
    """The seed of the batches. It differs from the config's only if a script gave `TextData` another."""
    run_id: str | None = None
    """The MLflow run that trained exactly these weights."""
    step: int = 0
    row_gradients: dict[str, Tensor] | None = None
    """What `model.probe_gradients` gathered in training."""


@dataclass
class StoredModel:
    name: str
    """The path, run id or hub name, as the user gave it."""
    arch: ArchConfig
    weights: dict[str, Tensor]
    """A decoder's state dict, in the stored types. The tensors map the files, so copy those that you keep."""
    context: int
    """The sequence length that the model was trained at, as far as is known."""
    packing: str | None = None
    """The form of TIDE's tables, if they are packed. Their entries in `weights` then fit no fresh decoder."""

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of every byte of the weights. It does not depend on where they are stored or how they are sharded."""
        return fingerprint_of(self.weights)

    def tokenizer(self) -> Tokenizer | None:
        return None

    def tokenizer_source(self) -> str | None:
        """A value of `data.tokenizer` that gives its tokenizer, if there is one."""
        return None

    def end_ids(self) -> tuple[int, ...]:
        """The ids at which generation stops, besides the tokenizer's end of text."""
        return ()

    def origin(self) -> Origin:
        return Origin()

    def check(self) -> None:
        """Refuses weights that do not fit the settings.

        The model is built on the meta device, because the sizes in a stored config may be absurd.
        """
        try:
            with torch.device("meta"):
                expected = Decoder(self.arch).state_dict()
        except (UserError, RuntimeError, TypeError, OverflowError) as error:
            raise UserError(f"{self.name}: its settings describe no model: {str(error).splitlines()[0]}") from None
        found = self.weights
        if self.packing:
            expected, found = ({k: v for k, v in one.items() if not k.startswith(TABLES)} for one in (expected, found))
        self.compare(expected, found)

    def compare(self, expected: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> None:
        problems = [f"{name} is missing" for name in expected if name not in found]
        for name, tensor in found.items():
            if (wanted := expected.get(name)) is None:
                problems.append(f"{name!r} has no place in the model")
            elif tensor.shape != wanted.shape:
                problems.append(f"{name} is {list(tensor.shape)}, and the settings make it {list(wanted.shape)}")
            elif tensor.dtype not in (_FLOATS if wanted.is_floating_point() else (wanted.dtype,)):
                problems.append(f"{name} is of type {tensor.dtype}")
        if problems:
            more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
            raise UserError(f"{self.name}: its weights do not fit its own settings: {'; '.join(problems[:3])}{more}")


def fingerprint_of(weights: Mapping[str, Tensor]) -> str:
    hashed = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        hashed.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hashed.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16]
