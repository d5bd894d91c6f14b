"""A parallel map on daemon threads. `concurrent.futures` would make an exit wait for a stalled upload."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def parallel_map(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Results in order. A failure drops the items not yet begun, and is raised once the others have ended."""
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    failures: list[Exception] = []

    def work() -> None:
        while not failures:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except Exception as error:
                failures.append(error)

    started = []
    try:
        # No thread can be started during shutdown or at a process limit; the caller then does the work.
        with suppress(RuntimeError):
            for _ in range(min(threads, len(items)) - 1):
                thread = threading.Thread(target=work, name="storage-transfer", daemon=True)
                thread.start()
                started.append(thread)
        work()
        for thread in started:
            thread.join()
    finally:
        waiting.clear()
    if failures:
        raise failures[0]
    return [results[index] for index in range(len(items))]
