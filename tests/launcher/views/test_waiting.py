"""A waiting submit whose output goes away."""

import os
import pty
import subprocess

import pytest

from tests.support.runs import LAUNCH, PATIENCE, wait_until

OWN_TERMINAL = ["setsid", "--ctty", "--wait"]


@pytest.mark.parametrize(
    "output",
    [pytest.param("terminal", marks=pytest.mark.services), pytest.param("pipe", marks=pytest.mark.long)],
)
def test_closing_its_output_saves_the_run(make_run, output):
    run = make_run(steps=10**6, logging={"every": "1 steps"})
    run.append_to_task("""
        # The agent's stderr is the supervisor's too, and must outlast the submit's.
        def state_dict(self, real=Probe.state_dict):
            import multiprocessing
            if self.step:
                with open(f"/proc/{multiprocessing.parent_process().pid}/fd/2", "w") as errors:
                    print("saving", file=errors)
            return real(self)
        Probe.state_dict = state_dict
    """)
    ours, theirs = pty.openpty() if output == "terminal" else os.pipe()
    command = [*(OWN_TERMINAL if output == "terminal" else ()), *LAUNCH, "submit", run.path]
    stdin = theirs if output == "terminal" else subprocess.DEVNULL
    run.spawn(command, stdin=stdin, stdout=theirs, stderr=theirs)
    os.close(theirs)
    wait_until(lambda: b"grad norm" in os.read(ours, 2**16), "a logged step")
    os.close(ours)

    assert run.process.wait(PATIENCE) == 1
    assert not run.processes()
    assert (run.status().state, run.checkpoint_steps()) == ("preempted", [run.last_step()])
    assert run.state()["step"] == run.last_step() and not run.events("crash")
