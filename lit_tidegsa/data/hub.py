"""Reads from the Hugging Face hub, and waits out its outages."""

import io
import time
from collections.abc import Iterator
from typing import IO, Any

import tenacity

from lit_tidegsa.util.console import log
from lit_tidegsa.util.errors import UserError

OPENING_SECONDS, READING_SECONDS = 120, 3600
"""How long an outage is waited out. The first is short, since a machine with no network looks the same."""
_LONGEST_PAUSE = 60
_BUFFER_BYTES = 2**20


class OutageError(UserError):
    """The hub cannot be reached. Unlike a mistake in the settings, this may be temporary."""

    exit_code = 1


def attempts(what: str, seconds: float) -> tenacity.Retrying:
    """Repeats a request, with growing pauses, while it fails with a transient error."""

    def cause(state: Any) -> str:
        error = state.outcome.exception()
        return (str(error).strip() or repr(error)).splitlines()[0]

    def give_up(state: Any) -> None:
        raise OutageError(
            f"cannot reach {what} after {state.seconds_since_start:.0f} seconds ({cause(state)}). "
            "Run the command again once the hub answers, and it will resume from the finished parts"
        ) from None

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=tenacity.wait_random_exponential(max=_LONGEST_PAUSE),
        stop=tenacity.stop_after_delay(seconds),
        sleep=time.sleep,
        before_sleep=lambda state: log.warning(f"cannot reach {what} ({cause(state)}); trying again"),
        retry_error_callback=give_up,
    )


def is_transient(error: BaseException) -> bool:
    """Whether an error comes from a lost connection, a time-out, a rate limit or a fault of the server."""
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
    from huggingface_hub.utils import httpx

    causes = list(_causes(error))
    if any(isinstance(cause, OfflineModeIsEnabled | UserError) for cause in causes):
        return False
    for cause in causes:
        if isinstance(cause, HfHubHTTPError | httpx.HTTPStatusError):
            return cause.response.status_code in (408, 429) or cause.response.status_code >= 500
        if isinstance(cause, httpx.TransportError | ConnectionError | TimeoutError):
            return True
    return False


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """`datasets` and fsspec wrap the client's errors in their own."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def open_remote(url: str) -> IO[bytes]:
    return io.BufferedReader(_RemoteFile(url), _BUFFER_BYTES)


class _RemoteFile(io.RawIOBase):
    """A file that is fetched in ranges. After an outage, reading resumes at the same byte."""

    def __init__(self, url: str) -> None:
        from datasets.utils.file_utils import xopen

        self._attempts = attempts(url, READING_SECONDS)
        self._file = self._attempts(xopen, url, "rb")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        block = self._attempts(self._file.read, len(buffer))
        buffer[: len(block)] = block
        return len(block)
