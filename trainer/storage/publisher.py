"""Writes small objects from threads, so that a slow or absent store never holds up its caller."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from trainer.storage import Storage, StorageError
from trainer.storage.pace import Pace

PERIOD_SECONDS = 1.0


class _Entry(NamedTuple):
    content: Callable[[], bytes]
    done: Callable[[], None] | None = None
    until: threading.Event | None = None


class Publisher:
    """Only the latest content of each key is written, within about a second, until the write succeeds.

    A key that keeps changing slows down to the store's `refresh_seconds`, or to `longest_pause` if less.
    Each top-level folder has a thread of its own, so that a preview or a log holds up nothing else.
    """

    def __init__(self, storage: Storage, longest_pause: float = math.inf) -> None:
        self._storage = storage
        self._period = min(storage.refresh_seconds, longest_pause) if storage.metered else 0.0
        self._lanes: dict[str, _Lane] = {}
        self._lock = threading.Lock()

    def publish(self, key: str, content: Callable[[], bytes], done: Callable[[], None] | None = None) -> None:
        """`content` is called from another thread, just before the write; `done` just after it."""
        self._lane_of(key).put(key, _Entry(content, done))

    def keep_publishing(
        self,
        key: str,
        content: Callable[[], bytes],
        until: threading.Event,
        done: Callable[[], None] | None = None,
    ) -> None:
        """Again and again, unless the key is withdrawn or published anew."""
        self._lane_of(key).put(key, _Entry(content, done, until))

    def withdraw(self, key: str) -> None:
        if lane := self._lanes.get(key.partition("/")[0]):
            lane.put(key, None)

    def flush(self, *folders: str) -> None:
        """Writes what is pending in those top-level folders, or in all, in the caller's thread."""
        for folder, lane in list(self._lanes.items()):
            if not folders or folder in folders:
                lane.flush()

    def settle(self, patience: float) -> None:
        """Gives what is pending one try, and waits no longer than that for it."""
        _join([_started(lane.try_to_flush) for lane in list(self._lanes.values())], patience)

    def close(self, patience: float = 10.0) -> None:
        lanes = list(self._lanes.values())
        for lane in lanes:
            lane.closed.set()
        _join([lane.thread for lane in lanes], patience)

    def _lane_of(self, key: str) -> "_Lane":
        with self._lock:
            if (folder := key.partition("/")[0]) not in self._lanes:
                self._lanes[folder] = _Lane(self._storage, Pace(self._period), self._nudge)
            return self._lanes[folder]

    def _nudge(self, sender: "_Lane") -> None:
        """News brings out what was held back, so that the status does not lag behind an event."""
        for lane in list(self._lanes.values()):
            lane.is_nudged = lane is not sender


class _Lane:
    def __init__(self, storage: Storage, pace: Pace, on_news: Callable[["_Lane"], None]) -> None:
        self._storage, self._pace, self._on_news = storage, pace, on_news
        self.is_nudged = False
        self._pending: dict[str, _Entry] = {}
        self._writing, self._changing = threading.Lock(), threading.Lock()
        self.closed = threading.Event()
        self.thread = _started(self._run)

    def put(self, key: str, entry: _Entry | None) -> None:
        with self._changing:
            if entry:
                self._pending[key] = entry
            else:
                self._pending.pop(key, None)

    def flush(self) -> None:
        """A stream's segments go in their order. So a failure holds up its own folder, and no other."""
        errors: dict[str, StorageError] = {}
        with self._writing:
            with self._changing:
                batch = list(self._pending.items())
            for key, entry in batch:
                if (folder := key.rpartition("/")[0]) not in errors:
                    try:
                        self._write(key, entry)
                    except StorageError as error:
                        errors[folder] = error
        if errors:
            raise next(iter(errors.values()))

    def try_to_flush(self) -> None:
        """The checkpoint writer meets the same outage, and is the one to report it."""
        with contextlib.suppress(StorageError):
            keys, now = list(self._pending), time.monotonic()
            self.flush()
            self._pace.wrote(keys, now)

    def _write(self, key: str, entry: _Entry) -> None:
        expired = entry.until is not None and entry.until.is_set()
        if not expired:
            self._storage.write(key, entry.content(), durable=False)
        with self._changing:
            if self._pending.get(key) is entry and (expired or entry.until is None):
                del self._pending[key]
        if entry.done:
            entry.done()

    def _run(self) -> None:
        while not self.closed.wait(PERIOD_SECONDS):
            was_nudged, self.is_nudged = self.is_nudged, False
            is_due = self._pace.allows_any(list(self._pending), time.monotonic())
            if is_due and not was_nudged:
                self._on_news(self)
            if is_due or was_nudged:
                self.try_to_flush()
        self.try_to_flush()


def _started(duty: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=duty, name="publisher", daemon=True)
    thread.start()
    return thread


def _join(threads: list[threading.Thread], patience: float) -> None:
    deadline = time.monotonic() + patience
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
