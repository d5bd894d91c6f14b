"""An audit changes no result, and finds the device that computes wrongly."""

import pytest

from tests.support.groups import as_own_node, fit_on, train_ailing
from tests.support.runs import assert_same_bits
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
