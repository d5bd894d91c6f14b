"""Waits for a store that is slow or away, without the worker being taken for hung."""

import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from trainer.errors import GroupBroken
from trainer.storage import StorageError
from trainer.storage.retry import backoff
from trainer.streaming import settings

T = TypeVar("T")

_BEAT_SECONDS = 0.1
_SECONDS_BETWEEN_NOTES = 60


def beat() -> None:
    """Tells the agent that this worker is alive, also from one of its loader processes."""
    if status := settings.current().status:
        status.beat += 1
        if status.out_of_time:
            raise GroupBroken("The worker was told to stop while it waited for its data.")


def pause(seconds: float) -> None:
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        beat()
        time.sleep(min(left, _BEAT_SECONDS))


def outlast(request: Callable[[], T], *, remote: bool, patience: float = math.inf) -> T:
    """Repeats a request while it fails for a passing reason.

    Only a `remote` one may take any time. A read from a folder that never returns is its node's fault.
    """
    if settings.current().status is None:
        return request()
    started, pauses, noted = time.monotonic(), backoff(longest=5), -math.inf
    while True:
        beat()
        try:
            return _beating(request) if remote else request()
        except StorageError as error:
            if not error.is_passing or time.monotonic() - started > patience:
                raise
            if time.monotonic() - noted > _SECONDS_BETWEEN_NOTES:
                noted = time.monotonic()
                print(f"Training waits for its data: {error}", file=sys.stderr, flush=True)
        pause(next(pauses))


def _beating(request: Callable[[], T]) -> T:
    answer: Future[T] = Future()

    def ask() -> None:
        try:
            answer.set_result(request())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="data-request", daemon=True).start()
    while wait([answer], _BEAT_SECONDS).not_done:
        beat()
    return answer.result()
