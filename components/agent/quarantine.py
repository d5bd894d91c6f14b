"""Sets this node aside when the fault is its own, and the run can do without it.

Whose fault it is shows in whether the same work succeeds elsewhere. Until then the node is only a suspect.
The agent stays, without workers, so that its scheduler does not start it again in the same place.
"""

import atexit
import contextlib
import math
import os
import time

from components.agent.stopping import StopRequest
from components.lifecycle import budget
from components.node_log import NodeLog
from components.rendezvous.network import Node
from trainer import webhook
from trainer.errors import Fault
from trainer.reporting.metrics.collector import NodeCollector
from trainer.run.folder import Submission
from trainer.run.journal import EventLog
from trainer.run.records import BadNode, Failure
from trainer.storage import StorageError

_PROVEN_BY_A_CHECK = ("differs", "replica", "audit", "slow")


class Quarantine:
    def __init__(
        self,
        submission: Submission,
        node: Node,
        log: NodeLog,
        events: EventLog,
        metrics: NodeCollector,
        stop: StopRequest,
    ) -> None:
        self._submission, self._node, self._stop = submission, node, stop
        self._log, self._events, self._metrics = log, events, metrics
        self._machine = os.environ.get("LAUNCHER_MACHINE")
        self._failure: Failure | None = None
        self._next_look, self._deadline = 0.0, math.inf
        self.record: BadNode | None = None
        with contextlib.suppress(StorageError):  # From an earlier life of this agent.
            for record in filter(self._is_own, submission.bad_nodes(unproven_too=True)):
                if record.proven and record.fault != "start":
                    self.record = record
                else:
                    submission.take_back(record)
        metrics.set_aside(self.record.fault if self.record else None)

    @property
    def stops_workers(self) -> bool:
        """A start costs the others nothing. So it is tried on, in case what it lacks comes back."""
        return self.record is not None and self.record.fault != "start"

    def others(self) -> list[BadNode]:
        return [one for one in self._submission.bad_nodes(unproven_too=True) if not self._is_own(one)]

    def accuse(self, fault: Fault, failure: Failure) -> bool:
        """Returns False, and does nothing, if the minimum of nodes would not remain."""
        if self.record and (self.stops_workers or fault == "start"):
            return True
        if not self._is_dispensable():
            return False
        record = BadNode(
            node=self._node.name,
            host=self._node.host,
            machine=self._machine,
            fault=fault,
            message=self._log.masked(failure.message),
            step=failure.step,
            finding=failure.finding,
            proven=False,
        )
        self._submission.set_aside(record)
        self.record, self._failure, self._next_look = record, failure, 0.0
        self._deadline = time.monotonic() + self._submission.config.recovery.min_nodes_timeout
        self.review()
        return True

    def review(self, *, at_once: bool = False) -> None:
        """Call it often. A suspect is convicted, or turns out to have met the run's own failure."""
        record, failure = self.record, self._failure
        if not record or record.proven or not failure or (time.monotonic() < self._next_look and not at_once):
            return
        self._next_look = time.monotonic() + self._submission.storage.refresh_seconds / 2
        with contextlib.suppress(StorageError):
            if record.fault in _PROVEN_BY_A_CHECK or self._has_succeeded_elsewhere(record):
                self._convict(record.replace(proven=True))
            elif not self._stop.how and (time.monotonic() > self._deadline or not self._is_dispensable()):
                self._stop.fail(failure)

    def started(self) -> None:
        """A worker has joined a group."""
        if (record := self.record) and record.fault == "start":
            with contextlib.suppress(StorageError):
                self._submission.take_back(record)
                self.record = None
                self._metrics.set_aside(None)
                if record.proven:
                    self._tell("taken-back", f"{self._node} has started after all, and trains again", record)

    def _convict(self, record: BadNode) -> None:
        self._submission.set_aside(record)
        self.record = record
        self._metrics.set_aside(record.fault)
        self._tell("set-aside", f"WARNING: The run goes on without {record}", record)
        # The node's workers have yet to be told to leave, so only its exit waits for the post.
        atexit.register(webhook.post(self._submission.run.url, "set-aside", f"goes on without {record}"))

    def _tell(self, kind: str, message: str, record: BadNode) -> None:
        self._log.write(self._node.name, message)
        self._events.record(
            kind, message, quiet=True, **record.model_dump(include={"node", "host", "fault", "step"})
        )

    def _has_succeeded_elsewhere(self, record: BadNode) -> bool:
        if self._stop.outcome and self._stop.outcome.state == "succeeded":
            return True
        progress = self._submission.progress()
        return progress is not None and (record.step is None or progress.step > record.step)

    def _is_dispensable(self) -> bool:
        submission, resources = self._submission, self._submission.config.resources
        fewest = submission.config.fewest_nodes
        if (submission.requests().nodes or resources.nodes.max) - len(self.others()) > fewest:
            return True
        # The scheduler may have replaced those that were set aside.
        progress = submission.progress()
        return (
            progress is not None
            and budget.goes_on_regardless(progress, time.time(), submission.storage.refresh_seconds)
            and progress.world_size > fewest * resources.workers_per_node
        )

    def _is_own(self, record: BadNode) -> bool:
        return record.place == (self._node.name, self._node.host, self._machine)
