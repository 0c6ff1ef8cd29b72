"""Folders in transformers' layout, on disk or on the Hugging Face hub."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lit_tidegsa.data.tokenizer import Tokenizer, UnloadableTokenizer, ready_made
from lit_tidegsa.formats.model import StoredModel
from lit_tidegsa.formats.settings import JsonConfig
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.hub import hub_problem

WEIGHTS = "model.safetensors"
_INDEX = f"{WEIGHTS}.index.json"
_LARGEST_JSON = 2**26


class Folder:
    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path

    def find(self, file: str) -> Path | None:
        path = self.path / file
        try:
            if path.is_file():
                return path
            if path.exists() or path.is_symlink():
                raise UserError(f"{self.name}: {file} is not a plain file, or is a broken link")
        except OSError as error:
            raise UserError(f"{self.name}: cannot open {file} ({error.strerror})") from None
        return None

    def has(self, file: str) -> bool:
        """Whether the folder has a file that a model can do without."""
        return self.find(file) is not None

    def settings(self, file: str) -> JsonConfig:
        where, path = f"{self.name.rstrip('/')}/{file}", self.find(file)
        if path is None:
            raise UserError(
                f"{self.name}: has no {file}, so it is not an export, a Llama, a Qwen3 or an FLA GSA2 model"
            )
        try:
            if path.stat().st_size > _LARGEST_JSON:
                raise ValueError("it is far too large")
            return JsonConfig(where, json.loads(path.read_bytes(), object_pairs_hook=_without_repeats))
        except UserError:
            raise
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"{where}: cannot be read as JSON ({error})") from None

    def tensors(self, renames: Mapping[str, str] | None = None) -> dict[str, Tensor]:
        """Returns all the folder's weights, memory-mapped. The patterns in `renames` apply in order to each name."""
        if (self.path / "adapter_config.json").exists():
            raise UserError(
                f"{self.name}: adapter_config.json adds an adapter, which cannot be reproduced; merge it in"
            )
        found: dict[str, Tensor] = {}
        for path in self._shards():
            for name, tensor in self.mapped(path).items():
                if (ours := renamed(name, renames or {})) in found:
                    raise UserError(f"{self.name}: holds {name!r} twice")
                found[ours] = tensor
        return found

    def mapped(self, path: Path) -> dict[str, Tensor]:
        try:
            return load_file(path)
        except (OSError, SafetensorError, RuntimeError, ValueError) as error:
            raise UserError(
                f"{self.name}: {path.name} is cut short or damaged ({error}); copy or download it again"
            ) from None

    def _shards(self) -> list[Path]:
        if whole := self.find(WEIGHTS):
            return [whole]
        if not self.find(_INDEX):
            raise UserError(
                f"{self.name}: has no {WEIGHTS} or {_INDEX}. Pickled weights such as pytorch_model.bin could run "
                "code, so they are not loaded; save the model as safetensors"
            )
        index = self.settings(_INDEX)
        files = JsonConfig(f"{index.where}: weight_map", index.get("weight_map")).values.values()
        for file in files:
            if not isinstance(file, str) or not re.fullmatch(r"[^/\\:\0]{1,200}\.safetensors", file):
                raise UserError(f"{index.where}: the shard {file!r:.120} is not a safetensors file in the same folder")
        shards = []
        for file in sorted(set(files)):
            if (path := self.find(file)) is None:
                raise UserError(f"{self.name}: lacks the shard {file!r}; copy or download it again")
            shards.append(path)
        return shards


class HubFolder(Folder):
    """A model on the Hugging Face hub, named `[hf:]NAME[@REVISION]`.

    Files are fetched when they are needed, all from one commit, and from the cache if it has them.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._repository, _, revision = name.removeprefix("hf:").partition("@")
        self._revision = revision or "main"
        if (config := self.find("config.json")) is None:
            raise UserError(f"{name}: has no config.json on the Hugging Face hub")
        self.path, self._revision = config.parent, config.parent.name

    def has(self, file: str) -> bool:
        try:
            return super().has(file)
        except UserError:  # Offline, a file that was never fetched may not exist.
            return False

    def find(self, file: str) -> Path | None:
        import huggingface_hub as hub

        try:
            cached = hub.try_to_load_from_cache(self._repository, file, revision=self._revision)
            if cached is None:
                return Path(hub.hf_hub_download(self._repository, file, revision=self._revision))
            return Path(cached) if isinstance(cached, str) else None
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The client lets its HTTP library's errors through.
            # Offline, and behind some mirrors, an absent file cannot be told from one that is out of reach.
            if file == WEIGHTS and self.find(_INDEX):
                return None
            if problem := hub_problem(self._repository, error):
                raise UserError(f"{self.name}: {problem}") from None
            raise UserError(
                f"{self.name}: is not a local file or folder, and the Hugging Face hub did not give its {file}: "
                f"{(str(error).strip() or repr(error)).splitlines()[0]}"
            ) from None


@dataclass
class InFolder(StoredModel):
    folder: Folder = field(kw_only=True)

    def tokenizer_source(self) -> str | None:
        path = self.folder.find("tokenizer.json")
        if path and self.folder.find("tokenizer_config.json"):  # This file names the end-of-text token.
            self.folder.settings("tokenizer_config.json")
        return None if path is None else str(path.absolute())

    def tokenizer(self) -> Tokenizer | None:
        source = self.tokenizer_source()
        try:
            return None if source is None else ready_made(source)
        except UnloadableTokenizer as error:
            raise UserError(f"{self.name}: {error.cause}") from None

    def end_ids(self) -> tuple[int, ...]:
        """Returns `eos_token_id` from where transformers takes it: the generation config, or else the model's."""
        files = ["generation_config.json"] if self.folder.has("generation_config.json") else []
        declared = (self.folder.settings(file).ids("eos_token_id") for file in [*files, "config.json"])
        return next(filter(None, declared), ())


def renamed(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def tie_head(weights: dict[str, Tensor], tied: bool) -> bool:
    """Returns whether the head is tied to the embedding, and if so drops its copy from `weights`.

    As in transformers, a head that differs from the embedding stays untied, whatever the config says.
    """
    head, embedding = weights.get("head.weight"), weights.get("embedding.weight")
    if tied and head is not None:
        if embedding is not None and not (head.dtype == embedding.dtype and torch.equal(head, embedding)):
            return False
        weights["embedding.weight"] = weights.pop("head.weight")
    return tied


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r:.120} is set twice; keep one")
        found[key] = value
    return found
