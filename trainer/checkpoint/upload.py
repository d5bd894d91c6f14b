"""Takes one worker's share of a snapshot to the store, in a thread that uses no collective.

Each uploader but the first leaves a receipt with its checksums. The first collects them and commits.
"""

import hashlib
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from torch import Tensor

from trainer.process.counters import SharedCounters
from trainer.run.catalog import FROZEN, Catalog, Damaged, Manifest, StoredObject
from trainer.run.folder import RunFolder, read_record
from trainer.run.journal import EventLog
from trainer.run.records import Record
from trainer.storage import StorageError
from trainer.storage.parallel import parallel_map
from trainer.storage.retry import backoff
from trainer.tensors.shards import as_bytes

T = TypeVar("T")
PARALLEL_SHARDS = 4


class Receipt(Record):
    objects: tuple[StoredObject, ...]


@dataclass(frozen=True)
class Destination:
    run: RunFolder
    catalog: Catalog
    events: EventLog
    keep: int
    counters: SharedCounters = field(default_factory=SharedCounters)
    committing: threading.Lock = field(default_factory=lambda: threading.Lock())  # Late, for the simulation.
    """Orders commits, so that a replaced upload's manifest cannot land after its shards were cleared."""


class _Abandoned(Exception):
    pass


class Upload:
    def __init__(
        self,
        destination: Destination,
        draft: Manifest,
        share: Mapping[str, Tensor],
        *,
        position: int,
        uploaders: int,
        before_commit: Callable[[], None],
        superseded: threading.Event,
        verifies_frozen: bool = False,
    ) -> None:
        self._verifies_frozen = verifies_frozen
        self._to, self._draft, self._share = destination, draft, share
        self._position, self._uploaders = position, uploaders
        self._before_commit, self._superseded = before_commit, superseded
        self._abandoned = threading.Event()
        self._started = time.monotonic()
        self.done = self.is_void = False
        self.error: Exception | None = None
        """What it is retrying because of or, if no `StorageError`, what ended it."""
        self._thread = threading.Thread(target=self._run, name="checkpoint-upload", daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)

    def abandon(self) -> None:
        """The buffers may be overwritten at once: what is read from them now is never committed."""
        self._abandoned.set()

    def _run(self) -> None:
        try:
            objects = tuple(parallel_map(self._write_shard, list(self._share), PARALLEL_SHARDS))
            if self._position:
                receipt = Receipt(objects=objects).encode()
                self._insist(lambda: self._to.run.storage.write(self._receipt_key(self._position), receipt))
            else:
                for position in range(1, self._uploaders):
                    objects += self._await_receipt(position).objects
                self._commit(objects)
            self.error, self.done = None, True
        except _Abandoned:
            pass
        except Exception as error:  # Raised again in the training thread.
            self.error = error

    def _write_shard(self, name: str) -> StoredObject:
        data = as_bytes(self._share[name])
        digest = hashlib.sha256(data).hexdigest()
        name = f"{name}-{digest}.safetensors" if name.startswith(FROZEN) else f"{name}.safetensors"
        self._insist(lambda: self._to.run.storage.write(self._draft.id.key_of(name), data))
        return StoredObject(name=name, size=len(data), sha256=digest)

    def _await_receipt(self, position: int) -> Receipt:
        key, pauses = self._receipt_key(position), backoff(0.004, 1.0)
        while not (receipt := self._insist(lambda: read_record(self._to.run.storage, key, Receipt))):
            self._abandoned.wait(next(pauses))
        return receipt

    def _commit(self, objects: tuple[StoredObject, ...]) -> None:
        run = self._to.run
        frozen = self._insist(lambda: self._to.catalog.frozen_objects(self._draft.frozen))
        if self._verifies_frozen:
            frozen = [one for one in frozen if one in objects or self._insist(partial(self._is_intact, one))]
        if len(frozen) < len(self._draft.frozen):
            message = "The stored frozen weights are missing or damaged, so the next save stores them again"
            step = self._draft.step
            self._to.events.record(
                "checkpoint-lost", f"WARNING: Step {step} is not saved. {message}", step=step
            )
            self.is_void = True
            return
        own = [stored for stored in objects if not stored.name.startswith(FROZEN)]
        manifest = self._draft.replace(objects=(*sorted(own, key=lambda one: one.name), *frozen)).sealed()
        self._insist(self._before_commit)

        def commit() -> None:
            with self._to.committing:
                if self._abandoned.is_set():
                    raise _Abandoned
                if run.superseded(manifest.generation):
                    self._superseded.set()
                    raise _Abandoned
                run.storage.create(manifest.id.manifest_key, manifest.encode())

        self._insist(commit)
        seconds, counters = time.monotonic() - self._started, self._to.counters
        written = sum(stored.size for stored in objects)
        counters.checkpoint_bytes, counters.checkpoint_seconds = manifest.size, seconds
        counters.checkpoints += 1
        self._to.events.record(
            "checkpoint",
            f"Saved step {manifest.step} ({written / 2**20:.1f} MiB in {seconds:.2f} s)",
            step=manifest.step,
            bytes=manifest.size,
            written=written,
            seconds=seconds,
        )
        try:
            run.storage.delete(map(self._receipt_key, range(1, self._uploaders)))
            if not run.superseded(manifest.generation):
                self._to.catalog.prune(manifest.id, self._to.keep)
        except StorageError as error:
            self._to.events.record("storage-error", f"Clearing up after the save is unfinished: {error}")

    def _is_intact(self, stored: StoredObject) -> bool:
        try:
            self._to.catalog.read_object(self._draft.id, stored, memoryview(bytearray(stored.size)))
        except Damaged:
            return False
        return True

    def _insist(self, action: Callable[[], T]) -> T:
        pauses = backoff()
        while not self._abandoned.is_set():
            try:
                return action()
            except StorageError as error:
                if self.error is None:
                    self._to.counters.checkpoint_failures += 1
                    step = self._draft.step
                    self._to.events.record(
                        "storage-error", f"Saving step {step} is held up: {error}", step=step
                    )
                self.error = error
                self._abandoned.wait(next(pauses))
        raise _Abandoned

    def _receipt_key(self, position: int) -> str:
        return f"{self._draft.id.folder}/receipt-{position}.json"
