"""`submit --debug`: one worker on this box, with the submitter's terminal."""

import os
import shlex
import signal
import subprocess
from typing import Any

from components.worker.environment import WORKER_DEFAULTS
from launcher.schedulers.base import Launch
from launcher.schedulers.local.scheduler import LocalScheduler
from launcher.schedulers.standalone import StandaloneScheduler
from trainer.process.shadowing import PYTHON
from trainer.run.folder import Submission
from trainer.run.liveness import presence_of


class DebugScheduler(StandaloneScheduler):
    """Other commands see its run as a standalone one."""

    name = "standalone"
    sees_workdir = True

    def local_gpus(self) -> list[str]:
        return LocalScheduler().local_gpus()

    def check(self, launch: Launch) -> None:
        """One worker needs one GPU at most, and says so itself."""

    def render(self, launch: Launch) -> str:
        return shlex.join(_command(launch))

    def submit(self, launch: Launch, submission: Submission) -> dict[str, Any]:
        variables = WORKER_DEFAULTS | dict(os.environ) | launch.environment() | launch.spec.env
        alone = {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
        self._worker = subprocess.Popen(_command(launch), env=variables | launch.spec.secrets() | alone)
        return presence_of(self._worker.pid)

    def wait(self) -> None:
        """The terminal sends Ctrl-C to the worker too, and a debugger has its own use for it."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: self._worker.terminate())
        self._worker.wait()


def _command(launch: Launch) -> list[str]:
    return [*PYTHON, "-m", "components.foreground", launch.spec.run_url, str(launch.number)]
