"""Rank 0's hold on the sinks' processes."""

import contextlib
import os
import subprocess
import time

from trainer.process.shadowing import PYTHON
from trainer.run.folder import Submission
from trainer.run.journal import EventLog

SECONDS_TO_FINISH = 30.0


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
        for process in running.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))
            process.kill()
            process.wait()
