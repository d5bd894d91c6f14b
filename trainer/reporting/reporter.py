"""Passes what the loop does on to the history, the progress record, the console, the metrics and the sinks.

Every worker keeps all of these up, and only rank 0 writes. So any survivor can take over.
"""

import contextlib
import time
from collections.abc import Sequence

from trainer.checkpoint.saver import Saver
from trainer.config.units import number_of
from trainer.distributed.group import Group
from trainer.process.counters import SharedCounters
from trainer.reporting import console
from trainer.reporting.history import History, training_row, validation_row
from trainer.reporting.metrics.readings import Readings
from trainer.reporting.outcome import write_outcome
from trainer.reporting.previews import publish_previews
from trainer.reporting.profiling import Profiler
from trainer.reporting.progress import ProgressTracker
from trainer.reporting.timing.meter import Meter
from trainer.run.folder import Submission
from trainer.run.journal import EventLog, Row
from trainer.run.records import Ledger, Progress, State
from trainer.sinks.processes import Sinks
from trainer.storage import StorageError
from trainer.storage.publisher import Publisher
from trainer.storage.retry import retry_for
from trainer.training.passes.result import StepResult
from trainer.training.state import TrainState
from trainer.training.validation import Validated
from trainer.training.workload import Workload

SECONDS_FOR_EXTRAS = 10.0
"""How long the outcome waits for the last events and previews."""


class Reporter:
    def __init__(
        self,
        submission: Submission,
        workload: Workload,
        state: TrainState,
        saver: Saver,
        publisher: Publisher,
        events: EventLog,
        counters: SharedCounters,
    ) -> None:
        self._submission, self._workload, self._state = submission, workload, state
        self._publisher, self.events = publisher, events
        self._progress_key = f"{submission.folder}/progress.json"
        self._group = Group()
        self._last_step: tuple[float, int] | None = None
        self.history = History(publisher)
        self.meter = Meter(submission, counters)
        self.progress = ProgressTracker(workload, state, saver, self.meter)
        self._readings = Readings(workload, state, counters, self.progress.now)
        self.sinks = Sinks(submission, events)
        self.profiler = Profiler(submission, publisher, workload.runtime.device)

    def attach(self, group: Group, unwritten: Sequence[Row]) -> None:
        self._group = group
        self.progress.attach(group)
        self.history.attach(group, unwritten)

    def describe_devices(self, devices: Sequence[tuple[str, float | None]]) -> None:
        known = self.progress.device
        self.progress.set_devices(devices)
        if self._writes and known != self.progress.device:
            precision = self._workload.runtime.precision
            self.events.record("device", f"Training on {self.progress.device} in {precision}")

    def go_live(self) -> None:
        """Once the group has its state."""
        self._readings.start()
        if self._writes:
            self._publish_progress()
            self.sinks.start()
        else:
            self.sinks.stop(patience=0)

    def detach(self) -> None:
        self.profiler.finish()
        self._readings.stop()
        self._publisher.withdraw(self._progress_key)

    def observe(self, unwritten_rows: int) -> None:
        """After every vote."""
        self.history.forget_all_but(unwritten_rows)
        for message, kind in self._workload.new_warnings():
            if self._writes:
                self.events.record(kind, f"WARNING: {message}")

    def rewind(self, saved: Ledger | None) -> None:
        """Voids the rows of steps that were lost with all their workers, and books the loss."""
        self.history.add({"kind": "rewind", "step": self._state.step})
        self.meter.start_cold(self._group, self._state.step, saved)
        if self._writes:
            # At once, or a crash within the second would have the same loss booked again.
            self._publish_progress()
            with contextlib.suppress(StorageError):
                self._flush_progress()

    def stepped(self, result: StepResult) -> None:
        self.meter.stepped(result)
        self.progress.stepped(result)
        self._readings.grad_norm = result.grad_norm
        now, step, workload = time.monotonic(), self._state.step, self._workload
        if self._last_step and self._last_step[1] != self._group.generation and self._writes:
            pause, workers = now - self._last_step[0], number_of(self._group.size, "worker")
            message = f"Step {step} done on {workers}, {pause:.2f} s after the one before"
            self.events.record("recovered", message, step=step, seconds=pause, world_size=self._group.size)
        self._last_step = (now, self._group.generation)
        if step == workload.total_steps or workload.plan.is_due(step, workload.config.logging.every):
            progress = self.progress.now()
            row = training_row(self._state, workload.plan, progress, result.grad_norm)
            self._readings.loss_scale = row.get("loss_scale")
            self._log(row, console.training_line(row, progress))

    def validated(self, validated: Validated) -> None:
        row = validation_row(self._state.step, self._workload.plan, validated.scores)
        self._log(row, console.validation_line(row))
        publish_previews(self._publisher, self._state.step, validated.previews)

    def conclude(self, state: State) -> None:
        patience = self._workload.config.checkpoint.max_age
        if not self._writes or retry_for(self._submission.outcome, patience):
            return
        self.profiler.finish()
        if state == "preempted":
            self.progress.activity = "preempted"
        progress = self.progress.now()
        early = " (stopped early)" if progress.stopped_early else ""
        message = f"Run {state} at step {progress.step} of {progress.total_steps}{early}"
        self.events.record(state, message, step=progress.step)
        self._publisher.publish(self._progress_key, progress.encode)
        retry_for(lambda: self._write_end(state, progress), patience)

    @property
    def _writes(self) -> bool:
        return self._group.rank == 0

    def _write_end(self, state: State, progress: Progress) -> None:
        self._flush_progress()
        self._publisher.settle(SECONDS_FOR_EXTRAS)
        self.sinks.stop()
        write_outcome(self._submission, state, progress)

    def _publish_progress(self) -> None:
        """On a timer, so that a long step or validation is not taken for a dead run."""
        self._publisher.keep_publishing(
            self._progress_key,
            lambda: self.progress.now().encode(),
            until=self._group.broken,
            done=self.profiler.look_for_request,
        )

    def _flush_progress(self) -> None:
        self._publisher.flush("history", "submissions")

    def _log(self, row: Row, line: str) -> None:
        self.history.add(row)
        if self._writes:
            print(line, flush=True)
