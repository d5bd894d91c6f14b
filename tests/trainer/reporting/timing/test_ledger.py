import pytest

from tests.support.written_runs import new_submission
from trainer.reporting.timing.ledger import reopen
from trainer.run.records import Failure, Ledger, Progress

SAVED = Ledger(submission=1, generation=1, step=40, time=1045, seconds={"startup": 5, "compute": 40})
LAST = SAVED.replace(step=50, time=1055, seconds={"startup": 5, "compute": 50})


@pytest.fixture
def interrupted(tmp_path):
    submission = new_submission(tmp_path)
    submission.storage.write("progress.json", Progress(step=50, ledger=LAST).encode())
    return submission


def test_a_new_run_has_only_started_up(tmp_path):
    assert reopen(new_submission(tmp_path), None, 0, 1000, 1004) == Ledger(seconds={"startup": 4})


def test_a_requeue_costs_the_lost_steps_and_the_whole_wait(interrupted):
    ledger = reopen(interrupted, SAVED, 40, node_started=5000, now=5005)
    assert (ledger.steps_redone, ledger.recoveries) == (10, {"restart": 1})
    assert (ledger.kept_seconds, ledger.seconds["redone"], ledger.seconds["recovery"]) == (40, 10, 3950)
    assert ledger.goodput() == 40 / (5005 - 1000)


def test_without_a_checkpoint_every_step_is_redone(interrupted):
    ledger = reopen(interrupted, None, 0, 1060, 1065)
    assert (ledger.steps_redone, ledger.goodput()) == (50, 0)


def test_a_crash_knows_of_steps_that_the_progress_had_not_got_to(interrupted):
    interrupted.add_failure(Failure(kind="signal", message="booked already", step=90, time=1020))
    interrupted.add_failure(Failure(kind="signal", message="killed", step=54, time=1056))
    assert reopen(interrupted, SAVED, 40, 1060, 1065).steps_redone == 13


def test_a_checkpoint_has_the_ledger_if_a_power_cut_emptied_the_progress(interrupted):
    interrupted.storage.write("progress.json", b"")
    assert reopen(interrupted, SAVED, 40, 1060, 1065).goodput() == 40 / 65


@pytest.mark.parametrize(("now", "recovery"), [(1100, 45), (90_000, 5)])
def test_the_wait_for_another_submission_counts_unless_it_was_a_wait_for_a_person(
    interrupted, tmp_path, now, recovery
):
    assert reopen(new_submission(tmp_path), SAVED, 40, now - 5, now).seconds["recovery"] == recovery


def test_resuming_a_cancelled_run_is_no_recovery(interrupted, tmp_path):
    interrupted.storage.write("progress.json", Progress(activity="stopping", ledger=LAST).encode())
    ledger = reopen(new_submission(tmp_path), LAST, 50, 1100, 1105)
    assert (ledger.recoveries, ledger.steps_redone, ledger.goodput()) == ({}, 0, 50 / 60)


def test_goodput_falls_while_a_run_is_stalled():
    assert LAST.goodput(now=1100) == 0.5 < LAST.goodput()
