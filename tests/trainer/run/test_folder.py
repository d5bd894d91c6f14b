"""A run's folder that is deleted, unmounted, or asked two things at once."""

import shutil
import signal

import pytest

from components.rendezvous.messages import Invitation
from tests.support.disks import small_disk
from tests.support.runs import wait_until
from tests.support.tasks.probe import Probe
from tests.support.written_runs import new_submission
from trainer.errors import FatalError
from trainer.run.folder import RunFolder, Submission
from trainer.run.records import Claim, Outcome, Requests
from trainer.storage import StorageError, open_storage


def test_a_cancel_and_a_scale_at_one_moment_both_hold(tmp_path):
    scaling = new_submission(tmp_path)
    cancelling, write = scaling.run.submission(1), scaling.storage.write

    def write_just_after_a_cancel(*arguments):
        cancelling.request(cancel=True)
        write(*arguments)

    scaling.storage.write = write_just_after_a_cancel
    scaling.request(nodes=3)
    assert cancelling.requests() == Requests(cancel=True, nodes=3)
    cancelling.request(cancel=True)
    assert cancelling.requests() == Requests(cancel=True, nodes=3)


def test_a_cancel_passes_between_this_release_and_the_first(tmp_path):
    old, new = new_submission(tmp_path), new_submission(tmp_path)
    old.storage.write("requests.json", b'{"cancel":true,"nodes":2}')
    assert old.requests() == Requests(cancel=True, nodes=2)
    new.request(nodes=2)
    new.request(cancel=True)
    assert Requests.model_validate_json(new.storage.read("requests.json")).cancel


@pytest.mark.parametrize("place", ["directory", pytest.param("bucket", marks=pytest.mark.services)])
def test_a_deleted_run_neither_remakes_its_folder_nor_touches_its_successor(place, tmp_path, request):
    storage = tmp_path if place == "directory" else request.getfixturevalue("moto_bucket").url
    record, plain = new_submission(storage).record, open_storage(f"{storage}/run")
    run = RunFolder(plain)
    writer = run.storage  # As a worker's publisher has it, from before there is a submission.
    old = Submission(run, record)
    assert run.claim_generation(1, Claim(submission=1))

    def assert_shut_out():
        before = plain.list()
        with pytest.raises(StorageError, match="was deleted"):
            writer.write("history/00000001/000000.jsonl", b"")
        with pytest.raises(StorageError, match="was deleted"):
            old.end(Outcome(state="succeeded"))
        with pytest.raises(FatalError, match="was deleted"):
            writer.create("checkpoints/step-000000001-g1-0/manifest.json", b"")
        assert old.requests().cancel and "was deleted" in old.outcome().error.message
        assert plain.list() == before

    plain.delete([entry.key for entry in plain.list()])
    assert_shut_out()
    new = new_submission(storage)
    new.run.claim_generation(1, Invitation(submission=1))
    new.set_handle({"job": "new"})
    assert_shut_out()
    with pytest.raises(FatalError, match="was deleted"):
        run.generation_claim(1, Invitation)
    assert (new.number, new.outcome(), old.handle()) == (1, None, None)


def test_fit_ends_when_its_folder_is_deleted(make_run):
    run = make_run(checkpoint={"every": "10 steps"})

    class Deleting(Probe):
        def after_step(self, step):
            if step == 3:
                wait_until(lambda: deleted(run), "the folder to be gone")

    with pytest.raises(FatalError, match="was deleted"):
        run.fit_task(Deleting)
    assert not (run.root / "runs" / "probe").exists()


def deleted(run):
    """A write at the same moment can make `rm -rf` fail."""
    shutil.rmtree(run.folder.url, ignore_errors=True)
    return not (run.root / "runs" / "probe").exists()


@pytest.mark.services
def test_an_unmounted_volume_is_an_outage_and_no_deletion(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        submission = new_submission(disk)
        assert submission.outcome() is None
    for action in (submission.outcome, lambda: submission.run.storage.write("checkpoints/shard", b"")):
        with pytest.raises(StorageError, match="mounted"):
            action()
    assert not submission.requests().cancel and not any(disk.iterdir())


@pytest.mark.services
def test_a_deleted_run_stops_and_a_new_one_of_its_name_starts_from_nothing(make_run):
    """Before that, a copy of its folder is cancelled, scaled and resumed, which it must not notice."""
    old = make_run(held=True, checkpoint={"every": "2 steps"})
    old.submit("--detach")
    old.wait_for(lambda: 12 in old.checkpoint_steps(), "a checkpoint")
    copy = make_run(steps=old.steps)
    wait_until(lambda: copied(old, copy), "a whole copy")
    assert f"is a copy of {old.folder.url}" in copy.launcher("cancel").stdout
    assert "is a copy of" in copy.launcher("scale", 1, expect=2).stderr
    copy.fit()
    assert copy.events("restored")[0]["step"] == 12
    copy.assert_ended_as_if_undisturbed()
    old.train(2)
    assert old.status().state == "running"

    # It sleeps through the deletion and the new start, and then trains and saves beside the new run.
    sleepers = old.processes()
    for process in sleepers:
        process.send_signal(signal.SIGSTOP)
    assert deleted(old)
    new = make_run(held=True, storage=old.spec["storage"], train={"seed": 5})
    new.start()
    new.wait_for_step(3)
    old.release()
    for process in sleepers:
        process.resume()
    wait_until(lambda: not old.processes(), "the old run to stop")
    new.finish()
    assert not new.events("restored") and [row["step"] for row in new.history()] == list(range(5, 61, 5))
    new.assert_ended_as_if_undisturbed()


def copied(run, copy):
    try:
        return shutil.copytree(run.folder.url, copy.folder.url)
    except OSError:  # A file was replaced meanwhile.
        shutil.rmtree(copy.folder.url)


@pytest.mark.long
def test_a_deleted_run_leaves_no_folder_and_its_waiting_submit_says_why(make_run):
    run = make_run(held=True, checkpoint={"every": "2 steps"}, resources={"nodes": 2})
    run.start()
    run.wait_for_step(12)
    wait_until(lambda: deleted(run), "the folder to be gone")
    run.finish(expect=1)
    assert "was deleted or moved" in run.output() and "Traceback" not in run.output()
    assert not run.processes() and not (run.root / "runs" / "probe").exists()
