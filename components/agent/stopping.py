"""Whether a node is to stop, and by when. It learns that from signals and from the run's folder."""

import contextlib
import math
import signal
import sys
import threading
import time
from collections.abc import Callable

from components.lifecycle import exit_codes
from trainer.config.script import ScriptConfig
from trainer.process import stop_signals
from trainer.process.status import Stop
from trainer.run.catalog import Catalog
from trainer.run.folder import Submission
from trainer.run.records import Failure, Outcome
from trainer.storage import StorageError
from trainer.storage.retry import retry_for

FOLDER_POLL_SECONDS = 1.0
SECONDS_TO_WIND_UP = 10.0
"""What is left to workers once the run has an outcome, and nothing more to save."""

Places = set[tuple[int, int]]
"""The generation and rank of each of a node's workers that is in a group."""


class StopRequest:
    def __init__(self, submission: Submission) -> None:
        self._submission, self._grace_period = submission, submission.config.recovery.grace_period
        self.how, self.deadline = Stop.NO, math.inf
        self.outcome: Outcome | None = None

    def listen(self, places: Callable[[], Places]) -> None:
        for number, how in stop_signals.STOP_SIGNALS.items():
            signal.signal(number, lambda *_, how=how: self._ask(how, self._grace_period))
        stop_signals.let_in()
        self.look_at_folder()
        threading.Thread(target=self._watch_folder, args=(places,), name="folder-watch", daemon=True).start()

    def end_with(self, outcome: Outcome) -> None:
        self.outcome = outcome
        if self._submission.run.found_deleted:
            seconds = 0.0
        elif outcome.state in ("succeeded", "cancelled") or isinstance(self._submission.config, ScriptConfig):
            seconds = SECONDS_TO_WIND_UP
        else:
            seconds = self._grace_period
        self._ask(Stop.CANCEL, seconds)

    def fail(self, failure: Failure) -> None:
        self.end_with(outcome := Outcome(state="failed", error=failure))
        record_failure(self._submission, outcome)

    def look_at_folder(self) -> None:
        with contextlib.suppress(StorageError):
            if outcome := self.outcome or self._submission.outcome():
                self.end_with(outcome)
            elif self._submission.requests().cancel:
                self._ask(Stop.CANCEL, self._grace_period)

    def exit_code(self) -> int:
        if self.outcome:
            return exit_codes.FAILED if self.outcome.state == "failed" else exit_codes.OVER
        return exit_codes.OVER if self.how == Stop.CANCEL else exit_codes.LEFT

    def _watch_folder(self, current_places: Callable[[], Places]) -> None:
        """A steady group needs few reads: one worker's vote cancels all, and a failure breaks the group."""
        period, before = self._submission.storage.refresh_seconds, current_places()
        changed = looked = time.monotonic()
        while not self.outcome:
            time.sleep(FOLDER_POLL_SECONDS)
            now, places = time.monotonic(), current_places()
            if places != before or not places:
                before, changed = places, now
            if now - changed < period or now - looked >= period:
                looked = now
                self.look_at_folder()
            elif any(rank == 0 for _, rank in places):
                self._look_for_cancel()
        self._wait_until_saved(self.outcome)
        self._ask(Stop.CANCEL, 0.0)

    def _wait_until_saved(self, outcome: Outcome) -> None:
        """A worker that stays on after the run's last step is saved is hung, or has no state."""
        period, unsaved_at = self._submission.storage.refresh_seconds, time.monotonic()
        while time.monotonic() - unsaved_at < SECONDS_TO_WIND_UP + period:
            time.sleep(period)
            if not self._is_saved(outcome):
                unsaved_at = time.monotonic()

    def _is_saved(self, outcome: Outcome) -> bool:
        try:
            progress, saved = self._submission.progress(), Catalog(self._submission.run.storage).committed()
        except StorageError:
            return False
        in_flight = (outcome.error and outcome.error.step) or 0
        return (saved[0].step if saved else 0) >= max(progress.step if progress else 0, in_flight - 1)

    def _look_for_cancel(self) -> None:
        with contextlib.suppress(StorageError):
            if self._submission.has_cancel_mark():
                self._ask(Stop.CANCEL, self._grace_period)

    def _ask(self, how: Stop, seconds: float) -> None:
        self.how, self.deadline = max(self.how, how), min(self.deadline, time.monotonic() + seconds)


def record_failure(submission: Submission, outcome: Outcome) -> None:
    try:
        retry_for(lambda: submission.end(outcome), 2.0)
    except StorageError:
        print(f"The run failed, and its folder cannot be written to say so: {outcome.error}", file=sys.stderr)
