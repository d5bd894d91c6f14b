"""A checkpoint is whole or absent, and a run never restarts from zero silently."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.groups import train_probe_on
from tests.support.runs import assert_same_bits
from trainer.errors import CheckpointError, ConfigError
from trainer.run.catalog import Catalog, CheckpointId, Manifest, retained
from trainer.storage import StorageError
from trainer.storage.directory.backend import DirectoryStorage

CONSTANT = {"schedule": {"name": "constant"}}


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


DAMAGES = {
    "is missing": lambda folder: (folder / "shard-00001.safetensors").unlink(),
    "bytes instead of": lambda folder: (folder / "shard-00001.safetensors").write_bytes(b"short"),
    "does not match its checksum": lambda folder: flip_a_bit(folder / "shard-00001.safetensors"),
    "is broken": lambda folder: (folder / "manifest.json").write_text('{"format": 1, "st'),
    "was altered": lambda folder: edit(folder / "manifest.json", objects=[]),
    "has no manifest": lambda folder: (folder / "manifest.json").unlink(),
}


@pytest.fixture
def run(make_run):
    """It has checkpoints of steps 5 and 10, and is asked for 15."""
    run = make_run(steps=10, train=CONSTANT, checkpoint={"permanent_every": "5 steps"})
    run.fit()
    run.change(train={"duration": "15 steps"})
    return run


def folders(run):
    return sorted(Path(run.folder.url, "checkpoints").iterdir())


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_passed_over_loudly(run, damage):
    DAMAGES[damage](folders(run)[-1])
    train_probe_on(3, run)

    (event,) = run.events("checkpoint-damaged")
    assert damage in event["message"] and "step-000000010" in event["message"]
    assert [event["step"] for event in run.events("restored")] == [5]
    assert [row["step"] for row in run.history()] == [5, 10, 15]
    run.assert_ended_as_if_undisturbed()


@pytest.mark.parametrize("damage", DAMAGES)
def test_the_run_fails_if_no_checkpoint_loads(run, damage):
    for folder in folders(run):
        DAMAGES[damage](folder)
    with pytest.raises(CheckpointError, match="now has none" if damage == "has no manifest" else damage):
        run.fit()
    assert (run.status().state, run.last_step(), len(folders(run))) == ("failed", 10, 2)


def test_the_run_fails_if_the_checkpoints_cannot_be_listed(run, monkeypatch):
    listings = []

    def refuse(storage, prefix="", real=DirectoryStorage.list):
        listings.append(prefix)
        if prefix == "checkpoints" and listings.count(prefix) > 1:  # The submit's own look succeeds.
            raise StorageError("listing is denied")
        return real(storage, prefix)

    monkeypatch.setattr(DirectoryStorage, "list", refuse)
    monkeypatch.setattr("trainer.checkpoint.restore.PATIENCE_SECONDS", 0.2)
    with pytest.raises(CheckpointError, match="cannot be read: listing is denied"):
        run.fit()
    assert len(run.noted_steps()) == 10


def test_a_newer_format_is_refused_by_name(run):
    edit(folders(run)[-1] / "manifest.json", format=4)
    with pytest.raises(ConfigError, match="has format 4, and this version reads up to format 3"):
        run.fit()


def test_a_stored_run_of_format_1_opens_whole_and_resumes(make_run):
    """The fixture was written by the first release, and may never be regenerated."""
    run = make_run(
        steps=10, train=CONSTANT, validation={"every": "3 steps", "best": [{"metric": "loss", "mode": "min"}]}
    )
    shutil.copytree(Path(__file__).parent / "format-1", run.folder.url)

    status = run.status_json()
    assert (status["state"], status["step"], status["world_size"]) == ("succeeded", 6, 2)
    assert status["validation"]["samples"] == 37
    assert "Run succeeded at step 6" in run.launcher("logs").stdout
    assert [row["step"] for row in run.history()] == [5, 6]
    assert "DAMAGED" not in run.launcher("checkpoints", "--verify").stdout
    run.fit()
    assert [event["step"] for event in run.events("restored")] == [6]
    # Within rounding, since it was trained on other hardware.
    torch.testing.assert_close(run.state(), run.undisturbed().state(), rtol=1e-3, atol=1e-4)


def manifest(generation, step, permanent=False, **best):
    facts = {"time": 0, "serial": 0, "validation": {}, "identity": {}, "objects": ()}
    return Manifest(generation=generation, step=step, permanent=permanent, best=best, **facts)


def test_retention_keeps_the_last_the_best_and_the_permanent_each_once():
    newest_first = [manifest(2, 60, a=20, b=60), manifest(2, 50), manifest(1, 50), manifest(1, 40)]
    newest_first += [manifest(1, 30, permanent=True), manifest(1, 20, a=20), manifest(1, 10, a=10)]
    assert retained(newest_first, keep=2) == {(2, 60, 0), (2, 50, 0), (1, 30, 0), (1, 20, 0)}


def test_pruning_clears_leftovers_and_touches_nothing_newer_or_foreign(run):
    storage = run.folder.storage
    stays = [f"{CheckpointId(9, 3).folder}/shard-00000.safetensors", "checkpoints/notes.txt", "mine/file"]
    for key in [*stays, f"{CheckpointId(1, 7).folder}/shard-00000.safetensors"]:
        storage.write(key, b"x")
    catalog = Catalog(storage)
    saved = run.state()
    catalog.prune(catalog.committed()[0], keep=1)

    assert [checkpoint.step for checkpoint in catalog.contents()] == [3, 10, 5]
    assert all(storage.read(key) == b"x" for key in stays)
    assert_same_bits(run.state(), saved)


def test_a_manifest_that_lands_after_its_shards_were_cleared_displaces_no_whole_copy(run):
    catalog = Catalog(run.folder.storage)
    newest, permanent = catalog.committed()
    late = catalog.manifest(permanent).replace(serial=permanent.serial + 1).sealed()
    catalog.storage.write(late.id.manifest_key, late.encode())
    catalog.prune(newest, keep=2)
    assert catalog.committed() == [newest, permanent]


def test_many_permanent_checkpoints_are_not_all_listed_at_every_save(tmp_path, monkeypatch):
    storage, listed = DirectoryStorage(tmp_path), []
    catalog, real_list = Catalog(storage), storage.list
    monkeypatch.setattr(storage, "list", lambda prefix: listed.extend(found := real_list(prefix)) or found)
    facts = {"generation": 1, "time": 0, "best": {}, "validation": {}, "identity": {}, "objects": ()}
    for step in range(1, 401):
        manifest = Manifest(step=step, serial=step, permanent=step % 2 == 0, **facts).sealed()
        storage.write(manifest.id.manifest_key, manifest.encode(), durable=False)
        if step == 350:
            storage.write(f"{CheckpointId(1, 349, 0).folder}/shard-00000.safetensors", b"left over")
        catalog.prune(manifest.id, keep=3)

    assert len(listed) < 400 * 15
    assert [found.step for found in catalog.contents()] == [400, 399, *range(398, 0, -2)]
