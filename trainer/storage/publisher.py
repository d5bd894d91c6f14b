"""Writes small objects from a thread, so that a slow or absent store never holds up its caller."""

import math
import threading
import time
from collections.abc import Callable

from trainer.storage import Storage, StorageError
from trainer.storage.pace import Pace

PERIOD_SECONDS = 1.0


class Publisher:
    """Only the latest content of each key is written, within about a second, until the write succeeds.

    A key that keeps changing slows down to the store's `refresh_seconds`, or to `longest_pause` if less.
    """

    def __init__(self, storage: Storage, longest_pause: float = math.inf) -> None:
        self._storage = storage
        self._pace = Pace(min(storage.refresh_seconds, longest_pause) if storage.metered else 0.0)
        self._pending: dict[str, tuple[Callable[[], bytes], Callable[[], None] | None]] = {}
        self._writing = threading.Lock()
        self._changing = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="publisher", daemon=True)
        self._thread.start()

    def publish(self, key: str, content: Callable[[], bytes], done: Callable[[], None] | None = None) -> None:
        """`content` is called from another thread, just before the write; `done` just after it."""
        with self._changing:
            self._pending[key] = (content, done)

    def withdraw(self, key: str) -> None:
        with self._changing:
            self._pending.pop(key, None)

    def flush(self) -> None:
        """Writes what is pending now, in the caller's thread."""
        with self._writing:
            with self._changing:
                batch = list(self._pending.items())
            for key, entry in batch:
                content, done = entry
                self._storage.write(key, content(), durable=False)
                with self._changing:
                    if self._pending.get(key) is entry:
                        del self._pending[key]
                if done:
                    done()

    def close(self, patience: float = 10.0) -> None:
        self._closed.set()
        self._thread.join(patience)

    def _run(self) -> None:
        last_round = False
        while not last_round:
            last_round = self._closed.wait(PERIOD_SECONDS)
            with self._changing:
                keys, now = list(self._pending), time.monotonic()
            # All or none, so that a stream's segments are written in their order.
            if not (last_round or self._pace.allows_any(keys, now)):
                continue
            try:
                self.flush()
            except StorageError:
                continue  # The checkpoint writer meets the same outage, and is the one to report it.
            self._pace.wrote(keys, now)
