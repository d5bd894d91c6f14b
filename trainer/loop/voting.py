"""What a worker wants at a step boundary. All act on the sum of their votes, and so act alike."""

import contextlib
import time
from collections.abc import Callable

from trainer.checkpoint.saver import Saver
from trainer.distributed.group import Group
from trainer.distributed.tally import Votes
from trainer.loop.balancer import Balancer
from trainer.process.status import Stop, WorkerStatus
from trainer.reporting.reporter import Reporter
from trainer.run.folder import DamagedRecord, Submission
from trainer.storage import StorageError
from trainer.training.state import TrainState


class Voter:
    def __init__(
        self,
        submission: Submission,
        state: TrainState,
        status: WorkerStatus,
        saver: Saver,
        reporter: Reporter,
        balancer: Balancer,
        holds: Callable[[int], bool],
    ) -> None:
        self._state, self._status, self._saver, self._reporter = state, status, saver, reporter
        self._balancer, self._holds = balancer, holds
        self.group = Group()
        self.has_failed = self.has_failed_for_good = False
        self.voted_to_leave = False
        self.counted_at = time.monotonic()
        self.deadly_steps: set[int | None] = set()
        """A step that has killed a worker may kill all the others, and the dead cannot save."""
        with contextlib.suppress(StorageError, DamagedRecord):
            self.deadly_steps = {failure.step for failure in submission.failures() if not failure.fault}

    def cast(self, step: int) -> Votes:
        """For the boundary after that step."""
        stop, saver = self._status.stop, self._saver
        self.voted_to_leave = stop == Stop.LEAVE or self.has_failed
        return Votes(
            leaving=self.voted_to_leave,
            cancelled=stop == Stop.CANCEL,
            newcomers=self.group.newcomers.is_set(),
            save_timer_rang=saver.timer.rang,
            saving=saver.busy,
            save_overdue=saver.timer.overdue,
            save_error_changed=saver.error_changed,
            unwritten_rows=self._reporter.history.unwritten_count,
            held=self._holds(step),
            failed=self.has_failed,
            save_first=self.has_failed_for_good or step + 1 in self.deadly_steps,
            paces_due=self._balancer.is_due,
            save_is_void=saver.is_void,
        )

    def poll(self) -> Votes:
        """Outside a step, which carries its own."""
        self._status.wait_for_others()
        votes = Votes(*self.group.sum(self.cast(self._state.step)))
        self._reporter.observe(int(votes.unwritten_rows))
        self.follow(votes)
        return votes

    def follow(self, votes: Votes) -> None:
        self.counted_at = time.monotonic()
        if votes.save_error_changed:
            self._status.wait_for_others()
            self._saver.share_errors(self.group)
        self._saver.observe(bool(votes.saving), bool(votes.save_is_void))
