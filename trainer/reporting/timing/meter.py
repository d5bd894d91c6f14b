"""A worker's stopwatch. Each lap is charged to one phase, so the phases add up to the wall time."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from trainer.process.counters import PHASES, SharedCounters
from trainer.reporting.timing.ledger import recovered, reopen
from trainer.run.folder import Submission
from trainer.run.records import Ledger
from trainer.storage.retry import retry_for

if TYPE_CHECKING:
    from trainer.distributed.group import Group
    from trainer.training.passes.result import StepResult

_DATA, _COMPUTE, _COMMUNICATION, _CHECKPOINT = map(
    PHASES.index, ("data", "compute", "communication", "checkpoint")
)


class Meter:
    """Every worker keeps the run's ledger, so any survivor can hand it to the next group."""

    def __init__(self, submission: Submission, counters: SharedCounters) -> None:
        self._submission, self._counters, self._seconds = submission, counters, counters.seconds
        self._started = time.time()
        self._lap_started = self._stood_at = time.monotonic()
        self._leads, self._step, self._saving = False, 0, 0.0
        self._opening = (Ledger(), list(self._seconds))
        """The ledger as this group took it over, and the counters at that moment."""

    def stepped(self, result: "StepResult") -> None:
        now, seconds, counters = time.monotonic(), self._seconds, self._counters
        saving, self._saving = self._saving, 0.0
        communication = max(0.0, result.communication_seconds - saving)
        seconds[_DATA] += result.data_seconds
        seconds[_CHECKPOINT] += saving
        seconds[_COMMUNICATION] += communication
        seconds[_COMPUTE] += now - self._lap_started - result.data_seconds - communication - saving
        self._lap_started, self._step = now, result.plan.step
        counters.own_steps += 1
        counters.own_micro_batches += result.own_micro_batches
        if self._leads:
            counters.steps += 1
            counters.samples += result.plan.samples
            counters.units += result.count
            counters.skipped_updates += result.skipped

    def charge(self, phase: str) -> None:
        """Ends a lap that was no step."""
        now = time.monotonic()
        self._seconds[PHASES.index(phase)] += now - self._lap_started
        self._lap_started = now

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        self._counters.validating = True
        try:
            yield
            self.charge("validation")
        finally:
            self._counters.validating = False

    @contextlib.contextmanager
    def saving_within_a_step(self) -> Iterator[None]:
        """The step takes that wait for part of its communication."""
        started = time.monotonic()
        yield
        self._saving = time.monotonic() - started

    def ledger(self) -> Ledger:
        """As of the last lap's end."""
        opening, before = self._opening
        spent = {phase: self._seconds[index] - before[index] for index, phase in enumerate(PHASES)}
        return opening.replace(
            step=self._step,
            time=time.time() - (time.monotonic() - self._lap_started),
            seconds=opening.seconds
            | {phase: opening.seconds.get(phase, 0.0) + spent[phase] for phase in spent},
            last_recovery_seconds=opening.last_recovery_seconds + spent["recovery"],
        )

    def summary(self, group: "Group") -> dict[str, Any]:
        """What the next group needs to know of this worker. It has no time of day, since clocks differ."""
        self._stood_at = time.monotonic()
        pause = self._stood_at - self._lap_started
        return {"ledger": self.ledger().model_dump_json(), "pause": pause, "cause": group.cause}

    def take_over(self, group: "Group", summary: dict[str, Any]) -> None:
        """Goes on from the ledger of the worker whose state the group took."""
        ledger = Ledger.model_validate_json(summary["ledger"])
        pause, cause = summary["pause"] + time.monotonic() - self._stood_at, summary["cause"]
        self._open(group, recovered(ledger, cause, pause) if cause else ledger.charged("recovery", pause))

    def start_cold(self, group: "Group", step: int, saved: Ledger | None) -> None:
        """Goes on from what the run's folder and the restored checkpoint remember."""

        def from_folder() -> str:
            started = self._counters.node_started or self._started
            return reopen(self._submission, saved, step, started, time.time()).model_dump_json()

        patience = self._submission.task_config.checkpoint.max_age
        self._open(group, Ledger.model_validate_json(group.decide(lambda: retry_for(from_folder, patience))))

    def _open(self, group: "Group", ledger: Ledger) -> None:
        self._leads, self._step, self._lap_started = group.rank == 0, ledger.step, time.monotonic()
        self._saving = 0.0
        ledger = ledger.replace(submission=self._submission.number, generation=group.generation)
        self._opening = (ledger, list(self._seconds))
