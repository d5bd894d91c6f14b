"""Records a node's crashes. Too many set the node aside if they are its own, and else end the run."""

import contextlib
import time

from components.agent.quarantine import Quarantine
from components.agent.stopping import StopRequest
from components.lifecycle import budget
from components.node_log import NodeLog
from trainer.reporting.metrics.collector import NodeCollector
from trainer.run.folder import Submission
from trainer.run.journal import EventLog
from trainer.run.records import Failure
from trainer.storage import StorageError

_NOT_THE_NODES = "That has now been said of as many nodes as are left, so the fault is unlikely to be theirs."


class CrashRecorder:
    def __init__(
        self,
        submission: Submission,
        node: str,
        log: NodeLog,
        events: EventLog,
        metrics: NodeCollector,
        stop: StopRequest,
        quarantine: Quarantine,
    ) -> None:
        self._submission, self._node, self._stop = submission, node, stop
        self._log, self._events, self._metrics, self._quarantine = log, events, metrics, quarantine
        self._in_a_row: set[str] = set()
        """This node's incidents since the last worker that had completed a step."""

    def record(
        self, failure: Failure, local_rank: int, failed_starts: int = 0, *, has_stepped: bool = True
    ) -> int:
        """Returns the run's crashes in a row. `failed_starts` are those of this worker, in a row too."""
        trace = failure.traceback and self._log.masked(failure.traceback)
        failure = failure.replace(node=self._node, message=self._log.masked(failure.message), traceback=trace)
        with contextlib.suppress(StorageError):
            if failure.fault:
                is_set_aside = self._quarantine.accuse(failure.fault, failure)
                # Only after this node's record, so that the later of two at once sees both.
                if self._is_widespread(failure.finding):
                    message = f"{failure.message} {_NOT_THE_NODES}"
                    self._stop.fail(failure.replace(kind="fatal", fault=None, message=message))
                    return 0
                if is_set_aside or failure.fault == "slow":
                    return 0
        self._log.write(f"{self._node}/{local_rank}", f"{trace or ''}{failure}")
        self._metrics.count_crash(failure)
        self._events.record("crash", str(failure), quiet=True, failure=failure.model_dump())
        self._in_a_row = (set() if has_stepped else self._in_a_row) | {failure.incident}
        streak = [failure] * (failed_starts or 1)
        with contextlib.suppress(StorageError):
            streak = self._count_start(failure, failed_starts) if failed_starts else self._count(failure)
        if streak and failure.kind in budget.FATAL:
            self._stop.fail(failure)
        elif len(streak) > self._forgiven:
            self._stop.fail(streak[0])
        return len(streak)

    @property
    def _forgiven(self) -> int:
        return self._submission.config.recovery.max_failures

    def _is_widespread(self, finding: str) -> bool:
        if not finding:
            return False
        accused = 1 + sum(one.finding == finding for one in self._quarantine.others())
        progress, each = self._submission.progress(), self._submission.config.resources.workers_per_node
        return accused > 1 and accused * each >= (progress.world_size if progress else 0)

    def _count_start(self, failure: Failure, failed_starts: int) -> list[Failure]:
        """Empty if the run is not charged for it."""
        submission, is_fatal = self._submission, failure.kind in budget.FATAL
        # What goes wrong once a worker is in a group, such as a refused resume, is no matter of its node.
        is_own = failure.rank is None and (is_fatal or failed_starts > self._forgiven)
        if is_own and self._quarantine.accuse("start", failure):
            return []
        progress = submission.progress()
        if progress and budget.goes_on_regardless(progress, time.time(), submission.storage.refresh_seconds):
            return []
        submission.add_failure(
            failure.replace(incident=f"start {failed_starts}", step=progress and progress.step)
        )
        return budget.streak(self._charged())

    def _count(self, failure: Failure) -> list[Failure]:
        self._submission.add_failure(failure)
        failures = self._charged()
        is_own = budget.is_the_nodes_fault(failure, failures, len(self._in_a_row), self._forgiven)
        return [] if is_own and self._quarantine.accuse("crashes", failure) else budget.streak(failures)

    def _charged(self) -> list[Failure]:
        set_aside = {one.node for one in self._quarantine.others() if one.proven}
        return [one for one in self._submission.failures() if one.node not in set_aside]
