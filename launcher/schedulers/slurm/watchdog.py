"""Ends a job that has lost its batch host: `python -m ...watchdog NAME BATCH_HOST`, on another of its nodes.

With --no-kill, SLURM drops that host like any other and lets the job run on without its script. Nothing would
then replace nodes, or give the rest back when the run is over. Ending it lets its successor start.
"""

import contextlib
import os
import select
import sys
import time

from launcher.schedulers.slurm import commands
from launcher.schedulers.slurm.commands import SlurmError

SILENCE_SECONDS = 10.0
"""The batch host writes to our standard input far more often. SLURM is asked only when it has stopped."""


def main(name: str, batch_host: str) -> None:
    own_id = int(os.environ["SLURM_JOB_ID"])
    while True:
        if select.select([sys.stdin], [], [], SILENCE_SECONDS)[0]:
            if os.read(sys.stdin.fileno(), 4096):
                continue
            time.sleep(SILENCE_SECONDS)
        with contextlib.suppress(SlurmError):
            own = [job for job in commands.jobs_named(name, os.getuid()) if job.id == own_id and job.running]
            if own and batch_host not in commands.host_names(own[0].hosts):
                commands.scancel(own)
                return


if __name__ == "__main__":
    main(*sys.argv[1:])
