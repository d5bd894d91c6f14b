"""Records a node's crashes, and ends the run at one that is fatal or one too many."""

import contextlib
import sys
import time

from components.agent.stopping import StopRequest
from components.lifecycle import budget
from components.node_log import NodeLog
from trainer.reporting.metrics.collector import NodeCollector
from trainer.run.folder import Submission
from trainer.run.journal import EventLog
from trainer.run.records import Failure, Outcome
from trainer.storage import StorageError
from trainer.storage.retry import retry_for


class CrashRecorder:
    def __init__(
        self,
        submission: Submission,
        node: str,
        log: NodeLog,
        events: EventLog,
        metrics: NodeCollector,
        stop: StopRequest,
    ) -> None:
        self._submission, self._node, self._stop = submission, node, stop
        self._log, self._events, self._metrics = log, events, metrics

    def record(self, failure: Failure, local_rank: int, failed_starts: int = 0) -> int:
        """Returns the run's crashes in a row. `failed_starts` are those of this worker, in a row too."""
        submission, name = self._submission, self._node
        trace = failure.traceback and self._log.masked(failure.traceback)
        failure = failure.replace(node=name, message=self._log.masked(failure.message), traceback=trace)
        self._log.write(f"{name}/{local_rank}", f"{trace or ''}{failure}")
        self._metrics.count_crash(failure)
        self._events.record("crash", str(failure), quiet=True, failure=failure.model_dump())
        streak = [failure] * (failed_starts or 1)
        fatal = failure.kind in ("fatal", "config")
        with contextlib.suppress(StorageError):
            if failed_starts:
                progress = submission.progress()
                if progress and budget.goes_on_regardless(
                    progress, time.time(), submission.storage.refresh_seconds
                ):
                    return 0
                failure = failure.replace(incident=f"start {failed_starts}", step=progress and progress.step)
            submission.add_failure(failure)
            streak = budget.streak(submission.failures())
        if fatal or len(streak) > submission.config.recovery.max_failures:
            outcome = Outcome(state="failed", error=failure if fatal else streak[0])
            self._stop.end_with(outcome)
            record_failure(submission, outcome)
        return len(streak)


def record_failure(submission: Submission, outcome: Outcome) -> None:
    try:
        retry_for(lambda: submission.end(outcome), 2.0)
    except StorageError:
        print(f"The run failed, and its folder cannot be written to say so: {outcome.error}", file=sys.stderr)
