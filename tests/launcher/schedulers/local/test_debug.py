import os
import pty

import pytest

from tests.support.runs import LAUNCH, wait_until
from tests.support.scripts import as_script

BREAKS_IN_THE_DATA = """
reading = Sequences.__getitem__

def __getitem__(self, index):
    if not Path("stopped").exists():
        Path("stopped").touch()
        breakpoint()
    return reading(self, index)

Sequences.__getitem__ = __getitem__
"""


def test_a_breakpoint_gets_the_terminal_and_a_crash_opens_the_debugger(make_run):
    faults = [{"at": "loss", "step": 7, "do": "raise"}]
    run = make_run(resources={"nodes": 2}, train={"loader_workers": 1}, args={"faults": faults})
    run.append_to_task(BREAKS_IN_THE_DATA)
    terminal, device = pty.openpty()
    run.spawn([*LAUNCH, "submit", str(run.path), "--debug"], stdin=device, stdout=device, stderr=device)
    os.close(device)
    screen = bytearray()

    def answer(prompts, text):
        wait_until(
            lambda: screen.extend(os.read(terminal, 2**16)) or screen.count(b"(Pdb) ") == prompts, "a prompt"
        )
        os.write(terminal, text)

    answer(1, b"p 'length', len(self) > 0\n")
    answer(2, b"continue\n")
    answer(3, b"quit\n")
    assert run.process.wait() == 1
    os.close(terminal)
    assert b"('length', True)" in screen and b"act_out()" in screen
    status = run.status()
    assert (status.state, status.error.step, status.checkpoint_step, run.faults_fired()) == (
        "failed",
        7,
        6,
        1,
    )
    run.fit()
    run.assert_ended_as_if_undisturbed()


@pytest.mark.parametrize(("typed", "state"), [("c", "succeeded"), ("q", "failed")])
def test_a_script_runs_as_the_only_rank_with_its_standard_input(make_run, typed, state):
    run = as_script(make_run(resources={"nodes": 2}), source="import os\nbreakpoint()\nprint('on')")
    (commands := run.root / "typed").write_text(f"p os.environ['WORLD_SIZE']\n{typed}\n")
    with commands.open() as keyboard:
        run.spawn([*LAUNCH, "submit", str(run.path), "--debug"], stdin=keyboard).wait()
    assert "(Pdb) '1'" in run.output() and run.status().state == state
