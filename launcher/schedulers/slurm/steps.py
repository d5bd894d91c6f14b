"""A job's agents and watchdogs. Each has its own srun, so that none is ended for the loss of another."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Sequence

from components.lifecycle import exit_codes
from components.lifecycle.restarts import Restarts
from trainer.process.shadowing import PYTHON

SHORTEST_PAUSE_SECONDS = 5.0
"""Before an agent starts again. By then it shows whether its node is lost, or the whole job is ending."""


class Step:
    def __init__(self, host: str, max_failures: int) -> None:
        self.host = host
        # One more, since one may be a loss that SLURM has yet to see.
        self.restarts = Restarts(max_failures + 1, shortest_pause=SHORTEST_PAUSE_SECONDS)
        self.srun: subprocess.Popen[bytes] | None = None
        self.dismissed = False
        self.set_aside = False

    @property
    def left(self) -> bool:
        return self.srun is None and exit_codes.has_left(self.restarts.code)

    def start_if_due(self, arguments: Sequence[str]) -> None:
        if self.srun or self.dismissed or self.set_aside or not self.restarts.due:
            return
        self.srun = _srun(self.host, "agent", arguments)
        self.restarts.started()

    def dismiss(self, *, telling: bool = True) -> None:
        """srun passes SIGUSR1 on, whereas SIGTERM would make it kill the agent."""
        if self.srun and telling and not self.dismissed:
            self.srun.send_signal(signal.SIGUSR1)
        self.dismissed = True

    def has_just_ended(self) -> bool:
        if self.srun is None or self.srun.poll() is None:
            return False
        code, self.srun = self.srun.returncode, None
        # srun also exits with 0 when its node is lost.
        self.restarts.exited(code, crashed=not exit_codes.has_left(code))
        return True


class Watchdogs:
    """Runs `watchdog` on two of the other nodes, far apart in case a whole rack goes with the batch host."""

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
            watchdog = [*PYTHON, "-m", "launcher.schedulers.slurm.watchdog", self._job_name, hosts[0]]
            self._sruns[host] = _srun(host, "watchdog", watchdog, stdin=subprocess.PIPE)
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
    # SLURM's name for a node need not be its host name.
    environment = os.environ | {"LAUNCHER_MACHINE": host}
    return subprocess.Popen(["srun", *where, *how, *arguments], stdin=stdin, env=environment)
