"""Saves through crashes and through a store that misbehaves."""

import errno
import itertools
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.fault_proxy import Fault
from tests.support.groups import fit_on, train_probe_on
from tests.support.runs import assert_same_bits, signal_family, wait_until
from tests.support.tasks.crashing import CrashingProbe
from trainer.run.catalog import Catalog
from trainer.storage import StorageError
from trainer.storage.directory.backend import DirectoryStorage

CONSTANT = {"schedule": {"name": "constant"}}
OFTEN = {"every": "5 steps"}
services = pytest.mark.services


@services
@pytest.mark.parametrize("store", ["directory", pytest.param("minio_bucket", marks=pytest.mark.long)])
def test_a_crash_at_any_storage_operation_of_a_save_leaves_a_whole_checkpoint(make_run, request, store):
    place = {} if store == "directory" else {"storage": request.getfixturevalue(store).url}
    calm = make_run(steps=12, train=CONSTANT).undisturbed().state()
    crashes, resumed_from = [], set()
    for attempt in itertools.count():
        run = make_run(steps=4, name=f"crash-{attempt}", train=CONSTANT, checkpoint={"keep": 1}, **place)
        run.fit()
        run.change(train={"duration": "8 steps"})
        codes = fit_on(2, CrashingProbe, run.spec | {"args": run.spec["args"] | {"spared": crashes}})
        if codes == [0, 0]:
            break
        assert codes == [-signal.SIGKILL] * 2
        crashes += (run.notes / "crashed").read_text().splitlines()

        run.change(train={"duration": "12 steps"})
        run.fit()
        resumed_from.add(run.events("restored")[-1]["step"])
        assert_same_bits(run.state(), calm)
        assert [checkpoint.step for checkpoint in Catalog(run.folder.storage).contents()] == [12]
        assert all("no manifest" in event["message"] for event in run.events("checkpoint-damaged"))

    assert resumed_from == {4, 8}
    for expected in (
        "write .*shard",
        "write .*receipt",
        "create .*manifest",
        "delete .*manifest",
        "delete .*shard",
    ):
        assert any(re.match(expected, crash) for crash in crashes), expected


def test_a_slow_store_merges_routine_saves_but_drops_no_best_or_permanent_one(make_run, monkeypatch):
    best = {"every": "10 steps", "best": [{"metric": "loss", "mode": "min"}]}
    checkpoint = {"every": "1 step", "permanent_every": "25 steps", "keep": 99}
    run = make_run(steps=60, validation=best, checkpoint=checkpoint)
    calm, buffers = run.undisturbed(checkpoint=checkpoint), set()

    def slow_write(storage, key, data, real=DirectoryStorage.write, **options):
        if key.endswith("shard-00001.safetensors"):
            buffers.add(data.obj.ctypes.data)
            # Until training is well ahead, or is at a step where it may have to wait for this save.
            step = int(re.search(r"step-(\d+)", key)[1])
            wait_until(
                lambda: (
                    run.last_step() >= min(step + 7, 60) or run.last_step() % 5 == 0 < run.last_step() - step
                ),
                "steps",
            )
        real(storage, key, data, **options)

    monkeypatch.setattr(DirectoryStorage, "write", slow_write)
    run.fit()

    assert len(run.checkpoint_steps()) < 40 and len(buffers) <= 2  # The optimizer's moments appear once.
    for checkpoint in ("25", "50", "best", "last"):
        assert_same_bits(run.state(checkpoint), calm.state(checkpoint))


def test_a_full_disk_does_not_stop_training_and_success_waits_for_the_last_checkpoint(make_run, monkeypatch):
    run, full = make_run(checkpoint=OFTEN), threading.Event()

    def write(storage, key, data, real=DirectoryStorage.write, **options):
        if full.is_set() and key.startswith("checkpoints"):
            raise StorageError(f"{key}: {errno.errorcode[errno.ENOSPC]}")
        real(storage, key, data, **options)

    monkeypatch.setattr(DirectoryStorage, "write", write)
    full.set()
    with ThreadPoolExecutor() as pool:
        training = pool.submit(run.fit)
        try:
            wait_until(
                lambda: run.last_step() == 30 and "ENOSPC" in (run.status().storage_error or ""), "the error"
            )
            assert (run.status().state, run.checkpoint_steps()) == ("running", [])
        finally:
            full.clear()
        assert training.result().state == "succeeded"
    run.assert_ended_as_if_undisturbed()


@services
def test_a_really_full_disk_is_waited_out(make_run, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=True)
    try:
        run = make_run(held=True, storage=str(disk), checkpoint=OFTEN)
        run.start()
        run.wait_for_step(10)
        with pytest.raises(OSError, match="No space"), (disk / "filler").open("wb", buffering=0) as filler:
            for _ in range(10):
                filler.write(bytes(2**20))
        run.wait_for_step(run.last_step() + 40)
        (disk / "filler").unlink()
        run.finish()
        assert any(
            "space" in event["message"] or "full" in event["message"] for event in run.events("storage-error")
        )
        assert [row["step"] for row in run.history()] == list(range(5, run.steps + 1, 5))
        run.assert_ended_as_if_undisturbed()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@services
def test_a_whole_run_lives_on_s3_and_no_secret_gets_there(make_run, moto_bucket):
    secret = "hf_0123456789abcdef"
    run = make_run(
        storage=moto_bucket.url, resources={"workers": 2}, env={"HF_TOKEN": secret}, checkpoint=OFTEN
    )
    shown = run.submit("--dry-run").stdout + run.submit().stdout + run.launcher("logs").stdout

    storage = run.folder.storage
    stored = b"".join(storage.read(entry.key) for entry in storage.list())
    for hidden in (secret, moto_bucket.server.secret_key):
        assert hidden not in shown and hidden.encode() not in stored
    assert run.launcher("checkpoints", "--verify").stdout.count("intact") == len(run.checkpoint_steps()) > 0
    run.assert_ended_as_if_undisturbed()


@services
def test_steps_go_on_through_slow_downs_resets_and_stalls(make_run, proxied_bucket, fault_proxy):
    run = make_run(
        held=True, steps=70, storage=proxied_bucket.url, resources={"workers": 2}, checkpoint=OFTEN
    )
    run.change(env={"TRAINER_S3_TIMEOUT": "3", "AWS_MAX_ATTEMPTS": "1"})
    run.start()
    run.wait_for_step(6)
    faults = (Fault.SLOW_DOWN, Fault.RESET, Fault.STALL, Fault.LOSE_ANSWER)
    for fault in faults:
        with fault_proxy.injecting(fault, method="PUT", path="checkpoints"):
            run.train(5)
            fault_proxy.wait_until_fired(fault)
            run.wait_for(lambda: run.status().storage_error, f"{fault} in the status")
            run.train(3)
        healed_at = run.last_step()
        run.train(5)
        run.wait_for(
            lambda at=healed_at: max(run.checkpoint_steps(), default=0) >= at, f"a save after {fault}"
        )
        run.wait_for(lambda: not run.status().storage_error, f"{fault} to leave the status")
    assert run.status().checkpoint_age is not None
    run.finish()

    assert len({event["step"] for event in run.events("storage-error") if "step" in event}) >= len(faults)
    assert run.steps_lost() == 0
    run.assert_ended_as_if_undisturbed()


@services
def test_the_status_names_any_workers_storage_error_for_as_long_as_it_lasts(
    make_run, proxied_bucket, fault_proxy
):
    run = make_run(held=True, storage=proxied_bucket.url, resources={"nodes": "1-2"}, checkpoint=OFTEN)
    run.change(env={"AWS_MAX_ATTEMPTS": "1"})
    run.start()
    pair = run.wait_for(
        lambda: next((event["nodes"] for event in run.events("group") if event["world_size"] == 2), None),
        "a group of two",
    )

    def shown():
        return run.status().storage_error or ""

    # Only rank 1 writes this object. Rank 0, which writes the status, merely waits for it.
    fault_proxy.inject(Fault.SLOW_DOWN, method="PUT", path="receipt-1")
    run.train(5)
    run.wait_for(lambda: "SlowDown" in shown(), "the error in the status")
    fault_proxy.inject(Fault.FULL, method="PUT", path="receipt-1")
    fault_proxy.clear(Fault.SLOW_DOWN)
    run.wait_for(lambda: "the store is full" in shown(), "the changed error in the status")
    assert "receipt-1" in run.launcher("status").stdout

    run.kill_node(pair[1])
    fault_proxy.clear()
    run.wait_for(lambda: not shown(), "the error to go with its worker")
    run.finish()
    run.assert_ended_as_if_undisturbed()


@services
def test_steps_go_on_through_a_restart_of_the_server_with_new_credentials(
    make_run, own_minio, monkeypatch, tmp_path
):
    bucket = own_minio.new_bucket().use(monkeypatch, tmp_path / "credentials")
    run = make_run(held=True, storage=bucket.url, resources={"workers": 2}, checkpoint=OFTEN)
    run.change(env={"AWS_MAX_ATTEMPTS": "1"})
    run.start()
    run.wait_for_step(6)
    own_minio.stop()
    run.wait_for_step(run.last_step() + 20)
    own_minio.start("rotated-key", "rotated-secret")
    run.wait_for_step(run.last_step() + 20)
    bucket.environment(tmp_path / "credentials")
    run.finish()

    assert run.events("storage-error")
    assert [row["step"] for row in run.history()] == list(range(5, run.steps + 1, 5))
    run.assert_ended_as_if_undisturbed()


@services
@pytest.mark.parametrize(
    "refused",
    [pytest.param("checkpoints", marks=pytest.mark.long), "receipt-1"],
    ids=["every worker", "rank 1 alone"],
)
def test_past_the_maximum_age_the_run_stops_and_names_the_error(
    make_run, proxied_bucket, fault_proxy, refused
):
    run = make_run(
        held=True, storage=proxied_bucket.url, resources={"workers": 2}, checkpoint=OFTEN | {"max_age": "6s"}
    )
    run.change(env={"AWS_MAX_ATTEMPTS": "1"})
    run.start()
    run.wait_for(run.checkpoint_steps, "a checkpoint")
    with fault_proxy.injecting(Fault.FULL, method="PUT", path=refused):
        run.allow(20)
        assert run.process.wait(120) == 1

    status = run.status()
    assert status.state == "failed" and "checkpoint.max_age" in status.error.message
    assert "checkpoints/step-" in status.error.message and "full" in status.error.message.lower()
    run.release()
    run.fit()
    run.assert_ended_as_if_undisturbed()


@services
def test_a_restore_reads_the_store_once_whatever_the_number_of_workers(make_run, proxied_bucket, fault_proxy):
    run = make_run(steps=4, storage=proxied_bucket.url, train=CONSTANT, args={"ballast": 24})
    train_probe_on(2, run)
    size = Catalog(run.folder.storage).newest().size
    run.change(train={"duration": "6 steps"})
    fault_proxy.downloaded.clear()
    with fault_proxy.injecting(Fault.TRUNCATE, method="GET", path="shard-00001", times=1):
        train_probe_on(5, run)

    downloaded = sum(count for path, count in fault_proxy.downloaded.items() if ".safetensors" in path)
    assert size <= downloaded - 24 * 2**20 < 1.2 * size  # The last save reads the frozen weights back.
    assert not run.events("checkpoint-damaged")
    run.assert_ended_as_if_undisturbed()


@pytest.mark.long
def test_a_best_checkpoint_outlives_the_worker_that_was_uploading_it(make_run, proxied_bucket, fault_proxy):
    checkpoint = {"permanent_every": "200 steps"}
    validation = {"at_start": True, "best": [{"metric": "samples", "mode": "max"}]}
    run = make_run(held=True, storage=proxied_bucket.url, resources={"workers": 3}, args={"ballast": 6})
    run.change(validation=validation, checkpoint=checkpoint)
    with fault_proxy.injecting(Fault.SLOW_DOWN, method="PUT", path="step-000000000-g1-"):
        run.start()
        psutil.Process(min(run.wait_for_workers(3))).kill()
        run.wait_for(lambda: 0 in run.checkpoint_steps(), "the survivors' upload")
    run.finish()

    assert_same_bits(run.state("best"), run.undisturbed().state("best"))
    assert run.state("best")["step"] == 0


@pytest.mark.long
def test_a_stale_writer_that_wakes_up_neither_commits_over_nor_prunes_the_live_run(
    make_run, proxied_bucket, fault_proxy
):
    run = make_run(held=True, storage=proxied_bucket.url, checkpoint=OFTEN | {"keep": 1})
    stale = run.start()
    run.wait_for(run.checkpoint_steps, "a checkpoint")
    # It falls asleep at the worst moment: past its look at the fence, with its manifest on the wire.
    fault_proxy.inject(Fault.HOLD, method="PUT", path="manifest.json", times=1)
    run.allow(20)
    fault_proxy.wait_until_fired(Fault.HOLD)
    sleepers = signal_family(psutil.Process(stale.pid), signal.SIGSTOP)
    submission = run.folder.latest_submission()
    submission.set_handle(submission.handle() | {"machine": "one that has long been silent", "seen": 0})
    run.release()
    run.fit()
    live = Catalog(run.folder.storage).newest()

    fault_proxy.clear()
    for process in sleepers:
        process.resume()
    assert stale.wait(120) == 1
    assert Catalog(run.folder.storage).newest() == live
    assert (live.step, run.status().submission) == (run.steps, 2)
    run.assert_ended_as_if_undisturbed()
