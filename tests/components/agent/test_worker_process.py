"""However a worker or its surroundings go, the agent knows why, and nothing is left behind."""

import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.runs import PATIENCE, wait_until

HOLD_THE_GIL = """
import ctypes

def after_step(self, step):
    self.note("holding", os.getpid())
    ctypes.PyDLL(None).sleep(3600)

Probe.after_step = after_step
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """A TMPDIR that is too long for a socket."""
    (folder := tmp_path / ("t" * 90)).mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def own_folders(agent):
    return [Path(file.path).parent for file in agent.open_files() if file.path.endswith(".lock")]


def assert_nothing_left(temporary, folders):
    assert len(folders) == 2 and not any(folder.exists() for folder in folders)
    # torch's cache of compiled code is meant for later runs too.
    assert set(temporary.iterdir()) == set(temporary.glob("torchinductor_*"))


@pytest.mark.services
def test_a_long_tmpdir_may_be_emptied_and_nothing_stays_behind(make_run, temporary):
    setup = ['echo > "$(python -c "import site; print(site.getsitepackages()[0])")/made_by_setup.py"']
    run = make_run(held=True, steps=40, resources={"workers": 2}, train={"loader_workers": 1}, setup=setup)
    run.append_to_task("\nimport made_by_setup")
    run.start()
    victim, healthy = run.wait_for_workers(2)
    for folder in temporary.iterdir():
        shutil.rmtree(folder)
    run.train(5)  # Beyond what the loaders had read ahead.
    psutil.Process(victim).kill()
    assert healthy in run.wait_for_workers(2, without=[victim])
    folders = own_folders(run.agents()["node0"])
    run.finish()
    assert [one.message for one in run.folder.latest_submission().failures()] == [
        "The worker was killed by SIGKILL"
    ]
    assert_nothing_left(temporary, folders)
    run.change(train={"loader_workers": 0})
    run.assert_ended_as_if_undisturbed()


@pytest.mark.long
def test_a_node_that_has_lost_its_sockets_keeps_its_healthy_worker(make_run, temporary):
    run = make_run(held=True, resources={"nodes": "1-2", "workers": 2})
    run.start_on(4)
    agent, (victim, healthy) = run.agents()["node0"], run.workers_of("node0")
    shutil.rmtree(next(one for one in own_folders(agent) if one.parent != temporary))
    victim.kill()
    run.wait_for(
        lambda: any("FileNotFound" in one["message"] for one in run.events("crash")), "a failed start"
    )
    assert agent.is_running() and healthy.is_running()
    run.finish()
    run.assert_ended_as_if_undisturbed()


@pytest.mark.services
def test_a_worker_that_holds_the_gil_goes_with_its_agent_and_at_a_second_ctrl_c(make_run, temporary):
    run = make_run(train={"loader_workers": 1})
    run.append_to_task(HOLD_THE_GIL)
    run.start()
    run.wait_for(lambda: run.noted("holding"), "the worker to hang")
    agent, worker = run.agents()["node0"], psutil.Process(int(run.noted("holding")[0]))
    family, folders = {worker, *worker.children()}, own_folders(agent)
    agent.kill()
    wait_until(lambda: family.isdisjoint(run.processes()), "the worker and its loader to go")
    assert len(family) == 2

    run.wait_for(lambda: len(run.noted("holding")) == 2, "the next worker to hang")
    assert not any(folder.exists() for folder in folders)
    folders = own_folders(run.agents()["node0"])
    run.process.send_signal(signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in run.output(), "the first Ctrl-C")
    run.process.send_signal(signal.SIGINT)
    run.process.wait(PATIENCE)
    wait_until(lambda: not run.processes(), "all processes to go")
    assert_nothing_left(temporary, folders)


@pytest.mark.services
def test_a_task_that_exits_has_crashed_whatever_its_code_and_a_worker_that_leaves_has_not(make_run):
    run = make_run(recovery={"max_failures": 2})
    run.append_to_task(
        """
        import sys

        def after_step(self, step):
            self.note("lives", os.getpid())
            lives = list(dict.fromkeys((self.notes / "lives").read_text().split()))
            # The agent knows nothing of a notice that only its worker gets.
            leave = lambda: signal.raise_signal(signal.SIGTERM)
            [leave, lambda: os._exit(0), lambda: os._exit(75), lambda: sys.exit(0)][len(lives) - 1]()

        Probe.after_step = after_step
        """
    )
    assert "exited with code 0 before the run was over" in run.submit(expect=1).stderr
    assert len(set(run.noted("lives"))) == 4
    assert [one.message.partition(".")[0] for one in run.folder.latest_submission().failures()] == [
        "The worker exited with code 0 before the run was over",
        "The worker exited with code 75 before the run was over",
        "SystemExit: 0 (the task exited before the run was over)",
    ]
