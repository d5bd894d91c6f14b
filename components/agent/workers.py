"""Keeps a task's workers running on one node, each replaced alone."""

import time
from dataclasses import dataclass
from multiprocessing.connection import wait

from components.agent.crashes import CrashRecorder
from components.agent.quarantine import Quarantine
from components.agent.stopping import Places, StopRequest
from components.agent.worker_process import WorkerProcess
from components.lifecycle import budget
from components.node_log import NodeLog
from components.rendezvous.network import LivenessServer
from components.worker.assignment import Assignment
from trainer.errors import FatalError
from trainer.process.failures import describe_failure
from trainer.process.status import Stop, WorkerStatus
from trainer.reporting.metrics.collector import NodeCollector
from trainer.run.folder import Submission
from trainer.run.records import Failure
from trainer.storage import StorageError

TICK_SECONDS = 0.1


@dataclass
class Slot:
    local_rank: int
    worker: WorkerProcess | None = None
    start_at: float = 0.0
    starts: int = 0
    failed_starts: int = 0


class Workers:
    def __init__(
        self,
        liveness: LivenessServer,
        nodes_on_host: int,
        log: NodeLog,
        metrics: NodeCollector,
        stop: StopRequest,
        crashes: CrashRecorder,
        quarantine: Quarantine,
    ) -> None:
        self._liveness, self._nodes_on_host, self._quarantine = liveness, nodes_on_host, quarantine
        self._log, self._metrics, self._stop, self._crashes = log, metrics, stop, crashes
        self._slots = [Slot(rank) for rank in range(liveness.node.workers)]

    def run(self, submission: Submission) -> None:
        """Until the node is to stop, and its workers are gone."""
        while not self._stop.how or self._running():
            for slot in self._slots:
                self._tend(slot, submission)
            self._quarantine.review()
            wait([worker.process.sentinel for worker in self._running()], TICK_SECONDS)

    def places(self) -> Places:
        statuses = (worker.status for worker in self._running())
        return {(status.generation, status.rank) for status in statuses if status.counters.in_group}

    def _tend(self, slot: Slot, submission: Submission) -> None:
        worker = slot.worker
        how = self._stop.how or (Stop.LEAVE if self._quarantine.stops_workers else Stop.NO)
        if worker is None:
            if not how and time.monotonic() >= slot.start_at:
                self._start(slot, submission)
        elif worker.process.exitcode is not None:
            self._clear_away(slot, worker)
        else:
            worker.status.ask_to_stop(how)
            worker.check(submission.config.recovery.heartbeat_timeout)
            # One that has never been in a group has nothing to save.
            if how and (not worker.status.generation or time.monotonic() > self._stop.deadline):
                worker.dismiss()
            if slot.failed_starts and worker.status.has_state:
                slot.failed_starts = 0
                if not any(other.failed_starts for other in self._slots):
                    self._quarantine.started()

    def _start(self, slot: Slot, submission: Submission) -> None:
        node = self._liveness.node
        slot.starts += 1
        member_id = f"{node.id}-{slot.local_rank:03d}-{slot.starts}"
        workers_on_host = len(self._slots) * self._nodes_on_host
        assignment = Assignment(
            submission.run.url, submission.record, node, member_id, slot.local_rank, workers_on_host
        )
        source = f"{node.name}/{slot.local_rank}"
        self._liveness.living |= {member_id}
        try:
            slot.worker = WorkerProcess(assignment, lambda text: self._log.write(source, text))
        except (FatalError, OSError, StorageError) as error:  # The node's other workers still have to save.
            self._liveness.living -= {member_id}
            slot.failed_starts += 1
            self._count(slot, describe_failure(error, WorkerStatus()), has_stepped=False)
            return
        self._metrics.add_worker(slot.local_rank, slot.worker.status)

    def _clear_away(self, slot: Slot, worker: WorkerProcess) -> None:
        # First of all, since the survivors' regroup waits for this news.
        self._liveness.living -= {worker.assignment.member_id}
        worker.kill()
        slot.worker, failure = None, worker.reap()
        self._metrics.remove_worker(slot.local_rank)
        slot.failed_starts = 0 if worker.status.has_state else slot.failed_starts + 1
        self._stop.look_at_folder()
        if failure and not self._stop.outcome:
            self._count(slot, failure, has_stepped=worker.status.counters.own_steps > 0)

    def _count(self, slot: Slot, failure: Failure, *, has_stepped: bool) -> None:
        crashes = self._crashes.record(failure, slot.local_rank, slot.failed_starts, has_stepped=has_stepped)
        slot.start_at = time.monotonic() + budget.backoff_seconds(max(crashes, slot.failed_starts))

    def _running(self) -> list[WorkerProcess]:
        return [worker for slot in self._slots if (worker := slot.worker)]
