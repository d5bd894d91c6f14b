"""An audit changes no result, and finds the device that computes wrongly."""

import os
import signal
import socket

import pytest

from tests.support.groups import as_own_node, fit_on, train_ailing
from tests.support.runs import assert_same_bits
from tests.support.tasks.ailing import Ailing
from tests.support.tasks.probe import Probe

EVERY_STEP = {"audit_every": "1 step"}


@pytest.mark.parametrize("workers", [3, pytest.param(1, marks=pytest.mark.long)])
def test_an_audited_run_ends_with_the_same_bits(make_run, workers):
    run = make_run(
        recovery={"audit_every": "2 steps"}, train={"loader_workers": 1}, args={"note_samples": True}
    )
    assert fit_on(workers, Probe, run.spec, as_own_node) == [0] * workers
    assert_same_bits(run.state(), run.undisturbed(train={"loader_workers": 0}).state())
    rows = run.noted("samples")
    assert {(int(row.split()[0]) % 2, rows.count(row)) for row in rows} == {(0, 2), (1, 1)}


@pytest.mark.parametrize(
    ("workers", "ailment", "bitwise"),
    [
        (3, "wrong gradients", False),
        (2, "one wrong gradient", True),
        (3, "last bit of a gradient", True),
        pytest.param(4, "one wrong gradient", False, marks=pytest.mark.long),
    ],
)
def test_wrong_gradients_are_traced_to_their_node_and_never_used(make_run, workers, ailment, bitwise):
    run = make_run(recovery=EVERY_STEP, train={"bitwise": bitwise})
    (failure,) = train_ailing(run, workers, ailment, ["node1"])
    assert (failure.fault, failure.step, run.checkpoint_steps()) == ("audit", 7, [6])
    assert failure.message.startswith("node1 computed other gradients")


def test_two_nodes_that_keep_disagreeing_end_the_run(make_run):
    train_ailing(run := make_run(recovery=EVERY_STEP), 2, "wrong gradients", ["node1"])
    assert run.status().state == "failed" and "no majority tells" in run.status().error.message


def test_a_timed_save_waits_for_an_audited_step(make_run):
    run = make_run(recovery={"audit_every": "100 steps"}, checkpoint={"every": "0.01s", "keep": 99})
    run.change(args={"note_samples": True})
    run.fit()
    rows = run.noted("samples")
    unaudited = {int(row.split()[0]) for row in rows if rows.count(row) == 1}
    assert len(run.checkpoint_steps()) > 1 and unaudited and unaudited.isdisjoint(run.checkpoint_steps())


def test_steps_before_an_audit_that_fails_without_a_majority_are_not_saved(make_run):
    run = make_run(recovery={"audit_every": "9 steps"}, checkpoint={"permanent_every": "5 steps"})
    train_ailing(run, 2, "wrong gradients", ["node1"])
    assert (run.status().state, run.checkpoint_steps()) == ("failed", [5])


def stop_after_step_8():
    as_own_node()

    def after_step(self, step):
        if step == 8:
            os.kill(os.getpid(), signal.SIGTERM)

    Ailing.after_step = after_step


@pytest.mark.parametrize("has_an_audited_one", [True, False])
def test_a_failed_audit_distrusts_what_a_preemption_saved(make_run, has_an_audited_one):
    saved = {"every": "6 steps" if has_an_audited_one else "100 steps", "keep": 1}
    run = make_run(recovery={"audit_every": "12 steps"}, checkpoint=saved)
    args = {"ailment": "wrong gradients", "nodes": ["node1"]}
    fit_on(3, Ailing, run.spec | {"args": args}, stop_after_step_8)
    assert run.checkpoint_steps()[-1] in (8, 9)
    train_ailing(run, 3, **args)
    if has_an_audited_one:
        assert run.checkpoint_steps() == [event["step"] for event in run.events("rolled-back")] == [6]
    else:
        assert "may have spoiled all of the run's checkpoints" in run.status().error.message


def on_two_nodes():
    socket.gethostname = lambda: f"machine{int(os.environ['RANK']) // 2}"


@pytest.mark.parametrize("faulty", [["node0", "node1"], pytest.param(["node0"], marks=pytest.mark.long)])
def test_the_workers_of_one_node_cannot_outvote_another_node(make_run, faulty):
    run = make_run(recovery=EVERY_STEP)
    fit_on(4, Ailing, run.spec | {"args": {"ailment": "wrong gradients", "nodes": faulty}}, on_two_nodes)
    blamed = [one.rank for one in run.folder.latest_submission().failures() if one.fault]
    assert blamed == [0] if len(faulty) == 1 else not blamed and "no majority" in run.status().error.message


class Validating(Ailing):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.val_data = self.train_data


def test_no_score_of_a_spoiled_replica_is_kept(make_run):
    run = make_run(recovery=EVERY_STEP, validation={"every": "6 steps", "max_samples": 12})
    fit_on(3, Validating, run.spec | {"args": {"ailment": "flipped bit", "nodes": ["node1"]}}, as_own_node)
    assert [row["step"] for row in run.history("validation")] == [6]
    (failure,) = run.folder.latest_submission().failures()
    assert (failure.fault, failure.step) == ("replica", 12) and "node1" in failure.message
