"""Streams of JSON lines (logs, events, history) on a store that cannot append.

Each writer has a folder of numbered segments, and rewrites its newest one until that is full.
"""

import json
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trainer.storage import MissingObject, Storage
from trainer.storage.publisher import Publisher

Row = dict[str, Any]
SEGMENT_BYTES = 64 * 1024


class Journal:
    def __init__(self, publisher: Publisher, folder: str) -> None:
        self._publisher = publisher
        self._folder = folder
        self._lock = threading.Lock()
        self._segment, self._size = 0, 0
        self._lines: list[bytes] = []
        self._appended, self._written = 0, 0

    @property
    def unwritten(self) -> int:
        return self._appended - self._written

    def append(self, row: Row) -> None:
        line = encode_row(row)
        with self._lock:
            if self._size >= SEGMENT_BYTES:
                self._segment, self._size, self._lines = self._segment + 1, 0, []
            self._lines.append(line)
            self._size += len(line)
            self._appended += 1
            lines, appended = self._lines, self._appended
            self._publisher.publish(
                f"{self._folder}/{self._segment:06d}.jsonl",
                lambda: b"".join(lines),
                lambda: setattr(self, "_written", appended),
            )


class EventLog:
    """Notable things that happened. Each is also printed, so that it shows in the logs."""

    def __init__(self, publisher: Publisher) -> None:
        self._journal = Journal(publisher, f"events/{uuid.uuid4().hex}")

    def record(self, kind: str, message: str, *, quiet: bool = False, **details: Any) -> None:
        self._journal.append({"time": time.time(), "kind": kind, "message": message, **details})
        if not quiet:
            print(message, flush=True)


class Follower:
    """Reads a stream, and on each later call only what is new in it."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage = storage
        self._folder = folder
        self._seen: dict[str, int] = {}

    def read(self, wanted: Callable[[str], bool] = lambda key: True) -> Iterator[Row]:
        """New rows, writer by writer."""
        for entry in self._storage.list(self._folder):
            seen = self._seen.get(entry.key, 0)
            if entry.size <= seen or not wanted(entry.key):
                continue
            try:
                data = self._storage.read(entry.key)
            except MissingObject:
                continue
            self._seen[entry.key] = max(seen, len(data))
            yield from _decode_rows(data[seen:].splitlines())

    def read_by_time(self) -> list[Row]:
        return sorted(self.read(), key=lambda row: row["time"])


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
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _decode_rows(lines: Iterable[bytes]) -> Iterator[Row]:
    for line in lines:
        try:
            yield json.loads(line)
        except ValueError:
            continue  # Segments are written without fsync, so a power cut may tear the last one.
