"""Streams of JSON lines (logs, events, history) on a store that cannot append.

Each writer has a folder of numbered segments, and rewrites its newest one until that is full.
"""

import heapq
import itertools
import json
import math
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from trainer.config.credentials import secret_masker
from trainer.storage import MissingObject, Storage
from trainer.storage.publisher import Publisher

Row = dict[str, Any]
SEGMENT_BYTES = 64 * 1024
BATCH_BYTES = 2**20


class Journal:
    """Keeps every row until it is written."""

    def __init__(self, publisher: Publisher, folder: str) -> None:
        self._publisher = publisher
        self._folder = folder
        self._lock = threading.Lock()
        self._segment, self._size = 0, 0
        self._lines: list[bytes] = []
        self._appended, self._written = 0, 0
        self._bytes_appended, self._bytes_written = 0, 0

    @property
    def unwritten(self) -> int:
        return self._appended - self._written

    def append(self, row: Row) -> None:
        line = encode_row(row)
        with self._lock:
            self._take(line)
            self._publish()

    def _take(self, line: bytes) -> None:
        if self._size >= SEGMENT_BYTES:
            self._segment, self._size, self._lines = self._segment + 1, 0, []
        self._add(line)

    def _add(self, line: bytes) -> None:
        self._lines.append(line)
        self._size += len(line)
        self._appended += 1
        self._bytes_appended += len(line)

    def _publish(self) -> None:
        lines, reached = self._lines, (self._appended, self._bytes_appended)

        def done() -> None:
            self._written, self._bytes_written = reached

        key = f"{self._folder}/{self._segment:06d}.jsonl"
        self._publisher.publish(key, lambda: self._content(lines), done)

    def _content(self, lines: list[bytes]) -> bytes:
        return b"".join(lines)


class BoundedJournal(Journal):
    """Drops rows once `limit` bytes wait for the store, until those are written.

    The row that `gap` makes of their number takes their place. The newest rows are kept, since they tell how
    a process ended.
    """

    def __init__(self, publisher: Publisher, folder: str, limit: int, gap: Callable[[int, Row], Row]) -> None:
        """`gap` also gets the last row that was dropped."""
        super().__init__(publisher, folder)
        self._limit, self._gap = limit, gap
        self._newest: deque[bytes] = deque()
        self._newest_size, self._dropped, self._last_dropped = 0, 0, b""

    def _take(self, line: bytes) -> None:
        if not self._newest and self._backlog < self._limit:
            super()._take(line)
            return
        self._newest.append(line)
        self._newest_size += len(line)
        while self._newest_size > SEGMENT_BYTES and len(self._newest) > 1:
            self._last_dropped = self._newest.popleft()
            self._newest_size -= len(self._last_dropped)
            self._dropped += 1

    @property
    def _backlog(self) -> int:
        return self._bytes_appended - self._bytes_written

    def _content(self, lines: list[bytes]) -> bytes:
        """Closes the gap in the write itself, since no further row may come."""
        with self._lock:
            if lines is self._lines and self._backlog <= self._size:  # All earlier segments are written.
                if self._dropped:
                    self._add(encode_row(self._gap(self._dropped, json.loads(self._last_dropped))))
                while self._newest:
                    self._add(self._newest.popleft())
                self._newest_size = self._dropped = 0
            return b"".join(lines)


class EventLog:
    """Notable things that happened. Each is also printed, so that it shows in the logs."""

    def __init__(self, publisher: Publisher) -> None:
        self._journal = Journal(publisher, f"events/{uuid.uuid4().hex}")
        self._masked = secret_masker()

    def record(self, kind: str, message: str, *, quiet: bool = False, **details: Any) -> None:
        told = self._without_secrets({"message": message, **details})
        self._journal.append({"time": time.time(), "kind": kind, **told})
        if not quiet:
            print(told["message"], flush=True)

    def _without_secrets(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._without_secrets(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._without_secrets(item) for item in value]
        return self._masked(value) if isinstance(value, str) else value


class _Found(NamedTuple):
    row: Row
    key: str
    start: int
    end: int


class Follower:
    """Reads a stream, and on each later call only what is new in it. An error of the store loses no row."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage = storage
        self._folder = folder
        self._seen: dict[str, int] = {}

    def read(self, wanted: Callable[[str], bool] = lambda key: True) -> Iterator[Row]:
        """New rows, writer by writer."""
        for found in self._new_rows(filter(wanted, self._grown_segments())):
            self._seen[found.key] = found.end
            yield found.row

    def read_by_time(self) -> list[Row]:
        return sorted(next(self.batches_by_time(math.inf), []), key=lambda row: row["time"])

    def batches_by_time(self, batch_bytes: float = BATCH_BYTES) -> Iterator[list[Row]]:
        """For a stream of any length: it holds one batch, and one segment of each writer."""
        writers = itertools.groupby(self._grown_segments(), lambda key: key.rpartition("/")[0])
        streams = [self._new_rows(list(keys)) for _, keys in writers]
        merged = heapq.merge(*streams, key=lambda found: found.row["time"])
        while True:
            rows, reached, size = [], {}, 0
            while size < batch_bytes and (found := next(merged, None)):
                rows.append(found.row)
                reached[found.key] = found.end
                size += found.end - found.start
            if not rows:
                return
            self._seen |= reached
            yield rows

    def _grown_segments(self) -> list[str]:
        entries = self._storage.list(self._folder)
        return [entry.key for entry in entries if entry.size > self._seen.get(entry.key, 0)]

    def _new_rows(self, keys: Iterable[str]) -> Iterator[_Found]:
        for key in keys:
            end = self._seen.get(key, 0)
            try:
                lines = self._storage.read(key)[end:].splitlines(keepends=True)
            except MissingObject:
                continue
            for line in lines:
                start, end = end, end + len(line)
                try:
                    row = json.loads(line)
                except ValueError:
                    continue  # Segments are written without fsync, so a power cut may tear the last one.
                yield _Found(row, key, start, end)


def read_events(storage: Storage) -> list[Row]:
    return Follower(storage, "events").read_by_time()


def read_history(storage: Storage) -> list[Row]:
    """The `train` and `validation` rows by step, each once however often its step was run."""
    return merge_history(Follower(storage, "history").read())


def history_folder(generation: int) -> str:
    return f"history/{generation:08d}"


def read_voided(storage: Storage, generation: int, unwritten: Iterable[Row]) -> list[Row]:
    """The rows of that generation's history that a later one has rewound, or is about to in `unwritten`."""
    follower, boundary = Follower(storage, "history"), history_folder(generation + 1)
    later = [*follower.read(lambda key: key > boundary), *unwritten]
    rewinds = [row["step"] for row in later if row["kind"] == "rewind"]
    earlier = follower.read(lambda key: key < boundary) if rewinds else ()
    return [row for row in merge_history(earlier) if row["step"] > min(rewinds)]


def merge_history(as_written: Iterable[Row]) -> list[Row]:
    rows: dict[tuple[int, str], Row] = {}
    for row in as_written:
        if row["kind"] == "rewind":
            rows = {key: kept for key, kept in rows.items() if key[0] <= row["step"]}
        else:
            rows[row["step"], row["kind"]] = row
    return [rows[key] for key in sorted(rows)]


def encode_row(row: Row) -> bytes:
    return json.dumps(finite_or_none(row)).encode() + b"\n"


def finite_or_none(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: finite_or_none(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite_or_none(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
