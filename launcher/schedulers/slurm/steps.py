"""A job's agents and deputies. Each has its own srun, so that none is ended for the loss of another."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from components import budget, exit_codes
from trainer.shadowing import PYTHON

RETURN_SECONDS = 5.0
"""How long a node that left stays away. By then it shows whether the whole job is ending."""
STEADY_SECONDS = 600.0
"""An agent that has lived this long has its earlier crashes forgiven."""


@dataclass
class Step:
    host: str
    srun: subprocess.Popen[bytes] | None = None
    start_at: float = 0.0
    code: int | None = None
    """How the agent last ended."""
    crashes: int = 0
    dismissed: bool = False

    @property
    def left(self) -> bool:
        return self.srun is None and exit_codes.has_left(self.code)

    def start_if_due(self, arguments: Sequence[str]) -> None:
        if self.srun or self.dismissed or time.monotonic() < self.start_at:
            return
        self.srun, self.start_at = _srun(self.host, "agent", arguments), time.monotonic()

    def dismiss(self, *, telling: bool = True) -> None:
        """srun passes SIGUSR1 on, whereas SIGTERM would make it kill the agent."""
        if self.srun and telling and not self.dismissed:
            self.srun.send_signal(signal.SIGUSR1)
        self.dismissed = True

    def has_just_ended(self) -> bool:
        if self.srun is None or self.srun.poll() is None:
            return False
        now, self.code, self.srun = time.monotonic(), self.srun.returncode, None
        if not exit_codes.has_left(self.code):
            self.crashes = 1 if now - self.start_at > STEADY_SECONDS else self.crashes + 1
        self.start_at = now + max(RETURN_SECONDS, budget.backoff_seconds(self.crashes))
        return True


class Deputies:
    """Runs `deputy` on two of the other nodes, far apart in case a whole rack goes with the batch host."""

    def __init__(self, job_name: str) -> None:
        self._job_name = job_name
        self._sruns: dict[str, subprocess.Popen[bytes]] = {}

    def tend(self, hosts: Sequence[str]) -> None:
        """Takes the job's hosts, the batch host first. Each call is also the sign of life that they await."""
        wanted = {*hosts[1:2], *hosts[1:][-1:]}
        for host in self._sruns.keys() - wanted:
            srun = self._sruns.pop(host)
            srun.terminate()
            threading.Thread(target=srun.wait, daemon=True).start()
        for host in wanted - self._sruns.keys():
            deputy = [*PYTHON, "-m", "launcher.schedulers.slurm.deputy", self._job_name, hosts[0]]
            self._sruns[host] = _srun(host, "deputy", deputy, stdin=subprocess.PIPE)
        for srun in self._sruns.values():
            assert srun.stdin
            with contextlib.suppress(OSError):
                os.write(srun.stdin.fileno(), b"\n")


def _srun(
    host: str, name: str, arguments: Sequence[str], stdin: int = subprocess.DEVNULL
) -> subprocess.Popen[bytes]:
    # Since 22.05 srun no longer inherits --cpus-per-task.
    cpus = os.environ.get("SLURM_CPUS_PER_TASK", "1")
    where = ["--nodes=1", "--ntasks=1", f"--nodelist={host}", f"--cpus-per-task={cpus}", "--overlap"]
    how = [f"--job-name={name}", "--export=ALL", "--open-mode=append"]
    return subprocess.Popen(["srun", *where, *how, *arguments], stdin=stdin)
