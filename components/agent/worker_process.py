"""The agent's hold on one worker: starting it, noticing that it hangs, and saying why it died."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import RawValue

import psutil

from components.lifecycle import exit_codes
from components.lifecycle.oom import oom_kills
from components.preparation.node import restore_files
from components.worker.assignment import Assignment
from trainer.process.failures import LESS_MEMORY, locate
from trainer.process.status import WorkerStatus
from trainer.run.records import Failure

_LONGEST_TICK = 0.5
"""No more of a gap between two looks counts against a worker: the whole node may have been paused."""


def _run_worker(assignment: Assignment, status: WorkerStatus, *pipes: Connection) -> None:
    from components.worker.process import main  # The agent itself does without torch.

    main(assignment, status, *pipes)


class WorkerProcess:
    def __init__(self, assignment: Assignment, log: Callable[[str], None]) -> None:
        self.assignment = assignment
        self.status: WorkerStatus = RawValue(WorkerStatus)
        self.status.wait_for_others()
        self._report = bytearray()
        self._verdict: Failure | None = None
        self._dismissed = False
        self._oom_kills = oom_kills()
        self._beat, self._stuck_for, self._frozen_for = 0, 0.0, 0.0

        restore_files()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["components.worker.warm"])
        output, output_end = context.Pipe(duplex=False)
        report, report_end = context.Pipe(duplex=False)
        lifeline_end, self._lifeline = context.Pipe(duplex=False)
        with output_end, report_end, lifeline_end:
            self.process = context.Process(
                target=_run_worker, args=(assignment, self.status, output_end, report_end, lifeline_end)
            )
            self.process.start()
        assert self.process.pid
        self.pid = self.process.pid
        self._looked = time.monotonic()
        self._readers = [
            _read_lines(output, lambda line: log(line.decode(errors="replace").rstrip("\r\n"))),
            _read_lines(report, self._report.extend),
        ]

    def check(self, heartbeat_timeout: float) -> None:
        """Kills the worker if it is stuck or frozen."""
        now = time.monotonic()
        tick, self._looked = min(now - self._looked, _LONGEST_TICK), now
        self._stuck_for = self._stuck_for + tick if self._beat == self.status.beat else 0.0
        self._frozen_for = self._frozen_for + tick if self._is_frozen() else 0.0
        self._beat = self.status.beat
        if self._frozen_for > heartbeat_timeout:
            self._condemn(f"The worker was frozen for {heartbeat_timeout:g} s")
        elif self._stuck_for > (allowance := self.status.allowance) and self._beat == self.status.beat:
            self._ask_for_stack()
            self._condemn(f"The worker hung: it made no progress for {allowance:g} s")

    def dismiss(self) -> None:
        """Kills the worker through no fault of its own."""
        self._dismissed = True
        self.kill()

    def kill(self) -> None:
        for kill in (os.killpg, os.kill) if self.process.exitcode is None else (os.killpg,):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(self.pid, signal.SIGKILL)

    def reap(self) -> Failure | None:
        """After its exit: why it died, or None if that was no failure."""
        code = self.process.exitcode
        assert code is not None
        for reader in self._readers:
            reader.join(2.0)
        self.process.close()
        self._lifeline.close()
        report = self._report.decode(errors="replace")
        with contextlib.suppress(ValueError):
            return Failure.model_validate_json(report)
        if self._dismissed or (self.status.returned and code in (exit_codes.LEFT, exit_codes.OVER)):
            return None
        failure = self._verdict or self._explain(code)
        return locate(failure.replace(traceback=report or None), self.status)

    def _explain(self, code: int) -> Failure:
        if code == -signal.SIGKILL and oom_kills() > self._oom_kills:
            return Failure(
                kind="oom",
                message="The worker ran out of memory, and the kernel killed it. "
                f"Raise resources.memory, or lower train.loader_workers. {LESS_MEMORY}",
            )
        if -code in list(signal.Signals):
            return Failure(kind="signal", message=f"The worker was killed by {signal.Signals(-code).name}")
        return Failure(
            kind="signal",
            message=f"The worker exited with code {code} before the run was over. "
            "Look for os._exit() or exit() in the task and its libraries",
        )

    def _condemn(self, message: str) -> None:
        self._verdict = self._verdict or Failure(kind="hang", message=message)
        self.kill()

    def _ask_for_stack(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGUSR2)
        # The stack comes line by line, so it is complete once it stops growing.
        for _ in range(20):
            size = len(self._report)
            time.sleep(0.05)
            if size and size == len(self._report):
                return

    def _is_frozen(self) -> bool:
        try:
            return bool(psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)
        except psutil.Error:
            return False


def _read_lines(pipe: Connection, take: Callable[[bytes], None]) -> threading.Thread:
    def read() -> None:
        with pipe, open(pipe.fileno(), "rb", closefd=False) as stream:
            while line := stream.readline(2**16):
                take(line)

    thread = threading.Thread(target=read, name="worker-output", daemon=True)
    thread.start()
    return thread
