"""What status says is true, also after copies, damage, refusals and a full disk."""

import io
import json
import os
import shutil
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from rich.console import Console

from launcher.cli import launcher
from launcher.runs.finding import find_submission
from launcher.runs.status import run_status
from launcher.schedulers.local.scheduler import LocalScheduler
from launcher.views.watching import screen
from tests.support.disks import fill, small_disk
from tests.support.runs import wait_until
from tests.support.written_runs import new_submission
from trainer.errors import ConfigError
from trainer.run.liveness import presence_of
from trainer.run.records import BadNode, Failure, Outcome, Progress


def command(*arguments):
    result = CliRunner().invoke(launcher, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


def watched(submission):
    console = Console(file=io.StringIO(), width=120, height=30)
    console.print(screen(run_status(submission), [], [], (120, 30)))
    return console.file.getvalue()


@pytest.fixture
def live(tmp_path):
    (tmp_path / "runs" / "run").mkdir(parents=True)  # As the check of the storage leaves it.
    submission = new_submission(tmp_path / "runs")
    submission.set_handle(presence_of(os.getpid()))
    report(submission)
    return submission


def report(submission, age=0):
    progress = Progress(step=5, total_steps=9, samples_per_second=373, seconds_left=1, time=time.time() - age)
    submission.storage.write("progress.json", progress.encode())


def test_every_view_of_a_stale_status_says_so_and_shows_no_speed(live, tmp_path):
    assert "373 samples/s" in command("status", live.run.url) and not run_status(live).stale
    report(live, age=3600)
    for view in (command("status", live.run.url), watched(live)):
        assert "reported nothing for 1h" in view and "samples/s" not in view
    assert "5/9 (stale)" in command("list", tmp_path / "runs")
    facts = json.loads(command("status", live.run.url, "--json"))
    assert (facts["state"], facts["stale"], facts["samples_per_second"]) == ("running", True, None)


def test_every_view_lists_the_nodes_that_are_set_aside_and_why(live):
    live.set_aside(BadNode(node="node1", host="gpu7", fault="setup", message="[/b] is not mounted"))
    live.set_aside(BadNode(node="node2", host="gpu8", fault="crashes", message="maybe", proven=False))
    live.end(Outcome(state="cancelled"))
    for view in (command("status", live.run.url), command("status", live.run.url, "--watch"), watched(live)):
        assert "node1 on gpu7: [/b] is not mounted" in view and "node2" not in view
    (node,) = json.loads(command("status", live.run.url, "--json"))["bad_nodes"]
    assert (node["node"], node["fault"]) == ("node1", "setup")


def test_no_command_on_a_copy_reaches_the_scheduler(live, tmp_path, monkeypatch):
    copy = shutil.copytree(live.run.url, tmp_path / "copy")
    for method in ("status", "cancel", "scale", "logs"):
        monkeypatch.setattr(LocalScheduler, method, lambda *_: pytest.fail("it was asked"))
    assert f"is a copy of {live.run.url}" in command("cancel", copy)
    command("logs", copy)
    with pytest.raises(ConfigError, match="is a copy of"):
        command("scale", copy, 1)
    shutil.move(live.run.url, tmp_path / "out of sight")
    assert "is a copy of" in command("status", copy)


def test_the_same_folder_under_another_path_is_no_copy(live, tmp_path):
    (tmp_path / "link").symlink_to(live.run.url)
    assert find_submission(str(tmp_path / "link")).handle() == live.handle()
    (tmp_path / "runs").rename(tmp_path / "as another machine mounts it")
    assert run_status(find_submission(str(tmp_path / "as another machine mounts it" / "run"))).is_live


def test_a_finished_run_that_was_moved_resumes(make_run):
    run = make_run(steps=3)
    run.fit()
    shutil.copytree(run.folder.url, run.root / "runs" / "renamed")
    shutil.rmtree(run.folder.url)
    run.change(name="renamed", train={"duration": "5 steps"})
    assert run.status().state == "succeeded"
    assert run.fit().progress.step == 5 and run.events("restored")[0]["step"] == 3


def test_a_checkpoint_that_no_progress_knows_of_is_shown(make_run):
    run = make_run(steps=3)
    run.fit()
    storage = run.folder.latest_submission().storage
    storage.write("progress.json", Progress(step=1).encode())
    storage.write("outcome.json", Outcome(state="failed", error=Failure(kind="oom", message="late")).encode())
    assert (run.status().step, run.status().checkpoint_step) == (3, 3)
    assert "checkpoint step 3, " in command("status", run.folder.url)


@pytest.mark.parametrize("content", [b"", b"[\xff"], ids=["empty", "garbled"])
def test_damaged_records_are_named_and_the_checkpoints_stay_usable(make_run, content):
    run = make_run(steps=3)
    run.fit()
    own = ["handle.json", "outcome.json", "requests.json", "failures/a.json", "set-aside/a.json"]
    keys = [*(f"submissions/000001/{key}" for key in own), "generations/00000001.json"]
    for key in keys:
        run.folder.storage.write(key, content)
    text = command("status", run.folder.url)
    assert all(key in text for key in keys) and "checkpoint step 3" in text
    assert "is not live" in command("cancel", run.folder.url)
    assert run.invitation().coordinator is None and run.folder.superseded(0)
    run.change(train={"duration": "5 steps"})
    assert run.fit().state == "succeeded" and run.events("restored")[0]["step"] == 3


def test_a_run_whose_handle_is_damaged_is_live_while_it_reports(live):
    live.storage.write("handle.json", b"")
    assert run_status(live).state == "running"
    report(live, age=3600)
    assert run_status(live).state == "failed"


def test_a_refused_resume_leaves_a_finished_run_as_it_was(make_run):
    run = make_run(steps=3)
    done, spec = run.fit(), run.spec
    for change in ({"samples": 60}, {"hidden": 9}):
        run.change(args=change, train={"duration": "5 steps"})
        with pytest.raises(ConfigError, match="silently alter"):
            run.fit()
        status = run.status()
        assert (status.state, status.error, status.submission) == ("succeeded", None, 1)
        assert "silently alter" in status.refusal.message
        run.spec = spec
    assert find_submission(run.folder.url).config.args == spec["args"]
    assert run.fit() == done


@pytest.mark.services
def test_a_submit_passes_over_damage_and_exits_with_2_when_only_its_workers_can_refuse(make_run):
    run = make_run(steps=3)
    run.fit()
    run.folder.storage.write("generations/00000001.json", b"")
    refusal = run.submit("--set", "args.hidden=9", "--set", "train.duration=5 steps", expect=2).stderr
    assert "generations/00000001.json is damaged" in refusal and "the shape of the model's" in refusal
    assert run.status().state == "succeeded"
    assert "has finished" in run.submit().stdout


@pytest.mark.long
def test_a_run_with_damaged_records_exports(make_run, tmp_path):
    run = make_run(steps=3)
    run.fit()
    for key in ("handle.json", "outcome.json", "requests.json"):
        run.folder.latest_submission().storage.write(key, b"")
    run.launcher("export", "-o", tmp_path / "weights.safetensors")


@pytest.mark.services
def test_a_cancel_and_its_cause_fit_on_a_full_disk(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        submission = new_submission(disk, recovery={"grace_period": 0.1})
        report(submission, age=3600)
        submission.set_handle({})
        fill(disk)
        text = command("status", submission.run.url)
        assert "(stale)" in text and "disk is full" in text
        assert "is cancelled" in command("cancel", submission.run.url)
        (disk / "filler").unlink()
        assert "disk was full" in command("status", submission.run.url)


@pytest.mark.long
@pytest.mark.parametrize("end", ["cancelled", "failed"])
def test_a_run_on_a_full_disk_is_stale_and_leaves_a_cause(make_run, tmp_path, end):
    with small_disk(tmp_path / "disk") as disk:
        limits = {"checkpoint": {"every": "12 steps", "max_age": 5}, "recovery": {"grace_period": 2}}
        run = make_run(held=True, storage=str(disk), **limits)
        run.submit("--detach")
        run.wait_for(lambda: run.status().checkpoint_step == 12, "a checkpoint")
        run.wait_for(lambda: fill(disk) or run.status().stale, "a stale status")
        assert "disk is full" in run.status().storage_error
        run.wait_for_step(20 if end == "cancelled" else 24)
        if end == "cancelled":
            assert "is cancelled, with a checkpoint of step 12" in run.launcher("cancel").stdout
        wait_until(lambda: not run.processes(), "the run to end")
        Path(disk, "filler").unlink()
        assert run.status().state == end and "disk was full" in run.launcher("status").stdout
        run.release()
        run.fit()
        run.assert_ended_as_if_undisturbed()
