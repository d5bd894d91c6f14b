"""Real workers of a sharded run die and leave, and it ends with the bits of one undisturbed worker."""

import json
import signal

import pytest

from tests.support.runs import assert_same_bits, signal_family

TRANSFORMER = {"blocks": 3, "hidden": 22}
IN_THE_PROTOCOL = """
from trainer.checkpoint.upload import Upload
from trainer.layouts.commits import Commits


def commit(commits, group, change, real=Commits.commit):
    def sum_and_die(values, real=group.sum):
        "Its peers get its part of the sum, and one of them the result."
        del group.sum
        is_last = group.rank == group.size - 1
        if is_last and TASK.misbehave("commit", change.version[0]) == "split":
            real(values)
            os.kill(os.getpid(), signal.SIGKILL)
        numbers = real(values)
        if group.rank == 0 and TASK.misbehave("missed commit", change.version[0]):
            group.broken.wait()
            raise GroupBroken
        return numbers

    group.sum = sum_and_die
    real(commits, group, change)


def write_shard(upload, name, real=Upload._write_shard):
    TASK.misbehave("upload", upload._draft.step)
    return real(upload, name)


def build(task, *, real=Probe.__init__, **arguments):
    global TASK
    real(TASK := task, **arguments)


from trainer.errors import GroupBroken
Commits.commit, Upload._write_shard, Probe.__init__ = commit, write_shard, build
"""
FAULTS = [
    {"at": "forward", "step": 3, "do": "kill"},
    {"at": "backward", "step": 7, "do": "kill"},
    {"at": "commit", "step": 11, "do": "split"},
    {"at": "missed commit", "step": 11, "do": "fail"},
    {"at": "upload", "step": 15, "do": "kill"},
]
PATIENT = {"max_failures": 10, "heartbeat_timeout": "60s", "join_window": "1s"}


def with_faults(make_run, shards, workers, **changes):
    run = make_run(
        held=True,
        steps=20,
        args=TRANSFORMER | {"faults": FAULTS},
        resources={"workers": workers},
        train={"shards": shards},
        checkpoint={"permanent_every": "5 steps"},
        **changes,
    )
    run.append_to_task(IN_THE_PROTOCOL)
    return run


@pytest.mark.services
@pytest.mark.parametrize(
    ("shards", "backend"),
    [
        (2, "gloo"),
        pytest.param(3, "gloo", marks=pytest.mark.long),
        pytest.param(2, "nccl", marks=pytest.mark.long),
    ],
)
def test_with_two_replicas_no_kill_costs_a_step(make_run, shards, backend):
    run = with_faults(make_run, shards, 2 * shards, recovery=PATIENT)
    if backend == "nccl":
        run.simulate_nccl()
    run.start_on(2 * shards)
    for step in (3, 7, 11, 15):
        run.wait_for_step(step)
        fired = sum(fault["step"] <= step for fault in FAULTS)
        run.wait_for(lambda fired=fired: run.faults_fired() == fired, f"the fault of step {step}")
        run.wait_for(lambda step=step: is_whole_again(run, 2 * shards, step), "a whole group")
    run.finish()

    run.assert_ended_as_if_undisturbed()
    assert (run.steps_lost(), run.events("restored"), run.events("rolled-back")) == (0, [], [])
    assert len({pid for _, pid, _ in run.noted_steps()}) == 2 * shards + 4, "only the dead were replaced"
    assert set(run.checkpoint_steps()) == {5, 10, 15, 20}
    assert [row["step"] for row in run.history()] == [5, 10, 15, 20]


def is_whole_again(run, workers, step):
    kills = [fault for fault in FAULTS if fault["step"] <= step and fault["do"] != "fail"]
    everyone = {note.pid for note in run._drill.read() if note.event == "joined"}
    return len(everyone) == workers + len(kills) and len(run._latest_group()) == workers


@pytest.mark.long
@pytest.mark.parametrize("shards", [2, 3])
def test_with_one_replica_each_kill_sends_the_run_back_to_its_checkpoint(make_run, shards):
    run = with_faults(make_run, shards, shards, recovery=PATIENT | {"heartbeat_timeout": "3s"})
    run.start()
    run.finish()

    run.assert_ended_as_if_undisturbed()
    assert run.faults_fired() == len(FAULTS) and "no redundancy" in run.output()
    # The commit's survivors may be at step 10 still, which is saved.
    assert [event["step"] for event in run.events("rolled-back")] in ([0, 5, 10], [0, 5, 10, 10])
    assert "since no living worker holds shard" in run.events("rolled-back")[0]["message"]
    assert [row["step"] for row in run.history()] == [5, 10, 15, 20]


@pytest.mark.long
def test_the_only_holder_of_a_shard_saves_when_it_gets_notice_and_else_costs_steps(make_run):
    faults = [{"at": "backward", "step": 16, "do": "kill"}]
    recovery = {"heartbeat_timeout": "3s", "join_window": "1s"}
    run = make_run(
        held=True,
        steps=18,
        args=TRANSFORMER | {"faults": faults},
        resources={"nodes": "1-2"},
        train={"shards": 2},
        recovery=recovery,
    )
    run.start()
    run.wait_for_step(12)
    assert "needs 2 nodes" in run.launcher("scale", 1, expect=2).stderr
    signal_family(run.agents()["node1"], signal.SIGTERM)
    run.wait_for(lambda: run.events("restored"), "the resume")
    run.finish()

    run.assert_ended_as_if_undisturbed()
    assert [event["step"] for event in run.events("restored")] == [12, 12] and "no redundancy" in run.output()
    assert [event["step"] for event in run.events("rolled-back")] == [12]


@pytest.mark.long
def test_a_step_that_outlasts_the_grace_period_is_given_up_for_a_save(make_run):
    slow = {"at": "forward", "step": 4, "do": "sleep", "seconds": 9}
    run = make_run(
        steps=6,
        args=TRANSFORMER | {"faults": [slow]},
        resources={"workers": 2},
        train={"shards": 2},
        recovery={"grace_period": "14s"},
    )
    run.start()
    run.wait_for(run.faults_fired, "the long step")
    run.process.send_signal(signal.SIGINT)
    run.process.wait()
    assert (run.status().state, run.checkpoint_steps()) == ("cancelled", [3])
    run.submit()
    assert_same_bits(run.state(), run.undisturbed().state())


@pytest.mark.long
def test_a_drill_of_every_kind_passes(make_run, monkeypatch):
    monkeypatch.setattr("tests.support.runs.PATIENCE", 550)
    run = make_run(args=TRANSFORMER, resources={"nodes": 4}, train={"shards": 2})
    findings = json.loads(run.launcher("drill", "--kind", "all", "--faults", 11, "--json").stdout)
    assert (
        findings["passed"]
        and findings["identical"]
        and len({one["fault"] for one in findings["blows"]}) == 11
    )
