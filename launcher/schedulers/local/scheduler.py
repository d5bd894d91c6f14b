"""Starts the supervisor, and signals it."""

import contextlib
import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Sequence
from typing import IO, Any

from launcher.gpus import torch_version, visible_gpus
from launcher.schedulers.base import JobState, Launch, Scheduler
from trainer.config.units import number_of
from trainer.errors import ConfigError
from trainer.process import stop_signals
from trainer.process.shadowing import PYTHON
from trainer.run.folder import Submission
from trainer.run.liveness import ask_folder, is_here, is_present, presence_of


class LocalScheduler(Scheduler):
    foreground = True
    sees_workdir = True

    def __init__(self, gpus: Sequence[str] = ()) -> None:
        """`gpus` take the place of the visible ones. Nodes share one that is listed more than once."""
        self._gpus = gpus
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._relay: threading.Thread | None = None

    def local_gpus(self) -> list[str]:
        return [] if torch_version().endswith("+cpu") else self.share_of(visible_gpus())

    def check(self, launch: Launch) -> None:
        wanted = launch.spec.resources.gpus_per_node * launch.spec.resources.nodes.max
        runs = self.sweep_slot[1]
        if wanted and wanted * runs > len(found := self._gpus or visible_gpus()):
            each = f" for each of {runs} trials at a time" * (runs > 1)
            raise ConfigError(
                f"The spec asks for {number_of(wanted, 'GPU')}{each}, and this machine has {len(found)}. "
                "Lower resources.gpus or resources.nodes, or rehearse on CPUs with --set resources.gpus=0."
            )

    def render(self, launch: Launch) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in launch.environment().items()]
        return " ".join([*settings, shlex.join(_command(launch))])

    def submit(self, launch: Launch, submission: Submission) -> dict[str, Any]:
        runs, gpus = self.sweep_slot[1], self._gpus
        if runs > 1 and launch.spec.resources.gpus_per_node:
            gpus = self.share_of(visible_gpus())
        options = [f"--runs-on-host={runs}", *(f"--gpu={gpu}" for gpu in gpus)]
        with stop_signals.held_back():
            self._supervisor = subprocess.Popen(
                [*_command(launch), *options],
                env=os.environ | launch.environment() | launch.spec.secrets(),
                stdin=subprocess.PIPE if launch.attached else subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE if launch.attached else subprocess.DEVNULL,
                start_new_session=True,
            )
        if errors := self._supervisor.stderr:
            self._relay = threading.Thread(target=_relay, args=(errors,), name="stderr-relay", daemon=True)
            self._relay.start()
        return presence_of(self._supervisor.pid)

    def status(self, submission: Submission, handle: dict[str, Any]) -> JobState:
        if self._supervisor and self._supervisor.pid == handle["pid"]:
            alive = self._supervisor.poll() is None
            if self._relay and not alive:
                self._relay.join(1.0)  # Its last words may be the only cause there is.
            return JobState(alive)
        return ask_folder(submission, handle)

    def cancel(self, submission: Submission, handle: dict[str, Any]) -> None:
        _signal(handle, signal.SIGINT)

    def preempt(self, submission: Submission, handle: dict[str, Any]) -> None:
        _signal(handle, signal.SIGTERM)

    def scale(self, submission: Submission, handle: dict[str, Any], nodes: int) -> None:
        """The supervisor follows the request in the run's folder."""


def _command(launch: Launch) -> list[str]:
    lifeline = ["--lifeline"] if launch.attached else []
    return [
        *PYTHON,
        "-m",
        "launcher.schedulers.local.supervisor",
        launch.spec.run_url,
        str(launch.number),
        *lifeline,
    ]


def _relay(errors: IO[bytes]) -> None:
    """The nodes do not get this process's own stderr, where a closed terminal would make them fail."""
    with errors:
        while data := os.read(errors.fileno(), 2**16):
            with contextlib.suppress(OSError):
                os.write(2, data)


def _signal(handle: dict[str, Any], number: signal.Signals) -> None:
    if is_here(handle) and is_present(handle):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(handle["pid"], number)
