"""Identifies a file by its size and timestamps, so that results which need a pass over it can be cached."""

import concurrent.futures
import contextlib
import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lit_tidegsa.data.workers import worker_count
from lit_tidegsa.util.errors import UserError, unreadable
from lit_tidegsa.util.files import digest
from lit_tidegsa.util.progress import bar

CLOCK_TICK_SECONDS = 2
"""A file that was just written can be edited again within the same tick of the file system's clock."""
_HASHED_AT_ONCE = 2**18
_BYTES_PER_THREAD = 2**26

Stamp = tuple[str, int, int, int]
"""A file's real path, its size, and the nanoseconds at which it was last modified and last changed in any way."""


class SourceChangedError(UserError):
    def __init__(self, name: object) -> None:
        super().__init__(f"{name} changed while it was being read; try again once it is whole")


def cache_folder() -> Path:
    if chosen := os.environ.get("TIDEGSA_CACHE"):
        return Path(chosen).expanduser()
    usual = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or usual) / "lit_tidegsa"


def stamps(files: Iterable[Path]) -> list[Stamp]:
    try:
        stats = [(str(path.resolve()), path.stat()) for path in files]
    except OSError as error:
        raise unreadable(error.filename, error) from None
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def seconds_to_settle(stamped: Iterable[Stamp]) -> float:
    """How long it is until an edit of these files is sure to change their stamps."""
    age = time.time() - max((changed for *_, changed in stamped), default=0) / 1e9
    return max(0, min(CLOCK_TICK_SECONDS, CLOCK_TICK_SECONDS - age))


def content_digest(files: list[Path]) -> str:
    """Hashes the files' content. That can take minutes, so the hash is kept until a stamp changes."""
    state = stamps(files)
    return remembered(state, "content", lambda: digest(_file_hashes(files, sum(size for _, size, *_ in state))))


def remembered(state: list[Stamp], question: Any, find: Callable[[], Any]) -> Any:
    """Returns `find()`, which is plain data about some files. The cache keeps it for as long as their stamps last."""
    memo, settled = cache_folder() / "digests" / digest([question, state]), not seconds_to_settle(state)
    with contextlib.suppress(OSError, ValueError, TypeError):
        answer, checksum = json.loads(memo.read_bytes())
        if checksum == digest(answer):
            return answer
    answer = find()
    if settled:
        with contextlib.suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(json.dumps([answer, digest(answer)]))
    return answer


def _file_hashes(files: list[Path], size: int) -> list[str]:
    done, stopped = 0, False

    def hashed(path: Path) -> str:
        nonlocal done
        content = hashlib.sha256()
        with path.open("rb") as file:
            while not stopped and (block := file.read(_HASHED_AT_ONCE)):
                content.update(block)
                show(done := done + len(block))
        return content.hexdigest()

    threads = worker_count(min(len(files), size // _BYTES_PER_THREAD))
    with bar("Hashing the source", size) as show, concurrent.futures.ThreadPoolExecutor(threads) as pool:
        try:
            return list((pool.map if threads > 1 else map)(hashed, files))
        except OSError as error:
            raise unreadable(error.filename, error) from None
        finally:
            stopped = True
