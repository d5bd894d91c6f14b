"""How long workers may stay once the run has an outcome."""

import time

import pytest

from components.agent import stopping
from tests.support.runs import wait_until
from tests.support.written_runs import new_submission
from trainer.run.catalog import CheckpointId
from trainer.run.records import Failure, Outcome, Progress
from trainer.storage import Storage

FAILED = Outcome(state="failed", error=Failure(kind="exception", message="another node gave up"))


@pytest.mark.parametrize(("state", "seconds"), [("failed", 120), ("succeeded", 10), ("cancelled", 10)])
def test_only_a_run_that_may_be_unsaved_gets_its_grace_period(tmp_path, state, seconds):
    stop, before = stopping.StopRequest(new_submission(tmp_path)), time.monotonic()
    stop.end_with(Outcome(state=state))
    assert before + seconds <= stop.deadline <= time.monotonic() + seconds


def test_the_grace_period_ends_once_the_last_step_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(stopping, "SECONDS_TO_WIND_UP", 0.0)
    monkeypatch.setattr(Storage, "refresh_seconds", 0.01)
    monkeypatch.setattr(stopping.stop_signals, "STOP_SIGNALS", {})
    submission, looks = new_submission(tmp_path), []
    submission.storage.write("progress.json", Progress(step=7).encode())
    submission.end(FAILED)
    submission.progress = lambda real=submission.progress: looks.append(1) or real()
    stop = stopping.StopRequest(submission)
    stop.listen(set)
    wait_until(lambda: len(looks) > 5, "several looks")
    assert stop.deadline > time.monotonic()
    submission.run.storage.write(CheckpointId(1, 7).manifest_key, b"")
    wait_until(lambda: stop.deadline < time.monotonic(), "the deadline", timeout=60)


@pytest.mark.long
def test_a_waiting_submit_returns_after_a_slow_save_that_follows_a_failure(make_run):
    run = make_run(
        held=True, args={"faults": [{"at": "state_dict", "step": 12, "do": "sleep", "seconds": 35}]}
    )
    run.start()
    run.wait_for(lambda: (status := run.status()) and status.step == 12, "step 12")
    run.folder.latest_submission().end(FAILED)

    assert run.process.wait(120) == 1
    assert run.faults_fired() == 1 and not run.processes()
    assert "another node gave up" in run.output() and "checkpoint step 12, " in run.output()
    run.release()
    run.fit()
    run.assert_ended_as_if_undisturbed()


@pytest.mark.long
def test_a_hung_worker_with_nothing_to_save_does_not_hold_its_node(make_run):
    faults = [{"at": "loss", "step": 11, "do": "hang"}]
    recovery = {"grace_period": 3600, "hang_timeout": 3600}
    run = make_run(args={"faults": faults}, checkpoint={"every": "10 steps"}, recovery=recovery)
    run.start()
    run.wait_for(lambda: run.faults_fired() and run.checkpoint_steps(), "the hang")
    run.folder.latest_submission().end(FAILED)
    run.finish(expect=1)
    assert not run.processes()
