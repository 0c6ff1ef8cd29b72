"""Makes a corpus in a folder, from text, from token files, or from one for training and the other to hold out."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lit_tidegsa.data.assembly import Assembler
from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.corpus import ORIGIN, TokenFiles, seal
from lit_tidegsa.data.overlap import Search, Speller
from lit_tidegsa.data.parts import bpe_sample, in_parts
from lit_tidegsa.data.readers import Tally
from lit_tidegsa.data.scan import scan
from lit_tidegsa.data.segments import BATCH_CHARACTERS
from lit_tidegsa.data.shards import Documents
from lit_tidegsa.data.sources import Source, find_held_out, find_source
from lit_tidegsa.data.spans import JoinedIds, Span, length
from lit_tidegsa.data.splits import HELD_OUT, SPLITS, Piece, Splitter, only_training, shared_pieces
from lit_tidegsa.data.token_splits import text_bytes, token_splits
from lit_tidegsa.data.tokenizer import ScoredText, Tokenizer, ready_made, train_bpe, vocabulary_size
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import SettingError
from lit_tidegsa.util.files import digest, replacing
from lit_tidegsa.util.progress import bar

WORK = "segments-1"
"""The folder from which an interrupted build resumes. Its number goes up when the files in it change."""
BPE_SAMPLE_CHARACTERS = 100_000_000


def has_progress(folder: Path) -> bool:
    return any((folder / WORK).glob("*/*/*.npz"))


def build(config: DataConfig, folder: Path) -> tuple[TokenFiles, dict[str, ScoredText]]:
    """Returns the corpus, and the held-out splits that were read as text. It resumes any build in `folder`."""
    return _Builder(config, folder).build()


class _Builder:
    def __init__(self, config: DataConfig, folder: Path) -> None:
        self.config, self.folder, self.work = config, folder, folder / WORK
        self.source, self.held_out = find_source(config), find_held_out(config)
        self.revisions: dict[str, str] = self._kept("revisions.json") or {}
        self.dataset_files: dict[str, dict[str, list[str]]] = {}
        self.tally, self.documents = Tally(), 0
        self.tokens, self.text_bytes = dict.fromkeys(SPLITS, 0), dict.fromkeys(HELD_OUT, 0)
        self.digests: dict[str, str] = {}
        self.texts: dict[str, ScoredText] = {}

    def build(self) -> tuple[TokenFiles, dict[str, ScoredText]]:
        config, source, held_out = self.config, self.source, self.held_out
        tokenizer, splitter = ready_made(config.tokenizer), None
        for one in (source, held_out):
            if one and one.holds_tokens and tokenizer is None:
                raise SettingError(
                    "data.tokenizer",
                    f"{one.config.source} holds tokens, so name the tokenizer that made them in place of "
                    f"{config.tokenizer}. For the files of llm.c and nanoGPT it is usually openai-community/gpt2",
                )
        if not source.holds_tokens:
            with bar("Reading the source"):
                own = self._open(source, "source")
                splitter = Splitter(only_training(own) if held_out else own, config.max_eval_bytes)
            tokenizer = tokenizer or self._bpe(splitter)
        assert tokenizer is not None
        spans = token_splits(source, held_out, tokenizer)

        # Held-out text comes first, so that a mistake in it shows before a large source is read.
        if "val" in spans:
            self._take_held_out_spans(spans, tokenizer)
        elif held_out:
            own = self._open(held_out, "held_out")
            pieces = shared_pieces(own, not held_out.files, config.max_eval_bytes, self.tally, self.folder)
            self._write_held_out(pieces, tokenizer, HELD_OUT)
        if held_out or not splitter:
            self._refuse_empty(HELD_OUT)
        counts = self._tokenise(splitter, tokenizer) if splitter else self._scan(spans, tokenizer)
        self.tally.report()
        self._refuse_empty(SPLITS)

        files = self._seal(tokenizer, counts, spans)
        sizes = ", ".join(f"{count:,} {split}" for split, count in self.tokens.items())
        how = [f"val and test from {config.held_out}"] if held_out else [splitter.describe()] if splitter else []
        if self.tokens["train"] == config.token_budget:
            how.append(f"stopped at data.max_tokens = {config.token_budget:,}")
        how += [f"{name} at revision {commit}" for name, commit in self.revisions.items()]
        remark = f" ({'; '.join(how)})" if how else ""
        log.info(f"{'Tokenised' if splitter else 'Checked'} {config.source}: {sizes} tokens{remark}")
        return files, self.texts

    def _kept(self, name: str) -> Any:
        return json.loads(path.read_bytes()) if (path := self.work / name).exists() else None

    def _keep(self, path: Path, data: Any) -> None:
        with replacing(path) as file:
            file.write(json.dumps(data).encode())

    def _open(self, source: Source, key: str) -> dict[str, Documents]:
        splits = source.open(self.revisions)
        if self.revisions:
            self._keep(self.work / "revisions.json", self.revisions)
        if not source.splits:
            self.dataset_files[key] = {split: documents.names for split, documents in splits.items()}
        return splits

    def _bpe(self, splitter: Splitter) -> Tokenizer:
        if kept := self._kept("bpe.json"):
            return Tokenizer(*kept)
        # No token is near 16 characters long on average, so a small budget needs no more text than that.
        sample = min(BPE_SAMPLE_CHARACTERS, 16 * (self.config.token_budget or BPE_SAMPLE_CHARACTERS))
        texts = bpe_sample(splitter.training_pieces(), sample, self.config.source)
        with bar(f"Training {self.config.tokenizer}"):
            tokenizer = train_bpe(vocabulary_size(self.config.tokenizer), texts)
        self._keep(self.work / "bpe.json", [tokenizer.definition, tokenizer.end_of_text, tokenizer.size])
        return tokenizer

    def _tokenise(self, splitter: Splitter, tokenizer: Tokenizer) -> np.ndarray:
        """Writes the training split, and the held-out splits that the source gives. Returns the counts of the ids."""
        config, by_hash = self.config, () if splitter.starts else splitter.rule.lacking
        if not self.held_out:
            others = [split for split in HELD_OUT if split not in by_hash]
            self._write_held_out(splitter.held_out_pieces(self.tally), tokenizer, others)
        with Assembler(self.folder, tokenizer, config.source, config.token_budget, splitter.surveyed) as train:
            train.add(splitter.training_shards(), self.work / "source", "Tokenising")
            if by_hash:
                candidates = train.candidates
                chosen = splitter.rule.choose(candidates["hash"], candidates["bytes"], config.max_eval_bytes)
                shards = [
                    shard for split in by_hash for shard in train.candidate_shards(split, candidates[chosen[split]])
                ]
                pieces = (piece for shard in shards for piece in shard.read(Tally()) if isinstance(piece, Piece))
                self._write_held_out(pieces, tokenizer, by_hash)
                if not train.budget_spent:
                    spare = train.candidate_shards("train", candidates[chosen["train"]])
                    train.add(spare, self.work / "spare", "Tokenising the text that was not held out")
            train.finish()
        self.tally.add(splitter.survey_tally if splitter.starts else train.tally)
        self.tokens["train"], self.digests["train"] = train.tokens, train.hashed.hexdigest()
        self.documents += train.documents
        return train.counts

    def _write_held_out(self, pieces: Iterator[Piece], tokenizer: Tokenizer, splits: Iterable[str]) -> None:
        hashes = {split: hashlib.sha256() for split in splits}
        self.texts |= {split: ScoredText(tokenizer) for split in hashes}
        with contextlib.ExitStack() as stack:
            files = {split: stack.enter_context(replacing(self.folder / f"{split}.bin")) for split in hashes}
            for batch in _batches(in_parts(pieces, tokenizer, self.config.held_out or self.config.source)):
                joined, lengths = tokenizer.encode_joined([one.text for one in batch], [one.ends for one in batch])
                for piece, ids in zip(batch, np.split(joined, lengths.cumsum()[:-1]), strict=True):
                    self.texts[piece.split].add(piece.text, ids[: len(ids) - piece.ends], piece.ends)
                    self.tokens[piece.split] += len(ids)
                    self.documents += piece.ends
                    hashes[piece.split].update(ids.data)
                    files[piece.split].write(ids.data)
        for split, hashed in hashes.items():
            self.digests[split], self.text_bytes[split] = hashed.hexdigest(), self.texts[split].size

    def _take_held_out_spans(self, spans: dict[str, list[Span]], tokenizer: Tokenizer) -> None:
        for split in HELD_OUT:
            self._take_spans(split, spans[split], tokenizer, None)
            if spans[split]:
                name = f"{spans[split][0].path} ({split})"
                self.text_bytes[split] = text_bytes(JoinedIds(spans[split])[:], tokenizer, name)

    def _scan(self, spans: dict[str, list[Span]], tokenizer: Tokenizer) -> np.ndarray:
        """Checks the training tokens. The same pass searches them for held-out text, and caches that for `facts`."""
        speller = Speller(tokenizer.spellings)
        held_out = [
            JoinedIds(spans[split])[:]
            if split in spans
            else np.fromfile(self.folder / f"{split}.bin", tokenizer.id_type)
            for split in HELD_OUT
        ]
        counts = self._take_spans("train", spans["train"], tokenizer, Search(map(speller.text, held_out)))
        if spans["train"] and not counts[tokenizer.end_of_text]:
            log.warning(
                f"{self.config.source}: no training token is {tokenizer.spelling(tokenizer.end_of_text)}, "
                f"which ends a document for {self.config.tokenizer}"
            )
        return counts

    def _take_spans(self, split: str, spans: list[Span], tokenizer: Tokenizer, search: Search | None) -> np.ndarray:
        found = scan(spans, tokenizer.spellings, search)
        self.tokens[split], self.digests[split] = length(spans), f"{length(spans)} {found.hashed}"
        self.documents += int(found.counts[tokenizer.end_of_text])
        return found.counts

    def _refuse_empty(self, splits: Iterable[str]) -> None:
        for split in splits:
            if not self.tokens[split]:
                key = "held_out" if self.held_out and split != "train" else "source"
                raise SettingError(
                    f"data.{key}",
                    f"{getattr(self.config, key)} leaves its {split} split empty; "
                    "it needs more text, or a larger data.max_eval_bytes",
                )

    def _seal(self, tokenizer: Tokenizer, counts: np.ndarray, spans: dict[str, list[Span]]) -> TokenFiles:
        skipped, mended = self.tally.faulty_rows
        files = TokenFiles(
            folder=self.folder,
            fingerprint=digest(self.digests),
            documents=self.documents,
            tokens=self.tokens,
            text_bytes=self.text_bytes,
            skipped_rows=skipped,
            vocab_size=tokenizer.size,
            end_of_text=tokenizer.end_of_text,
            tokenizer_fingerprint=tokenizer.fingerprint,
            spans=spans,
        )
        if tokenizer.definition is not None:
            with replacing(self.folder / "tokenizer.json") as file:
                file.write(tokenizer.definition.encode())
        self._keep(self.folder / ORIGIN, {"mended_rows": mended, "revisions": self.revisions, **self.dataset_files})
        seal(files, counts)
        return files


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        if (characters := characters + len(piece.text)) >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
