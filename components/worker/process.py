"""A worker process from its fork to its exit."""

import faulthandler
import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from components.lifecycle import lifeline
from components.worker import drill_notes
from components.worker.assignment import Assignment
from components.worker.training import Worker
from trainer.process import stop_signals
from trainer.process.failures import describe_failure
from trainer.process.status import WorkerStatus
from trainer.run.folder import RunFolder, Submission
from trainer.storage import open_storage
from trainer.storage.publisher import Publisher
from trainer.streaming import settings as streaming


def main(
    assignment: Assignment, status: WorkerStatus, output: Connection, report: Connection, agent: Connection
) -> NoReturn:
    _become_worker(output, report, agent)
    run = RunFolder(open_storage(assignment.run_url))
    publisher = Publisher(run.storage)
    try:
        with stop_signals.handled_by(status.ask_to_stop):
            drill = os.environ.get(drill_notes.VARIABLE)
            observer = drill_notes.DrillNotes(Path(drill)) if drill else None
            submission = Submission(run, assignment.submitted)
            streaming.use(streaming.of_worker(submission, status))
            code = Worker(submission, assignment, status, publisher, observer).run()
        status.returned = True
    except BaseException as error:
        failure = describe_failure(error, status)
        if isinstance(error, SystemExit):
            failure = failure.replace(message=f"{failure.message} (the task exited before the run was over)")
        with open(report.fileno(), "wb", closefd=False) as stream:
            stream.write(failure.encode())
        code = 1
    publisher.close(patience=2.0)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # An orderly exit would wait for the collectives of dropped groups.


def _become_worker(output: Connection, report: Connection, agent: Connection) -> None:
    # A group of its own, so that its loader processes, and the sockets they hold, end with it.
    os.setpgid(0, 0)
    lifeline.hold_in_kernel(agent.fileno())
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output.fileno(), stream.fileno())
    faulthandler.enable(report.fileno(), all_threads=False)
    faulthandler.register(signal.SIGUSR2, report.fileno(), all_threads=False)
    # A task's own processes should start as they would in a script.
    multiprocessing.set_start_method(None, force=True)
