"""The token cache: each corpus is tokenised once, and found again by the content of its source."""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from lit_tidegsa.console import log, stderr
from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.corpus import Corpus, CorpusWriter
from lit_tidegsa.data.readers import Tally
from lit_tidegsa.data.sources import Source, find_source
from lit_tidegsa.data.splits import SPLITS, Splitter
from lit_tidegsa.data.tokenizer import ready_made, train_bpe, vocabulary_size
from lit_tidegsa.errors import SettingError, UserError
from lit_tidegsa.files import digest, replacing

FORMAT = 1
BPE_SAMPLE_CHARACTERS = 100_000_000


def cache_folder() -> Path:
    if chosen := os.environ.get("TIDEGSA_CACHE"):
        return Path(chosen).expanduser()
    usual = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or usual) / "lit_tidegsa"


def corpus_key(config: DataConfig) -> str:
    """Stands for everything that decides the tokens: the content of the source and tokenizer, and the settings."""
    source, tokenizer = find_source(config), ready_made(config.tokenizer)
    content = {
        "source": [source.label, _content_digest(source.files)],
        "tokenizer": config.tokenizer if tokenizer is None else [tokenizer.definition, tokenizer.end_of_text],
    }
    return digest([FORMAT, config.corpus_settings() | content])


def prepare(config: DataConfig) -> Corpus:
    """The corpus of `config`, tokenised now unless it is in the cache."""
    try:
        folder = cache_folder() / "corpora" / corpus_key(config)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if folder.exists():
                try:
                    return Corpus.open(folder)
                except (OSError, ValueError, EOFError) as error:
                    log.warning(f"the cached tokens in {folder} are damaged ({error}); making them again")
                    shutil.rmtree(folder)
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                _tokenise(find_source(config), config, partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return Corpus.open(folder)
    except OSError as error:
        raise UserError(f"cannot prepare {config.source} in {cache_folder()} (TIDEGSA_CACHE): {error}") from None


def _content_digest(files: list[Path]) -> str:
    """Hashing a large corpus takes minutes, so the result is kept until the size or a time of some file changes."""
    stats = [(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in _stats(files)]
    memo = cache_folder() / "digests" / digest(stats)
    memo.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(memo.with_suffix(".lock")):
        if not memo.exists():
            hashes = []
            for path in files:
                with path.open("rb") as file:
                    hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
            with replacing(memo) as written:
                written.write(digest(hashes).encode())
        return memo.read_text()


def _stats(files: list[Path]) -> Iterator[tuple[Path, os.stat_result]]:
    return ((path, path.stat()) for path in files)


def _tokenise(source: Source, config: DataConfig, folder: Path) -> None:
    splitter, budget, tally = Splitter(source.open(), config.max_eval_bytes), config.token_budget, Tally()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
        task = progress.add_task(f"Training {config.tokenizer}", total=None)
        tokenizer = ready_made(config.tokenizer)
        if tokenizer is None:
            # No token is near 16 characters long on average, so a small budget needs no more text than that.
            sample = min(BPE_SAMPLE_CHARACTERS, 16 * (budget or BPE_SAMPLE_CHARACTERS))
            tokenizer = train_bpe(vocabulary_size(config.tokenizer), _first(splitter.training_text(), sample))
        size = sum(stat.st_size for _, stat in _stats(source.files))
        with CorpusWriter(folder, tokenizer, budget) as writer:
            for piece in splitter.pieces(tally, writer.budget_spent, folder):
                writer.add(piece)
                done = max(tally.bytes_read / size if size else 0, writer.tokens["train"] / budget if budget else 0)
                progress.update(
                    task, description=f"Tokenising: {writer.documents:,} documents", completed=done, total=1
                )
            corpus = writer.finish(tally.skipped.total())

    for origin, count in tally.skipped.items():
        log.warning(f"{origin}: skipped {count:,} without text")
    for split in SPLITS:
        if not corpus.tokens[split]:
            raise SettingError("data.source", f"{config.source} has too little text: its {split} split is empty")
    sizes = ", ".join(f"{count:,} {split}" for split, count in corpus.tokens.items())
    stopped = f"; stopped at data.max_tokens = {budget:,}" if writer.budget_spent() else ""
    log.info(f"Tokenised {config.source}: {sizes} tokens ({splitter.describe()}{stopped})")


def _first(texts: Iterable[str], characters: int) -> Iterator[str]:
    for text in texts:
        yield text[:characters]
        characters -= len(text)
        if characters <= 0:
            return
