"""Splits work among all who need its result, and keeps that in the store for those who come later.

A claim only saves repeated work: the first result to be written counts. So a worker that falls silent is
simply overtaken, and a run that is stopped loses no more than the parts under way.
"""

import contextlib
import json
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from trainer.errors import ConfigError
from trainer.storage import MissingObject, Storage, StorageError
from trainer.storage.parallel import parallel_map
from trainer.storage.retry import backoff
from trainer.streaming import settings
from trainer.streaming.files.listing import name_of
from trainer.streaming.files.outages import outlast, pause

T = TypeVar("T")

SMALLEST_PART, MOST_PARTS = 4 * 2**20, 4096
SILENCE = 10.0
"""How long a claim may go without renewal."""
_NOTE = b"Indexes and tokens that runs share. Delete the whole folder if you like, while no run uses it.\n"


def in_parts(items: Sequence[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Items that are added at the end leave the earlier parts as they were, until the total doubles."""
    least = max(SMALLEST_PART, 1 << (sum(map(size_of, items)) // MOST_PARTS).bit_length())
    part: list[T] = []
    size = 0
    for item in items:
        part.append(item)
        if (size := size + size_of(item)) >= least:
            yield part
            part, size = [], 0
    if part:
        yield part


class Prepared:
    """The folder of one kind of result."""

    def __init__(self, kind: str) -> None:
        self._storage = _writable_place().child(kind)
        self.url = self._storage.url
        self._seen: dict[str, tuple[bytes | None, float]] = {}
        """Of others' claims: the content, and since when it has been that."""

    def results(self, jobs: Mapping[str, Callable[[], Any]], activity: str, threads: int) -> list[Any]:
        """What each job returned, here or elsewhere, as JSON gives it back. Its name must fix its result."""
        whole = f"{name_of(list(jobs))}.json"
        if (data := self._read(whole)) is None:
            done: dict[str, bytes] = {}
            progress, pauses = _Progress(activity, len(jobs)), backoff(0.05, 2)

            def attempt(name: str) -> None:
                if (result := self._read(f"parts/{name}.json") or self._try(name, jobs[name])) is not None:
                    done[name] = result
                    progress.show(len(done))

            while pending := [name for name in jobs if name not in done]:
                parallel_map(attempt, pending, threads)
                pause(next(pauses) if len(done) < len(jobs) else 0)
            self.put(whole, data := b"[" + b",".join(done[name] for name in jobs) + b"]")
        return list(json.loads(data))

    def put(self, key: str, data: bytes) -> None:
        self._ask(lambda: self._storage.create(key, data))

    def _try(self, name: str, job: Callable[[], Any]) -> bytes | None:
        claim, key = f"claims/{name}", f"parts/{name}.json"
        mark = secrets.token_hex().encode()
        if not self._ask(lambda: self._storage.create(claim, mark, durable=False)):
            content, now = self._read(claim), time.monotonic()
            if name not in self._seen or self._seen[name][0] != content:
                self._seen[name] = (content, now)
            if now - self._seen[name][1] < SILENCE:
                return None
        with self._renewing(claim):
            if self._read(key) is None:
                self.put(key, json.dumps(job()).encode())
        return self._read(key)

    @contextlib.contextmanager
    def _renewing(self, claim: str) -> Iterator[None]:
        over = threading.Event()

        def renew() -> None:
            while not over.wait(SILENCE / 4):
                with contextlib.suppress(StorageError):
                    self._storage.write(claim, secrets.token_hex().encode(), durable=False)

        threading.Thread(target=renew, name="claim", daemon=True).start()
        try:
            yield
        finally:
            over.set()
            with contextlib.suppress(StorageError):
                self._storage.delete([claim])

    def _read(self, key: str) -> bytes | None:
        with contextlib.suppress(MissingObject):
            return self._ask(lambda: self._storage.read(key))
        return None

    def _ask(self, request: Callable[[], T]) -> T:
        return outlast(request, remote=self._storage.metered)


class _Progress:
    def __init__(self, activity: str, parts: int) -> None:
        self._activity, self._parts, self._due = activity, parts, time.monotonic() + 5

    def show(self, done: int) -> None:
        if time.monotonic() > self._due:
            self._due = time.monotonic() + 30
            print(f"{self._activity}: {done} of {self._parts} parts are done", file=sys.stderr, flush=True)


def _writable_place() -> Storage:
    def marked(storage: Storage) -> Storage:
        try:
            storage.read("README")
        except MissingObject:
            storage.create("README", _NOTE)
        return storage

    for storage in map(settings.current().storage, settings.current().places_for_prepared):
        try:
            return outlast(lambda: marked(storage), remote=storage.metered)  # noqa: B023 (called at once)
        except StorageError as error:
            if error.is_passing:
                raise
            refusal = error
    raise ConfigError(f"There is no place for the data's index: {refusal}. Name one in streaming.prepared.")
