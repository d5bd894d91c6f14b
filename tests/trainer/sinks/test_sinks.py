"""With the real clients, offline."""

import json
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from wandb.proto.wandb_internal_pb2 import Record

from tests.support.scraping import endless_run, gated
from tests.support.written_runs import new_submission, train_row, validation_row, write_rows

BLOCK, HEADER = 32768, 7


@pytest.fixture(autouse=True)
def _wandb_stays_here(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "wandb-home"))


def copy_to(sink, submission):
    subprocess.run([sys.executable, "-m", "trainer.sinks", submission.run.url, sink], check=True)


def board_points(folder, tag):
    board = EventAccumulator(str(Path(folder, "tensorboard")), {"scalars": 0}, purge_orphaned_data=False)
    return [(event.step, event.value) for event in board.Reload().Scalars(tag)]


def wandb_records(path):
    """An offline run is a LevelDB log: blocks of chunks, of which types 1 and 4 end a record."""
    data, at, record = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + HEADER : at + HEADER + length], at + HEADER + length
        if kind in (1, 4) and at <= len(data):
            yield Record.FromString(record)
            record = b""


def wandb_runs(folder):
    """Each process's run, and the rows of them all."""
    records = [
        one for path in sorted(Path(folder).glob("wandb/offline-*/*.wandb")) for one in wandb_records(path)
    ]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    return [record.run for record in records if record.HasField("run")], rows


def rewound_after(copy, submission):
    """Copies a history, and again after the run has gone back to step 1 and on to step 3."""
    write_rows(submission, "history/00000001", [train_row(1, loss=4.0), train_row(2, loss=3.0)])
    copy()
    redone = [train_row(2, loss=2.0), validation_row(2, {"dice": 0.5, "nan": None}), train_row(3, loss=1.0)]
    write_rows(submission, "history/00000002", [{"kind": "rewind", "step": 1}, *redone])
    copy()


def test_tensorboard_has_each_step_once_after_a_resume(tmp_path):
    submission = new_submission(tmp_path)
    rewound_after(lambda: copy_to("tensorboard", submission), submission)
    assert board_points(submission.run.url, "train/loss") == [(1, 4.0), (2, 2.0), (3, 1.0)]
    assert board_points(submission.run.url, "validation/dice") == [(2, 0.5)]


def test_tensorboard_gets_the_settings_without_the_environment(tmp_path):
    copy_to("tensorboard", submission := new_submission(tmp_path, args={"sizes": [1, 2]}, env={"A": "b"}))
    board = EventAccumulator(f"{submission.run.url}/tensorboard").Reload()
    (content,) = board.PluginTagToContent("hparams").values()
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    assert settings["train.optimizer.lr"].number_value == 1e-3
    assert (settings["args.sizes"].string_value, "env.A" in settings) == ("[1, 2]", False)


@pytest.mark.services
def test_tensorboard_files_reach_an_object_store(moto_bucket, tmp_path):
    submission = new_submission(moto_bucket.url)
    rewound_after(lambda: copy_to("tensorboard", submission), submission)
    (entry,) = submission.run.storage.list("tensorboard")
    (tmp_path / "tensorboard").mkdir()
    (tmp_path / entry.key).write_bytes(submission.run.storage.read(entry.key))
    assert board_points(tmp_path, "train/loss") == [(1, 4.0), (2, 2.0), (3, 1.0)]


@pytest.mark.services
def test_wandb_stays_one_run_with_each_step_once_after_a_resume(tmp_path):
    submission = new_submission(tmp_path, logging={"wandb": "tests"})
    rewound_after(lambda: copy_to("wandb", submission), submission)
    runs, rows = wandb_runs(submission.run.url)
    assert len({(run.run_id, run.project, run.display_name) for run in runs}) == 1 < len(runs)
    settings = {item.key: json.loads(item.value_json) for item in runs[0].config.update}
    assert settings["train"]["batch_size"] == 4 and "env" not in settings
    assert [row["step"] for row in rows if "train/loss" in row] == [1, 2, 3]
    assert [(row["step"], row["validation/dice"]) for row in rows if "validation/dice" in row] == [(2, 0.5)]


@pytest.mark.services
def test_both_sinks_carry_on_when_rank_0_dies(make_run):
    run = endless_run(make_run, resources={"nodes": "1-2"}, logging={"tensorboard": True, "wandb": "tests"})
    folder = Path(run.folder.url)
    run.start()
    run.wait_for_workers(2)
    run.wait_for_step(10)

    def await_files(but=frozenset()):
        def both():
            files = {*folder.glob("tensorboard/events.*"), *folder.glob("wandb/offline-*/*.wandb")} - but
            return len(files) == 2 and files

        return run.wait_for(both, "a new file of each sink")

    with gated(run):
        first_files = await_files()
        (worker,) = run.workers_of(run.wait_for(lambda: run.events("group"), "the group")[-1]["nodes"][0])
        worker.kill()
    run.wait_for_step(run.last_step() + 10)
    with gated(run):
        await_files(but=first_files)
    run.launcher("cancel")
    assert run.events("crash")
    steps = [row["step"] for row in run.history()]
    assert steps == list(range(5, run.status().step + 1, 5))
    assert [step for step, _ in board_points(folder, "train/loss")] == steps
    runs, rows = wandb_runs(folder)
    assert {f"run-{one.run_id}.wandb" for one in runs} == {
        f.name for f in first_files if f.suffix == ".wandb"
    }
    assert [row["step"] for row in rows] == steps


def test_a_sink_that_fails_is_reported_and_training_goes_on(make_run):
    run = make_run(steps=5, metrics={"port": 0}, logging={"tensorboard": True})
    Path(run.folder.url).mkdir(parents=True)
    Path(run.folder.url, "tensorboard").write_text("a file in the folder's place")
    assert run.fit().state == "succeeded"
    (event,) = run.events("sink-error")
    assert event["message"].startswith("Training goes on without tensorboard: ")


@pytest.mark.long
def test_a_sink_that_is_stuck_delays_the_outcome_only_briefly_and_is_reported(
    make_run, tmp_path, monkeypatch
):
    stuck = tmp_path / "stuck"
    (tmp_path / "tensorboard.py").write_text(f"import time; open({str(stuck)!r}, 'w'); time.sleep(3600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    run = make_run(steps=5, metrics={"port": 0}, logging={"tensorboard": True})
    assert run.fit().state == "succeeded"
    assert stuck.exists() and time.time() - run.events("succeeded")[0]["time"] < 20
    (event,) = run.events("sink-error")
    assert f"python -m trainer.sinks {run.folder.url} tensorboard" in event["message"]
