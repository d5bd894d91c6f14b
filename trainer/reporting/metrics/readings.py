"""Keeps a worker's reading fresh from a thread, so that a step pays nothing for it."""

import itertools
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

from trainer.process.counters import Reading, SharedCounters
from trainer.run.records import Progress

if TYPE_CHECKING:
    from trainer.training.state import TrainState
    from trainer.training.workload import Workload

T = TypeVar("T")
PERIOD_SECONDS = 0.5
MOST_NAMES = 200
"""Of each kind. A task that makes up a name at every step must not flood Prometheus."""
LONGEST_NAME = 120


class Readings:
    """It reads only numbers that are on the host already, so it never waits for a device."""

    def __init__(
        self,
        workload: "Workload",
        state: "TrainState",
        counters: SharedCounters,
        progress: Callable[[], Progress],
    ) -> None:
        self._workload, self._state, self._counters, self._progress = workload, state, counters, progress
        self._stopped = threading.Event()
        self._checkpoint_steps: int | None = None
        if (every := workload.config.checkpoint.every).unit != "seconds":
            self._checkpoint_steps = workload.plan.steps_in(every)
        self.grad_norm: float | None = None
        self.loss_scale: float | None = None

    def start(self) -> None:
        self._stopped = threading.Event()
        self._counters.show(self._take())
        self._counters.in_group = True
        threading.Thread(target=self._renew, args=(self._stopped,), name="readings", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._counters.in_group = False

    def _renew(self, stopped: threading.Event) -> None:
        while not stopped.wait(PERIOD_SECONDS):
            self._counters.show(self._take())

    def _take(self) -> Reading:
        progress, state = self._progress(), self._state
        averages = {name: total / count for name, (total, count) in state.board.smoothed.copy().items()}
        return Reading(
            progress=progress.replace(validation=bounded(progress.validation), best=bounded(progress.best)),
            terms=tuple((*self._source_and_term(name), mean) for name, mean in bounded(averages).items()),
            rates=bounded({name: rate for name, rate in state.rates().items() if isinstance(rate, float)}),
            grad_norm=self.grad_norm,
            loss_scale=self.loss_scale,
            checkpoint_interval=self._checkpoint_interval(progress),
        )

    def _source_and_term(self, name: str) -> tuple[str, str]:
        for source in self._workload.plan.sources:
            if name.startswith(f"{source}/"):
                return source, name.removeprefix(f"{source}/")
        return "default", name

    def _checkpoint_interval(self, progress: Progress) -> float | None:
        if self._checkpoint_steps is None:
            return float(self._workload.config.checkpoint.every.amount)
        steps_left = self._workload.total_steps - progress.step
        if not progress.seconds_left or steps_left <= 0:
            return None
        return self._checkpoint_steps * progress.seconds_left / steps_left


def bounded(values: Mapping[str, T]) -> dict[str, T]:
    """The first names, so that the same ones stay as more turn up."""
    return {name[:LONGEST_NAME]: value for name, value in itertools.islice(values.items(), MOST_NAMES)}
