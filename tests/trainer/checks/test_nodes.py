"""A node that has built another task is named. What differs for a harmless reason raises no alarm."""

import pytest

from tests.support.groups import fit_on, train_ailing
from tests.support.tasks.ailing import Ailing


@pytest.mark.parametrize(
    ("ailment", "named"),
    [
        ("other labels", " of train_data"),
        ("other teacher", "self.teacher.weight"),
        ("other statistics", "self.helpers.0.running_mean"),
        pytest.param("other table", "self.model.table", marks=pytest.mark.long),
        pytest.param("a sample less", "the length of train_data", marks=pytest.mark.long),
    ],
)
def test_two_nodes_that_differ_train_nothing(make_run, ailment, named):
    train_ailing(run := make_run(), 2, ailment, ["node1"])
    status = run.status()
    assert (status.state, status.step, run.checkpoint_steps()) == ("failed", 0, [])
    assert "node0 and node1 differ in" in status.error.message and named in status.error.message


def test_of_three_nodes_the_odd_one_is_named_even_as_rank_0(make_run):
    (failure,) = train_ailing(make_run(), 3, "other labels", ["node0"])
    assert failure.fault == "differs" and failure.message.startswith(
        "node0 differs from the others in sample"
    )


def test_other_rounding_and_other_folders_are_no_difference(make_run):
    run = make_run(steps=4)
    assert train_ailing(run, 2, "other rounding", ["node1"]) == []
    assert run.status().state == "succeeded" and not run.events("task") + run.events("unrepeatable")


def test_unseeded_initial_weights_still_train_with_a_warning(make_run):
    run = make_run(steps=4)
    assert train_ailing(run, 2, "unseeded weights") == []
    assert "other values in self.model.0.bias" in run.events("task")[0]["message"]


def test_data_that_differs_on_one_node_only_gets_a_warning(make_run):
    run = make_run(steps=4)
    assert train_ailing(run, 2, "unseeded data") == []
    (warning,) = run.events("unrepeatable")
    assert run.status().state == "succeeded" and "train_data comes out differently" in warning["message"]


@pytest.mark.long
def test_workers_of_one_node_that_differ_get_a_warning(make_run):
    run = make_run(steps=4)
    assert fit_on(2, Ailing, run.spec | {"args": {"ailment": "other labels", "nodes": ["node1"]}}) == [0, 0]
    assert run.events("unrepeatable")


@pytest.mark.long
def test_the_check_can_be_turned_off(make_run):
    run = make_run(steps=4, recovery={"compare_nodes": False})
    assert train_ailing(run, 2, "other labels", ["node1"]) == []


def test_data_that_changed_between_submissions_is_reported(make_run):
    run = make_run(steps=2)
    for steps, ailment in [(2, None), (4, None), (6, "other labels")]:
        assert not run.events("data-changed")
        run.change(train={"duration": f"{steps} steps"})
        assert run.fit_task(Ailing, ailment=ailment).state == "succeeded"
    (event,) = run.events("data-changed")
    assert event["step"] == 4 and " of train_data" in event["message"]
