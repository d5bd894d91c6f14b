"""A job's agents. Each has an srun of its own, so that none is ended for the loss of another."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass

from components import budget, exit_codes

RETURN_SECONDS = 5.0
"""How long a node that left stays away. By then it shows whether the whole job is ending."""
STEADY_SECONDS = 600.0
"""An agent that has lived this long has its earlier crashes forgiven."""

_LEFT = {exit_codes.LEFT} | {code for n in (signal.SIGTERM, signal.SIGUSR1) for code in (-n, 128 + n)}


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
        return self.srun is None and self.code in _LEFT

    def start_if_due(self, arguments: Sequence[str]) -> None:
        if self.srun or self.dismissed or time.monotonic() < self.start_at:
            return
        # Since 22.05 srun no longer inherits --cpus-per-task.
        cpus = os.environ.get("SLURM_CPUS_PER_TASK", "1")
        where = ["--nodes=1", "--ntasks=1", f"--nodelist={self.host}", f"--cpus-per-task={cpus}", "--overlap"]
        command = ["srun", *where, "--job-name=agent", "--export=ALL", "--open-mode=append", *arguments]
        self.srun, self.start_at = subprocess.Popen(command, stdin=subprocess.DEVNULL), time.monotonic()

    def dismiss(self) -> None:
        """srun passes SIGUSR1 on, whereas SIGTERM would make it kill the agent."""
        if self.srun and not self.dismissed:
            self.srun.send_signal(signal.SIGUSR1)
        self.dismissed = True

    def has_just_ended(self) -> bool:
        if self.srun is None or self.srun.poll() is None:
            return False
        now, self.code, self.srun = time.monotonic(), self.srun.returncode, None
        if self.code not in (*_LEFT, exit_codes.OVER, exit_codes.FAILED):
            self.crashes = 1 if now - self.start_at > STEADY_SECONDS else self.crashes + 1
        self.start_at = now + max(RETURN_SECONDS, budget.backoff_seconds(self.crashes))
        return True
