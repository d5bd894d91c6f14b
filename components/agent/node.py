"""One life of a node: it gets ready, runs the task's workers or the script, and says how that ended."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable

import psutil

from components.agent.crashes import CrashRecorder
from components.agent.quarantine import Quarantine
from components.agent.stopping import StopRequest, record_failure
from components.agent.workers import TICK_SECONDS, Workers
from components.node_log import NodeLog
from components.preparation import Interrupted, Prepared, check_version, prepare
from components.rendezvous.network import LivenessServer
from components.rendezvous.signing import fetch_key
from components.script.runner import ScriptRunner
from components.worker.environment import WORKER_DEFAULTS
from trainer.config.script import ScriptConfig
from trainer.errors import FatalError
from trainer.process.failures import describe_failure
from trainer.process.status import WorkerStatus
from trainer.reporting.metrics.collector import NodeCollector
from trainer.reporting.metrics.endpoint import serving
from trainer.run.folder import Submission, open_submission
from trainer.run.journal import EventLog
from trainer.run.records import Outcome
from trainer.storage import StorageError
from trainer.storage.publisher import Publisher
from trainer.storage.retry import retry_for


def run_node(run_url: str, number: int, name: str, nodes_on_host: int = 1) -> int:
    submission = open_submission(run_url, number)
    publisher = Publisher(submission.run.storage, _longest_pause(submission))
    try:
        check_version(submission)
        os.environ.update(WORKER_DEFAULTS | dict(os.environ) | submission.config.env)
        return Agent(submission, name, nodes_on_host, publisher).run()
    except FatalError as error:
        record_failure(submission, Outcome(state="failed", error=describe_failure(error, WorkerStatus())))
        raise
    finally:
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
        publisher.close()


class Agent:
    def __init__(self, submission: Submission, name: str, nodes_on_host: int, publisher: Publisher) -> None:
        config = submission.config
        self._submission, self._nodes_on_host, self._publisher = submission, nodes_on_host, publisher
        key = retry_for(lambda: fetch_key(submission.run, submission.number), 60.0)
        self._liveness = liveness = LivenessServer(name, config.resources.workers_per_node, key)
        self._node = liveness.node
        self._log = NodeLog(publisher, submission.number, self._node.id)
        self._metrics = NodeCollector(config.name, name, config.resources.gpus_per_node)
        self._stop = StopRequest(submission)
        parts = (self._log, EventLog(publisher), self._metrics, self._stop)
        self._quarantine = Quarantine(submission, self._node, *parts)
        self._crashes = CrashRecorder(submission, name, *parts, self._quarantine)
        self._workers = Workers(
            liveness, nodes_on_host, self._log, self._metrics, self._stop, self._crashes, self._quarantine
        )

    def run(self) -> int:
        self._stop.listen(self._workers.places)
        log = functools.partial(self._log.write, self._node.name)
        address, in_use = self._node.addresses[0], lambda: self._liveness.address
        with (
            contextlib.suppress(Interrupted),
            serving(self._metrics, self._submission, self._publisher, address, log, in_use),
        ):
            if not self._quarantine.stops_workers:
                self._work(log)
            while not self._stop.how:
                self._quarantine.review()
                time.sleep(TICK_SECONDS)
        self._stop.look_at_folder()
        self._quarantine.review(at_once=True)
        return self._stop.exit_code()

    def _work(self, log: Callable[[str], None]) -> None:
        """Until the node is to stop, or has failed to get ready and is set aside."""
        with contextlib.ExitStack() as stack:
            try:
                ready = stack.enter_context(prepare(self._submission, log, lambda: bool(self._stop.how)))
            except FatalError as error:
                with contextlib.suppress(StorageError):
                    if self._quarantine.accuse("setup", describe_failure(error, WorkerStatus())):
                        return
                raise
            if isinstance(ready.submission.config, ScriptConfig):
                self._run_script(ready)
            else:
                self._workers.run(ready.submission)

    def _run_script(self, ready: Prepared) -> None:
        ScriptRunner(
            ready,
            self._node.name,
            self._nodes_on_host,
            self._publisher,
            log=self._log.write,
            stop=lambda: (self._stop.how, self._stop.deadline),
            count=self._crashes.record,
        ).run()


def _longest_pause(submission: Submission) -> float:
    """A script's idle nodes take its group for dead if its progress stands still for a heartbeat timeout."""
    with contextlib.suppress(ValueError):  # `check_version` explains a spec that cannot be read.
        if isinstance(submission.config, ScriptConfig):
            return submission.config.recovery.heartbeat_timeout / 2
    return math.inf
