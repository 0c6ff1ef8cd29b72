"""Limits how long a process that has been told to stop waits for an MLflow server."""

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from lit_tidegsa.util.errors import StoreError
from lit_tidegsa.util.processes import StopRequest

STOP_SECONDS = 10.0
"""The most that a process waits for the server after a stop signal, summed over all its calls."""
_POLL_SECONDS = 0.1


class BoundedClient:
    """Stands in for MLflow's client, whose calls take minutes to give up on a server that never answers.

    Each call runs in a thread of its own, so that a stopping process can leave it behind.
    """

    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, getattr(self._client, name))

    def _call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        stop, answer = StopRequest.active, Future[Any]()
        if stop is None:
            return method(*arguments, **options)

        def ask() -> None:
            try:
                answer.set_result(method(*arguments, **options))
            except Exception as error:
                answer.set_exception(error)

        if stop.seconds_waited < STOP_SECONDS:
            threading.Thread(target=ask, daemon=True).start()  # A pool's threads would hold up the exit.
        while stop.seconds_waited < STOP_SECONDS:
            start = time.monotonic()
            wait([answer], _POLL_SECONDS)
            if stop.signal:
                stop.seconds_waited += time.monotonic() - start
            if answer.done():
                return answer.result()
        raise StoreError(f"the MLflow store at {self._address} did not answer within {STOP_SECONDS:g} s of the stop")
