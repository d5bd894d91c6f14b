"""One Ray Train worker. It has no agent, so it keeps its own log and watches itself for hangs."""

import contextlib
import functools
import io
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Literal, TextIO

from components.node_log import NodeLog
from components.preparation import prepare
from components.ray_train import secrets
from components.ray_train.reports import Reports
from trainer.distributed.engine_group import engine_group
from trainer.distributed.group import Group
from trainer.errors import FatalError, GroupBroken
from trainer.loop.trainer import Trainer
from trainer.process.failures import describe_failure, locate
from trainer.process.status import Stop, WorkerStatus
from trainer.run.folder import Submission, open_submission
from trainer.run.records import Failure, Outcome
from trainer.standalone.training import train_in_group
from trainer.storage.publisher import Publisher

State = Literal["training", "done", "out"]
"""`out` is a worker that its peers must not wait for: it has failed, or has yet to begin."""


class Worker:
    def __init__(self) -> None:
        self.state: State = "out"
        self.status, self.group = WorkerStatus(), Group()
        self._reports = Reports()

    def run(self, submission: Submission) -> None:
        try:
            with _logged(submission), contextlib.ExitStack() as stack:
                try:
                    submission = stack.enter_context(prepare(submission)).submission
                    self.group, runtime = stack.enter_context(engine_group(submission.task_config))
                except FatalError as error:
                    submission.end(Outcome(state="failed", error=describe_failure(error, self.status)))
                    raise
                self.status.expect(submission.config.recovery.slow_timeout)
                threading.Thread(target=self._watch_for_hangs, args=(submission,), daemon=True).start()
                outcome = train_in_group(submission, self.group, runtime, on_ready=self._attach)
                self.status.wait_for_others()
                if outcome.state != "preempted":
                    self._reports.finish(self.group)
            self.state = "done"
        except BaseException:
            self.status.wait_for_others()
            self.state = "out"
            raise

    def _attach(self, trainer: Trainer, status: WorkerStatus) -> None:
        status.wait_for_others()
        self.status, self.state = status, "training"
        self._reports.start(trainer.reporter.progress.now)

    def _watch_for_hangs(self, submission: Submission) -> None:
        beat, since = None, 0.0
        while True:
            time.sleep(1.0)
            status = self.status
            if beat != (id(status), status.beat):
                beat, since = (id(status), status.beat), time.monotonic()
            elif time.monotonic() - since > status.allowance:
                message = f"The worker made no progress for {status.allowance:g} s"
                try:
                    submission.add_failure(locate(Failure(kind="hang", message=message), status))
                finally:
                    os._exit(1)


_worker = Worker()
"""A Ray Train worker is a process of its own. The controller reaches it only through functions."""


def train_worker(run_url: str, number: int) -> None:
    secrets.unpack_into_environment()
    submission = open_submission(run_url, number)
    if submission.outcome() is None:
        _worker.run(submission)


def wind_up(broken: bool) -> State:
    """Asks for a save: by the whole group at its next step or, if it is `broken`, by one survivor."""
    if broken:
        _worker.group.broken.set()
    else:
        _worker.status.ask_to_stop(Stop.LEAVE)
    return _worker.state


@contextlib.contextmanager
def _logged(submission: Submission) -> Iterator[None]:
    publisher = Publisher(submission.run.storage)
    log = NodeLog(publisher, submission.number, uuid.uuid4().hex[:12], echo=sys.stdout)
    write = functools.partial(log.write, f"{socket.gethostname()}/{os.environ.get('RANK', 0)}")
    try:
        with (
            contextlib.redirect_stdout(_Lines(write, sys.stdout)),
            contextlib.redirect_stderr(_Lines(write, sys.stderr)),
        ):
            yield
    except GroupBroken as error:
        write(str(error))
        raise
    except Exception as error:
        failure = describe_failure(error, WorkerStatus())
        write(failure.traceback or failure.message)
        raise
    finally:
        publisher.close()


class _Lines(io.TextIOWrapper):
    """A text stream that hands on whole lines. Bytes written to its `buffer` go to the original."""

    def __init__(self, take: Callable[[str], None], original: TextIO) -> None:
        super().__init__(io.FileIO(original.fileno(), "w", closefd=False), encoding="utf-8")
        self._take, self._unfinished = take, ""

    def write(self, text: str) -> int:
        *lines, unfinished = (self._unfinished + text).split("\n")
        self._unfinished = unfinished.rpartition("\r")[2]  # Of a progress bar, only its last state.
        for line in lines:
            self._take(line.rstrip("\r").rpartition("\r")[2])
        return len(text)
