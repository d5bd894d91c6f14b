"""Under plain torchrun."""

import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.groups import fit_on
from tests.support.ports import reserved_port
from tests.support.tasks.probe import Probe


@pytest.mark.services
def test_torchrun_trains_is_seen_by_the_launcher_and_saves_on_sigterm(make_run):
    run = make_run(steps=10**6, train={"schedule": {"name": "constant"}})
    torchrun = [str(Path(sys.executable).with_name("torchrun")), "--nproc-per-node", "2"]
    address = ["--master-addr", "127.0.0.1", "--master-port", str(reserved_port())]
    run.spawn(
        [*torchrun, *address, "-m", "trainer", str(run.path)],
        env=run.environment() | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    run.wait_for(lambda: run.status() and run.status().world_size == 2, "a running status")
    assert "is live" in run.submit(expect=2).stderr
    psutil.Process(run.process.pid).send_signal(signal.SIGTERM)
    run.process.wait(60)

    assert (run.status().state, run.checkpoint_steps()[-1]) == ("preempted", run.last_step())
    run.change(train={"duration": f"{run.last_step() + 5} steps"})
    run.fit()
    run.assert_ended_as_if_undisturbed()


def test_a_survivor_saves_what_it_has_when_a_peer_is_lost(make_run):
    run = make_run(args={"faults": [{"at": "loss", "step": 17, "do": "kill"}]})
    assert sorted(fit_on(3, Probe, run.spec)) == [-signal.SIGKILL, 1, 1]

    assert (run.faults_fired(), run.checkpoint_steps()) == (1, [16])
    run.fit()
    run.assert_ended_as_if_undisturbed()


def test_a_stored_error_holds_no_secret_and_any_file_name(make_run, monkeypatch):
    def leak(_):
        raise OSError("hf_0123456789 was refused for caf\udce9")

    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    monkeypatch.setattr("tests.support.tasks.probe.act_out", leak)
    run = make_run(args={"faults": [{"at": "init", "do": "raise"}]})
    with pytest.raises(OSError, match="refused"):
        run.fit()
    (failure,) = run.folder.latest_submission().failures()
    assert failure.message == "OSError: *** was refused for caf\\udce9" and "hf_01" not in failure.traceback
