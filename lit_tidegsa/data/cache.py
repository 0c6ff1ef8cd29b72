"""The token cache: each corpus is tokenised once, and found again by the content of its source."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from lit_tidegsa.data.assembly import DamagedSegmentError
from lit_tidegsa.data.building import WORK, build, has_progress
from lit_tidegsa.data.config import DataConfig
from lit_tidegsa.data.corpus import Corpus, TokenFiles, write_task
from lit_tidegsa.data.facts import measured
from lit_tidegsa.data.leaks import check_own_overlap
from lit_tidegsa.data.recall import tasks
from lit_tidegsa.data.sources import find_held_out, find_source
from lit_tidegsa.data.stamps import SourceChangedError, cache_folder
from lit_tidegsa.data.tokenizer import ready_made, vocabulary_size
from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import UserError
from lit_tidegsa.util.files import digest

FORMAT = 1
"""Goes up whenever the same source and settings would give other tokens or other files."""
KEPT_DAYS = 14
"""An unfinished corpus that nobody resumes is deleted after this long."""


def id_count(config: DataConfig) -> int:
    """The number of ids in the corpus, found without preparing it."""
    return config.shapes[0].vocab_size if config.task_name else vocabulary_size(config.tokenizer)


def corpus_key(config: DataConfig) -> str:
    """Hashes everything that decides the tokens: the content of the source and tokenizer, and the settings."""
    if config.task_name:
        return digest([FORMAT, tasks.FORMAT, config.corpus_settings()])
    source, tokenizer = find_source(config), ready_made(config.tokenizer)
    content = {
        "source": source.identity(),
        "tokenizer": config.tokenizer if tokenizer is None else [tokenizer.definition, tokenizer.end_of_text],
    }
    if held_out := find_held_out(config):
        content["held_out"] = held_out.identity()
    return digest([FORMAT, config.corpus_settings() | content])


def is_cached(config: DataConfig) -> bool:
    return (cache_folder() / "corpora" / corpus_key(config)).exists()


def prepare(config: DataConfig) -> Corpus:
    """The corpus of `config`, to train or score on. It is refused if too much held-out text is also in training."""
    if not config.task_name:
        find_source(config).report()
    corpus = load_corpus(config)
    check_own_overlap(corpus, config)
    if corpus.lossy and "test" in corpus.spans:
        log.warning(
            f"there is no bpb, since {config.tokenizer} does not give back the text of the held-out tokens. "
            "Check that it is the tokenizer that made them"
        )
    elif corpus.lossy:
        log.warning(
            f"the tokens of {config.tokenizer} do not decode to the exact text (it drops, normalises or does not know "
            "some characters), so its bpb cannot be compared with another tokenizer's"
        )
    return corpus


def load_corpus(config: DataConfig) -> Corpus:
    """The corpus of `config`, whatever its overlap. It is tokenised now unless it is in the cache."""
    folder = cache_folder() / "corpora" / corpus_key(config)
    try:
        files = None
        with contextlib.suppress(OSError, ValueError):  # A whole corpus needs no lock, so the cache may be read-only.
            files = TokenFiles.open(folder)
        files = files or _make(config, folder)
        with contextlib.suppress(OSError, ValueError):
            return Corpus.noted(files)
        return _completed(files, config)
    except OSError as error:
        raise UserError(
            f"cannot prepare {config.source} in {cache_folder()} ({error}); "
            "set TIDEGSA_CACHE to a folder that you can write to and that has room"
        ) from None


def _make(config: DataConfig, folder: Path) -> TokenFiles:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        if folder.exists():
            try:
                return TokenFiles.open(folder)
            except (FileNotFoundError, ValueError) as error:
                log.warning(f"the cached tokens in {folder} are damaged ({error}); making them again")
                shutil.rmtree(folder)
        with _scratch(folder, config) as partial:
            if config.task_name:
                measured(write_task(config, partial), config).note()
            else:
                files, texts = build(config, partial)
                measured(files, config, texts).note()
            if corpus_key(config) != folder.name:
                raise SourceChangedError(config.source)
            partial.rename(folder)
        shutil.rmtree(folder / WORK, ignore_errors=True)
        return TokenFiles.open(folder)


def _completed(files: TokenFiles, config: DataConfig) -> Corpus:
    """Adds `held_out.facts` to a cached corpus that lacks it. The tokens stay, since others may be reading them."""
    with contextlib.ExitStack() as stack:
        if writable := all(os.access(folder, os.W_OK) for folder in (files.folder, files.folder.parent)):
            stack.enter_context(_locked(files.folder))
            with contextlib.suppress(OSError, ValueError):
                return Corpus.noted(files)
        texts = None
        if not config.task_name and "test" not in files.spans and not files.tokenizer.is_exact:
            log.info(f"Reading {config.source} again, since the cached tokens may not decode to its held-out text")
            if writable:
                scratch = stack.enter_context(_scratch(files.folder, config))
            else:
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            again, texts = build(config, scratch)
            if again.fingerprint != files.fingerprint:
                raise UserError(f"{config.source} no longer gives the tokens in {files.folder}; delete that folder")
        corpus = measured(files, config, texts)
        if writable:
            corpus.note()
        else:
            log.warning(
                f"{files.folder} is read-only, so its held-out text is measured anew at each use; "
                "run `tidegsa prepare` once as a user who can write to it"
            )
        return corpus


@contextlib.contextmanager
def _scratch(folder: Path, config: DataConfig) -> Iterator[Path]:
    """Yields a work folder beside `folder`, whose lock the caller holds. It is kept if a retry could resume."""
    partial = folder.with_suffix(".partial")
    if has_progress(partial):
        log.info(f"Resuming from the tokens that an interrupted process left in {partial}")
    elif partial.exists():
        log.warning(f"an interrupted process left {partial} half-written; starting it again")
        shutil.rmtree(partial)
    _discard_abandoned(folder.parent)
    partial.mkdir(exist_ok=True)
    keep = False
    try:
        yield partial
    except BaseException as error:
        # Correcting a local file changes its key, so no later run would resume from this folder.
        mistake = isinstance(error, UserError) and error.exit_code == 2 and not config.source.startswith("hf:")
        keep = has_progress(partial) and not mistake and not isinstance(error, DamagedSegmentError | SourceChangedError)
        raise
    finally:
        if not keep:
            shutil.rmtree(partial, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(timeout=2)
    except filelock.Timeout:
        log.info(f"Waiting for another process that is tokenising into {folder}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _discard_abandoned(corpora: Path) -> None:
    """Deletes the partial corpora that are old or hold nothing to resume. One that is locked is being written."""
    for partial in corpora.glob("*.partial"):
        with contextlib.suppress(OSError), filelock.FileLock(partial.with_suffix(".lock"), timeout=0):
            newest = max((path.stat().st_mtime for path in partial.glob(f"{WORK}/*/*/*.npz")), default=0)
            if time.time() - newest < KEPT_DAYS * 24 * 3600:
                log.info(f"{partial} holds an unfinished corpus; delete it unless you plan to resume it")
            else:
                shutil.rmtree(partial)
                log.info(f"Removed {partial}, which an interrupted process left half-written")
