"""A submit that is killed between its admission and its job's handle."""

import signal
import sys

import pytest

from tests.support.runs import wait_until

DYING_SUBMIT = """
import os, signal, sys
from launcher.cli import main
from launcher.schedulers.local.scheduler import LocalScheduler

def submit(self, launch, submission, real=LocalScheduler.submit):
    if {starts_job}:
        os.kill(real(self, launch, submission)["pid"], signal.SIGSTOP)  # As a job in a queue.
    os.kill(os.getpid(), signal.SIGKILL)

LocalScheduler.submit = submit
main()
"""


@pytest.mark.parametrize("starts_job", [False, True], ids=["before its job", "after its job"])
@pytest.mark.services
def test_a_new_submit_works_at_once_and_an_orphan_job_never_trains(make_run, starts_job):
    run = make_run()
    program = DYING_SUBMIT.format(starts_job=starts_job)
    assert (
        run.spawn([sys.executable, "-c", program, "submit", run.path, "--detach"]).wait() == -signal.SIGKILL
    )
    assert (run.status().state, len(run.processes())) == ("failed", starts_job)
    assert "without recording a job" in run.status().error.message

    run.fit()
    for orphan in run.processes():
        orphan.resume()
    wait_until(lambda: not run.processes(), "the orphan to end")
    assert len({pid for _, pid, _ in run.noted_steps()}) == 1
    run.assert_ended_as_if_undisturbed()
