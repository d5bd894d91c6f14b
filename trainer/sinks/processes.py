"""Rank 0's hold on the sinks' processes."""

import contextlib
import os
import shlex
import subprocess
import threading
import time

from trainer.process.shadowing import PYTHON
from trainer.run.folder import Submission
from trainer.run.journal import EventLog

SECONDS_TO_FINISH = 10.0
"""The run's outcome waits this long for a sink that is stuck."""


class Sinks:
    def __init__(self, submission: Submission, events: EventLog) -> None:
        self._submission, self._events, self._settings = submission, events, submission.task_config.logging
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def start(self) -> None:
        """Starts those that are not running."""
        wanted = {"wandb": self._settings.wandb, "tensorboard": self._settings.tensorboard}
        for name in filter(wanted.get, wanted):
            if name in self._running and self._running[name].poll() is None:
                continue
            command = [*PYTHON, "-m", "trainer.sinks", self._submission.run.url, name, "--follow"]
            environment = os.environ | self._submission.config.s3.environment()
            try:
                self._running[name] = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
            except OSError as error:
                self._events.record("sink-error", f"Training goes on without {name}: {error}")

    def stop(self, patience: float = SECONDS_TO_FINISH) -> None:
        """Lets them copy what the folder holds by now. What they do not get to, their successors will."""
        deadline, running, self._running = time.monotonic() + patience, self._running, {}
        for process in running.values():
            assert process.stdin
            # A line, since loader processes hold the pipe open too.
            with contextlib.suppress(OSError), process.stdin:
                process.stdin.write(b"\n")
        for name, process in running.items():
            try:
                process.wait(max(0.0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                # Not even SIGKILL ends a process that waits for a dead mount.
                threading.Thread(target=process.wait, daemon=True).start()
                if patience:
                    command = shlex.join(["python", "-m", "trainer.sinks", self._submission.run.url, name])
                    message = f"{name} did not finish within {patience:g} s. To copy the rest, run: {command}"
                    self._events.record("sink-error", message)
