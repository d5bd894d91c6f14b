"""Waiting out a store's outage."""

import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from trainer.storage import MissingObject, StorageError

T = TypeVar("T")


def backoff(first: float = 0.1, longest: float = 10.0) -> Iterator[float]:
    jitter = random.SystemRandom()  # The global generator belongs to the task.
    while True:
        yield first * jitter.uniform(0.5, 1)
        first = min(2 * first, longest)


def retry_for(action: Callable[[], T], seconds: float) -> T:
    """Retries for that long, then lets the storage error through. A missing object is an answer."""
    deadline, pauses = time.monotonic() + seconds, backoff()
    while True:
        try:
            return action()
        except MissingObject:
            raise
        except StorageError:
            if time.monotonic() > deadline:
                raise
            time.sleep(next(pauses))
