"""A script's progress and outcome. No node knows them alone, so each leaves a mark in the run's folder."""

import contextlib
import time
from collections.abc import Callable

from components.script.torchrun import Ended, Place
from trainer.config.units import number_of
from trainer.errors import FatalError
from trainer.process.status import Stop
from trainer.run.folder import Submission
from trainer.run.journal import EventLog
from trainer.run.records import Activity, Outcome, Progress
from trainer.storage import StorageError
from trainer.storage.publisher import Publisher

PERIOD_SECONDS = 1.0


class ScriptStatus:
    def __init__(self, submission: Submission, publisher: Publisher, log: Callable[[str], None]) -> None:
        self._submission, self._publisher, self._log = submission, publisher, log
        self._events = EventLog(publisher)
        self._key = f"{submission.folder}/progress.json"
        self._place: Place | None = None
        self._running = False
        self._finished: set[int] = set()
        self._next_look = 0.0
        self._last_heard, self._heard_at = 0.0, time.monotonic()

    def started(self, place: Place) -> None:
        if self._place is None or place.generation > self._place.generation:
            self._place, self._running, self._finished, self._next_look = place, True, set(), 0.0
            if place.node_rank == 0:
                size = f"{number_of(place.world_size, 'worker')} on {number_of(place.nodes, 'node')}"
                self._log(message := f"Running with {size}")
                facts = {"generation": place.generation, "world_size": place.world_size}
                self._events.record("script", message, quiet=True, **facts)

    def ended(self, worker: Ended) -> None:
        if self._place is None or worker.place.generation != self._place.generation:
            return
        if worker.finished:
            self._finished.add(worker.local_rank)
            self._next_look = 0.0
        else:
            self.idle()

    def idle(self) -> None:
        self._running = False

    def tick(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + PERIOD_SECONDS
        with contextlib.suppress(StorageError):
            if len(self._finished) == self._submission.config.resources.workers_per_node:
                if self._mark("finished"):
                    self._submission.end(Outcome(state="succeeded", progress=self._progress("training")))
                self._finished = set()
            if not self._running:
                self._watch_the_others()
                return
            self._heard_at = time.monotonic()
            if self._place and self._place.node_rank == 0:
                self._publisher.publish(self._key, self._progress("training").encode)

    def stopped(self, how: Stop) -> None:
        """The last node of the group to stop records that the run has."""
        self._publisher.flush("submissions")
        if self._place and not self._submission.outcome() and self._mark("stopped"):
            if how == Stop.CANCEL:
                self._submission.end(Outcome(state="cancelled", progress=self._progress("stopping")))
            else:
                self._submission.run.storage.write(self._key, self._progress("preempted").encode())

    def _mark(self, what: str) -> bool:
        """Whether every node of the group has now left this mark."""
        assert self._place
        storage, folder = self._submission.storage, f"{what}/{self._place.generation:08d}"
        storage.write(f"{folder}/{self._place.node_rank}", b"")
        return len(storage.list(folder)) >= self._place.nodes

    def _watch_the_others(self) -> None:
        progress, config = self._submission.progress(), self._submission.config
        if progress is None or progress.activity == "preempted":  # Still in the scheduler's queue.
            self._heard_at = time.monotonic()
        elif progress.activity == "training" and progress.time != self._last_heard:
            self._last_heard, self._heard_at = progress.time, time.monotonic()
        elif (quiet := time.monotonic() - self._heard_at) > config.recovery.min_nodes_timeout:
            raise FatalError(
                f"Fewer than the minimum of {config.resources.nodes.min} nodes were left for "
                f"{config.recovery.min_nodes_timeout:.0f} s (recovery.min_nodes_timeout)."
            )
        elif quiet > config.recovery.heartbeat_timeout and progress.activity == "training":
            waiting = progress.replace(activity="waiting for nodes", world_size=0)
            self._publisher.publish(self._key, waiting.encode)

    def _progress(self, activity: Activity) -> Progress:
        assert self._place
        return Progress(
            activity=activity, world_size=self._place.world_size, generation=self._place.generation
        )
