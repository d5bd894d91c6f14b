"""Under plain torchrun."""

import os
import random
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.groups import fit_on
from tests.support.ports import reserved_port
from tests.support.runs import assert_same_bits
from tests.support.tasks.probe import Probe
from trainer.errors import ConfigError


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


def test_a_task_that_is_given_to_a_finished_run_gets_its_state(make_run):
    run = make_run(steps=3)
    run.fit_task(trained := Probe())
    again = Probe()
    assert run.fit_task(again).state == "succeeded"
    assert_same_bits(
        [again.model.state_dict(), again.state_dict()], [trained.model.state_dict(), trained.state_dict()]
    )


def test_workers_that_nobody_has_started_are_refused(make_run):
    with pytest.raises(ConfigError, match=r"resources\.workers is 2.*torchrun --nproc-per-node 2"):
        make_run(resources={"workers": 2}).fit_task(Probe)


def test_the_callers_process_is_left_as_it_was(make_run):
    def facts():
        flags = (
            torch.are_deterministic_algorithms_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,
        )
        environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        return environment, flags, torch.get_num_threads(), torch.get_rng_state().tolist(), random.getstate()

    before = facts()
    make_run(steps=2, env={"ONLY_FOR_THE_RUN": "1"}, train={"threads": 3}).fit()
    assert facts() == before
