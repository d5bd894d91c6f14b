import multiprocessing
import random
import shutil
import tarfile
import threading
from pathlib import Path

import pytest

from tests.support.corpora import documents, size_of, write_corpus
from trainer import Shards
from trainer.config.model import Streaming
from trainer.errors import ConfigError
from trainer.streaming import settings
from trainer.streaming.cache.folder import CacheFolder

ROWS = documents(1500)


@pytest.fixture
def shards(tmp_path):
    return Shards(write_corpus(tmp_path / "data", [500] * 3))


def as_a_new_process(cache, size=2**30):
    """The size may be less than a spec can give."""
    settings.use(settings.Settings(Streaming.model_construct(cache_dir=str(cache), cache_size=size)))


def read_at_random(shards, cache, seed):
    as_a_new_process(cache, 2**16)
    for index in random.Random(seed).sample(range(len(ROWS)), 300):
        assert shards[index] == ROWS[index]


def test_processes_share_a_small_cache_and_keep_to_its_size(shards, tmp_path):
    assert size_of(tmp_path / "data") > 4 * 2**16 and len(shards)
    fork = multiprocessing.get_context("fork")
    readers = [fork.Process(target=read_at_random, args=(shards, tmp_path / "cache", n)) for n in range(3)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    assert [reader.exitcode for reader in readers] == [0] * 3
    assert 0 < size_of(tmp_path / "cache") <= 2**16


def test_what_is_cached_is_not_fetched_again(shards, tmp_path):
    as_a_new_process(tmp_path / "cache")
    assert list(shards) == ROWS
    shutil.rmtree(tmp_path / "data")
    as_a_new_process(tmp_path / "cache")
    assert list(shards) == ROWS


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-50], lambda data: bytes(len(data)), lambda data: data.upper()],
    ids=["empty", "cut", "zeros", "altered"],
)
def test_a_damaged_block_is_fetched_again(shards, tmp_path, damage):
    as_a_new_process(tmp_path / "cache")
    assert list(shards) == ROWS
    for path in (tmp_path / "cache").glob("*.block"):
        path.write_bytes(damage(path.read_bytes()))
    as_a_new_process(tmp_path / "cache")
    assert list(shards) == ROWS


def test_a_cache_that_is_deleted_in_use_or_smaller_than_a_block_still_serves(shards, tmp_path):
    as_a_new_process(tmp_path / "cache", 1)
    assert shards[0] == ROWS[0]
    shutil.rmtree(tmp_path / "cache")
    assert list(shards) == ROWS


def test_one_process_fetches_a_block_while_others_wait_but_not_for_ever(monkeypatch):
    folder, begun, thawed = CacheFolder(settings.current().streaming), threading.Event(), threading.Event()

    def frozen(file):
        begun.set()
        thawed.wait()

    first = threading.Thread(target=folder.fill, args=("a", 1, frozen), kwargs={"wait": True})
    first.start()
    try:
        assert begun.wait(60)
        assert folder.fill("a", 1, pytest.fail, wait=False) is None
        monkeypatch.setattr("trainer.streaming.cache.folder._LONGEST_WAIT", 0.01)
        assert folder.fill("a", 1, lambda file: file.write(b"x"), wait=True).size == 1
    finally:
        thawed.set()
        first.join()


def test_a_folder_that_cannot_be_made_is_named(shards, tmp_path):
    as_a_new_process(tmp_path / "data" / "0000.jsonl" / "cache")
    with pytest.raises(ConfigError, match=r"cannot be cached in .*Set streaming\.cache_dir"):
        shards[0]


@pytest.mark.parametrize("pattern", ["$SCRATCH/cache", "${SCRATCH}/cache"])
def test_a_variable_that_is_not_set_gives_the_usual_folder(pattern, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("SCRATCH", raising=False)
    assert CacheFolder(Streaming(cache_dir=pattern)).path == CacheFolder(Streaming()).path
    assert "names $SCRATCH, which is not set here" in caplog.text
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    assert CacheFolder(Streaming(cache_dir=pattern)).path == tmp_path / "cache"


@pytest.mark.parametrize(("written", "meant"), [("a$$b", "a$b"), ("share$", "share$"), ("$5", "$5")])
def test_a_dollar_sign_that_names_no_variable_stays(written, meant, tmp_path):
    assert CacheFolder(Streaming(cache_dir=f"{tmp_path}/{written}")).path == tmp_path / meant


@pytest.mark.long
def test_a_cache_beside_the_spec_is_not_frozen_and_the_users_own_folder_still_is(make_run):
    run = make_run(steps=3)
    for name in (".", "cache"):
        folder = CacheFolder(Streaming(cache_dir=str(run.path.parent / name)))
    folder.fill("a", 1, lambda file: file.write(b"x"), wait=True)
    (run.path.parent / "beside.txt").touch()
    run.submit()
    with tarfile.open(next(Path(run.folder.url).glob("code/*.tar.gz"))) as archive:
        assert {Path(name).name for name in archive.getnames()} == {"probe.py", "beside.txt"}
