"""Reports the run's progress to Ray Train.

`ray.train.report` is a barrier that also waits for the controller's next poll. In the loop it would slow
training down, and trap the survivors of a lost peer before they could save. So a thread makes the calls.
"""

import logging
import threading
from collections.abc import Callable
from typing import Any

import ray.train

from trainer.distributed.group import Group
from trainer.run.records import Progress

_PERIOD_SECONDS = 1.0


class Reports:
    def __init__(self) -> None:
        self._begun = 0
        self._total: int | None = None
        self._lock, self._finishing = threading.Lock(), threading.Event()

    def start(self, progress: Callable[[], Progress]) -> None:
        for handler in logging.root.handlers:  # Ray would print every report of every worker.
            handler.addFilter(lambda record: not str(record.msg).startswith("Reporting training result"))
        self._thread = threading.Thread(target=self._run, args=(progress,), name="reports", daemon=True)
        self._thread.start()

    def finish(self, group: Group) -> None:
        """Ends with a report of the final state. Every worker must have made as many as the others."""
        with self._lock:
            self._total = max(group.gather(self._begun)) + 1
        self._finishing.set()
        self._thread.join()

    def _run(self, progress: Callable[[], Progress]) -> None:
        reported_step = 0
        while self._begun != self._total:
            self._finishing.wait(_PERIOD_SECONDS)
            with self._lock:
                now = progress()
                if now.step == reported_step and self._total is None:
                    continue
                self._begun, reported_step = self._begun + 1, now.step
            ray.train.report(metrics_of(now))


def metrics_of(progress: Progress) -> dict[str, Any]:
    facts = progress.model_dump(include={"step", "samples", "world_size", "loss", "samples_per_second"})
    return facts | {f"validation/{name}": score for name, score in progress.validation.items()}
