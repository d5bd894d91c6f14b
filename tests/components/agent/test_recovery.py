"""Nodes and workers die, come and go, and the run ends as if nothing had happened."""

import signal

import pytest

from tests.support.runs import assert_same_bits, signal_family

VALIDATED = {"every": "10 steps", "best": [{"metric": "loss", "mode": "min"}]}


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.long)])
def make_run(request, make_run):
    """Each test also runs over a backend that behaves as NCCL does."""
    runs = []

    def make(**options):
        runs.append(run := make_run(**options))
        if request.param == "nccl":
            run.simulate_nccl()
        return run

    yield make
    assert all(bool(run.noted("communicators")) == (request.param == "nccl") for run in runs)


@pytest.mark.services
def test_rank_0_and_the_coordinator_may_die_and_return(make_run):
    run = make_run(held=True, resources={"nodes": "2-3"}, validation=VALIDATED, train={"loader_workers": 1})
    run.start()
    run.wait_for_workers(3)
    for pick in (run.coordinating_node, lambda: run.events("group")[-1]["nodes"][0]):
        dead = run.kill_node(pick())
        run.wait_for_workers(2, without=dead)
        run.wait_for_workers(3, without=dead)
        run.wait_for(lambda: run.events("group")[-1]["world_size"] == 3, "the group's event")
    run.finish()

    calm = run.undisturbed()
    assert_same_bits(run.state(), calm.state())
    assert run.steps_lost() == 0
    assert not run.events("restored")
    assert 0 in [gone["rank"] for event in run.events("group") for gone in event["gone"]]
    assert [row["step"] for row in run.history()] == list(range(5, run.steps + 1, 5))
    for row, calm_row in zip(run.history(), calm.history(), strict=True):
        assert row["terms"] == pytest.approx(calm_row["terms"], rel=1e-9)
    assert [row["scores"] for row in run.history("validation")] == [
        r["scores"] for r in calm.history("validation")
    ]
    assert_same_bits(run.state("best"), calm.state("best"))


def test_a_worker_may_die_in_a_step_a_validation_a_save_and_a_regroup(make_run):
    faults = [
        {"at": "loss", "step": 4, "do": "kill", "times": 2},
        {"at": "evaluate", "step": 10, "do": "kill"},
        {"at": "state_dict", "step": 20, "do": "kill"},
        {"at": "loss", "step": 25, "do": "raise"},
    ]
    run = make_run(
        held=True,
        steps=50,
        resources={"workers": 6},
        args={"faults": faults},
        validation=VALIDATED,
        checkpoint={"permanent_every": "20 steps"},
        recovery={"max_failures": 10, "heartbeat_timeout": "60s"},
    )
    run.start()
    run.wait_for_step(28)
    # The second dies while the others wait for it in their regroup. Were it the coordinator, none would
    # begin until its agent had killed it.
    first, (second, *_) = run.coordinator_and_others(run.wait_for_workers(6))
    generation = run.folder.latest_generation()
    second.suspend()
    first.kill()
    run.wait_for(lambda: run.folder.latest_generation() > generation, "a regroup")
    second.kill()
    run.wait_for_workers(6, without={first.pid, second.pid})
    run.finish()

    assert run.faults_fired() == 5
    assert "hang" not in [failure.kind for failure in run.folder.latest_submission().failures()]
    assert run.steps_lost() == 0
    calm = run.undisturbed(checkpoint=run.spec["checkpoint"])
    assert_same_bits(run.state(), calm.state())
    assert_same_bits(run.state("20"), calm.state("20"))


@pytest.mark.services
@pytest.mark.parametrize("role", ["coordinator", pytest.param("member", marks=pytest.mark.long)])
def test_a_frozen_or_stuck_worker_is_replaced_and_named(make_run, role):
    run = make_run(
        held=True,
        resources={"workers": 3},
        args={"faults": [{"at": "loss", "step": 10, "do": "hang"}]},
        recovery={"hang_timeout": "8s"},
    )
    run.start()
    run.wait_for_step(11)
    coordinator, (member, _) = run.coordinator_and_others(run.wait_for_workers(3))
    frozen = coordinator if role == "coordinator" else member
    frozen.suspend()
    run.wait_for_workers(3, without={frozen.pid})
    run.finish()

    stuck, thawless = run.folder.latest_submission().failures()
    assert (stuck.kind, stuck.step, stuck.host is not None, stuck.rank is not None) == (
        "hang",
        10,
        True,
        True,
    )
    assert "in act_out" in stuck.traceback
    assert "frozen" in thawless.message
    assert run.steps_lost() == 0
    run.assert_ended_as_if_undisturbed()


@pytest.mark.services
def test_a_slow_start_first_step_validation_or_save_is_no_hang(make_run):
    places = {"init": 0, "loss": 1, "evaluate": 30, "state_dict": 30}
    faults = [{"at": place, "step": step, "do": "sleep", "seconds": 6} for place, step in places.items()]
    recovery = {"hang_timeout": "5s"}
    run = make_run(resources={"workers": 2}, args={"faults": faults}, recovery=recovery)
    run.submit()

    assert run.faults_fired() == 4
    assert not run.folder.latest_submission().failures()
    run.assert_ended_as_if_undisturbed()


@pytest.mark.long
def test_a_frozen_coordinator_is_dropped_and_rejoins_when_it_thaws(make_run):
    run = make_run(held=True, resources={"nodes": "2-3"})
    run.start()
    everyone = run.wait_for_workers(3)
    victim = run.coordinating_node()
    agent = run.agents()[victim]
    frozen = signal_family(agent, signal.SIGSTOP)
    run.wait_for_workers(2, without={process.pid for process in frozen})
    signal_family(agent, signal.SIGCONT)
    assert run.wait_for_workers(3) == everyone
    run.finish()

    assert any(
        event["cause"] == "silent" and f"reach {victim}" in event["message"] for event in run.events("group")
    )
    run.assert_ended_as_if_undisturbed()


@pytest.mark.long
def test_a_rank_0_that_returns_does_not_report_what_it_has_missed(make_run):
    run = make_run(held=True, resources={"nodes": "1-2"})

    def group_of(size, after):
        def found():
            later = (group for group in run.events("group") if group["generation"] > after)
            return next((group for group in later if group["world_size"] == size), None)

        return run.wait_for(found, f"a group of {size}")

    run.start()
    run.wait_for_workers(2)
    before = group_of(2, after=run.folder.latest_generation() - 1)
    victim, survivor = before["nodes"]
    signal_family(agent := run.agents()[victim], signal.SIGSTOP)
    alone = group_of(1, after=before["generation"])
    run.wait_for_workers(1)
    reached = run.last_step()
    signal_family(agent, signal.SIGCONT)
    together = group_of(2, after=alone["generation"])
    run.wait_for_workers(2)
    run.finish()

    assert (together["cause"], together["nodes"]) == ("joined", [survivor, victim])
    assert together["step"] >= reached
    resumed = next(event for event in run.events("recovered") if event["time"] > together["time"])
    assert resumed["time"] - resumed["seconds"] > alone["time"]
    run.assert_ended_as_if_undisturbed()


@pytest.mark.services
def test_scaling_a_notice_and_a_wait_below_the_minimum_cost_nothing(make_run):
    run = make_run(held=True, resources={"nodes": "2-3"}, recovery={"max_failures": 0})
    run.start()
    run.wait_for_workers(3)
    run.launcher("scale", 2)
    run.wait_for_workers(2)
    assert "outside resources.nodes" in run.launcher("scale", 1, expect=2).stderr

    run.agents()["node0"].send_signal(signal.SIGUSR1)
    run.wait_for(run.checkpoint_steps, "the survivor's save")
    run.wait_for_workers(2)
    run.launcher("scale", 3)
    run.wait_for_workers(3)
    run.finish()

    waits = [event for event in run.events("group") if event["message"].startswith("Waiting for more nodes")]
    assert [(event["cause"], event["world_size"]) for event in waits] == [("left", 1)]
    assert waits[0]["step"] in [event["step"] for event in run.events("checkpoint")]
    assert run.steps_lost() == 0
    run.assert_ended_as_if_undisturbed()


@pytest.mark.services
def test_a_notice_to_every_process_saves_the_last_step_and_records_the_preemption(make_run):
    run = make_run(held=True, resources={"nodes": 2, "workers": 2}, train={"loader_workers": 1})
    run.start()
    run.wait_for_workers(4)
    for agent in run.agents().values():
        signal_family(agent, signal.SIGTERM)
    assert run.process.wait(120) == 1

    assert run.status().state == "preempted"
    assert run.checkpoint_steps()[-1] == run.last_step()
    assert not run.folder.latest_submission().failures()
    run.release()
    run.fit()
    assert run.steps_lost() == 0
    run.assert_ended_as_if_undisturbed()
