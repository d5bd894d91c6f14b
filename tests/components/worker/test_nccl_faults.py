"""What goes wrong only under NCCL, on a backend that behaves as it does."""

import signal

import pytest

from tests.support.ports import reserved_port
from trainer.process.shadowing import PYTHON

KILL = {"at": "loss", "step": 5, "do": "kill"}


def test_a_torn_hand_over_never_becomes_a_newcomers_state(make_run):
    run = make_run(held=True, steps=30, resources={"workers": 2}, args={"faults": [KILL], "hidden": 256})
    # Only a piece with the optimizer's moments is this large, so it is not the start's hand-over.
    run.simulate_nccl({"do": "tear", "at": "alltoall", "rank": 0, "least_bytes": 40_000})
    run.start()
    run.wait_for(lambda: run.faults_fired() == 2, "the torn hand-over")
    run.wait_for_workers(2)
    run.finish()

    assert run.steps_lost() == 0
    run.assert_ended_as_if_undisturbed()


@pytest.mark.services
def test_a_network_error_that_nobody_sees_ends_the_group_and_costs_no_worker(make_run):
    run = make_run(resources={"workers": 3}, recovery={"hang_timeout": "6s"})
    run.simulate_nccl({"do": "lose", "at": "alltoall", "rank": 1, "after": 10})
    run.submit()

    assert run.faults_fired() == 1
    assert "every worker waited" in run.events("group")[1]["message"]
    assert len({pid for _, pid, _ in run.noted_steps()}) == len(set(run.noted("aborts"))) == 3
    assert run.steps_lost() == 0
    run.assert_ended_as_if_undisturbed()


@pytest.mark.services
def test_a_newcomer_that_is_slower_than_every_timeout_breaks_no_group(make_run):
    run = make_run(
        held=True,
        steps=30,
        resources={"workers": 3},
        args={"faults": [KILL, {"at": "compiling", "do": "sleep", "seconds": 10}]},
        env={"TORCH_NCCL_NONBLOCKING_TIMEOUT": "6"},
        recovery={"hang_timeout": "6s"},
    )
    run.simulate_nccl()
    run.append_to_task(
        """
        def loss(self, batch, source, real=Probe.loss):
            # Not in its warm-up, which is at step 0. It stands for one that compiles again in the group.
            # The first workers begin at step 1. A quick replacement begins where the lost one ended.
            if self.step and vars(self).setdefault("first_step", self.step) > 1:
                self.misbehave("compiling", None)
            return real(self, batch, source)

        Probe.loss = loss
        """
    )
    run.start_on(3)
    run.wait_for(lambda: run.events("group"), "the first event, which would die with rank 0")
    run.wait_for_step(6)
    run.wait_for_workers(3)
    run.finish()

    assert run.faults_fired() == 2
    # A quick replacement is in the group that follows the loss, and a slow one joins it.
    causes = [event["cause"] for event in run.events("group")]
    assert causes in (["started", "lost"], ["started", "lost", "joined"])
    run.assert_ended_as_if_undisturbed()


@pytest.mark.services
def test_under_torchrun_a_survivor_aborts_and_saves_before_it_is_killed(make_run):
    run = make_run(args={"faults": [{"at": "loss", "step": 17, "do": "kill"}]})
    run.simulate_nccl(how="install_as_default")
    address = ["--master-addr", "127.0.0.1", "--master-port", str(reserved_port())]
    program = "import probe, runpy; runpy.run_module('trainer', run_name='__main__')"
    torchrun = [*PYTHON, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address, "--no-python"]
    environment = run.environment() | {"GLOO_SOCKET_IFNAME": "lo"}
    run.spawn([*torchrun, PYTHON[0], "-c", program, str(run.path)], env=environment, cwd=run.path.parent)
    assert run.process.wait(120) not in (0, -signal.SIGKILL)

    assert (run.faults_fired(), len(run.noted("aborts")), run.checkpoint_steps()) == (1, 1, [16])
    run.fit()
    run.assert_ended_as_if_undisturbed()
