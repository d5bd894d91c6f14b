"""What is particular to a directory. NFS and broken disks are imitated by failing the system call."""

import errno
import os
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from trainer.errors import ConfigError
from trainer.storage import StorageError, check_storage, open_storage


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def storage(root):
    return open_storage(str(root))


@contextmanager
def failing(call, code, *, after_acting=False):
    real, fired = getattr(os, call), []

    def fail(*arguments):
        fired.append(arguments)
        if after_acting:
            real(*arguments)
        raise OSError(code, os.strerror(code))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, call, fail)
        yield
    assert fired


def test_opening_touches_nothing_and_imports_neither_boto3_nor_torch(root):
    code = "import sys, trainer.storage as s; s.open_storage(sys.argv[1]).list(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, root], text=True).split()
    assert not {"boto3", "botocore", "torch"} & set(modules)
    assert not root.exists()


def test_a_relative_path_is_fixed_when_it_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    assert open_storage("runs/").url == str(tmp_path / "runs")
    assert open_storage("~/runs").url == "/home/someone/runs"


@pytest.mark.parametrize(
    "url", ["", "gs://bucket", "s3:/bucket", "s3://", "s3://bucket/../x", "s3://id:hunter2@b"]
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(ConfigError, match="s3://") as caught:
        open_storage(url)
    assert "hunter2" not in str(caught.value)


def test_files_get_the_permissions_of_the_umask(storage, root):
    before = os.umask(0o002)
    try:
        storage.write("a/written", b"")
        storage.create("a/created", b"")
    finally:
        os.umask(before)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in root.rglob("*")}
    assert modes == {"a": 0o775, "written": 0o664, "created": 0o664}


def test_only_a_durable_write_syncs_the_file_and_its_folders(storage, root, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    storage.write("quick", b"x", durable=False)
    assert synced == []
    storage.create("a/key", b"x")
    assert synced == [path.stat().st_ino for path in (root / "a/key", root / "a", root, root.parent)]


def test_a_full_disk_keeps_the_old_object_and_leaves_no_debris(storage, root):
    storage.write("key", b"old")
    with failing("fsync", errno.ENOSPC):
        for key in ("key", "new/folder/key"):
            with pytest.raises(StorageError, match="No space left"):
                storage.write(key, b"new")
    assert list(root.iterdir()) == [root / "key"]
    assert storage.read("key") == b"old"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EDQUOT, errno.EACCES])
def test_the_check_explains_a_disk_that_takes_no_writes(storage, code):
    with failing("mkdir", code), pytest.raises(ConfigError, match=os.strerror(code)):
        check_storage(storage)


def test_a_root_that_cannot_be_read_does_not_pass_for_an_empty_one(storage, root):
    for listing in (storage.list, storage.folders):
        with failing("scandir", errno.EACCES), pytest.raises(StorageError, match="Permission denied"):
            listing()
    root.symlink_to("unmounted")
    with pytest.raises(StorageError, match="No such file"):
        storage.list()
    root.unlink()
    root.write_text("a file")
    with pytest.raises(StorageError, match="Not a directory"):
        storage.list()


def test_a_lost_nfs_reply_does_not_fail_a_write_that_landed(storage):
    with failing("link", errno.EEXIST, after_acting=True):
        assert storage.create("created", b"mine")
    with failing("replace", errno.ENOENT, after_acting=True):
        storage.write("written", b"mine")
    with failing("replace", errno.ENOENT), pytest.raises(StorageError):
        storage.write("written", b"lost")
    assert [storage.read(entry.key) for entry in storage.list()] == [b"mine", b"mine"]


def test_one_creator_wins_without_hard_links(storage, root):
    barrier = threading.Barrier(6)

    def race(key, racer):
        barrier.wait()
        return storage.create(key, bytes([racer]), durable=False)

    with failing("link", errno.EPERM), ThreadPoolExecutor(6) as pool:
        for key in map(str, range(50)):
            won = list(pool.map(race, [key] * 6, range(6)))
            assert won.count(True) == 1
            assert storage.read(key) == bytes([won.index(True)])
    assert len(list(root.iterdir())) == 50


def test_a_creator_that_died_half_way_blocks_nobody(storage, root):
    claim = root / f".key.{'0' * 16}.partial"
    claim.mkdir(parents=True)
    (claim / "staged").write_bytes(b"first")
    assert storage.list() == []
    assert storage.folders() == ()
    with failing("link", errno.EOPNOTSUPP):
        assert not storage.create("key", b"second")
    assert storage.read("key") == b"first"


def test_emptied_folders_go_without_harming_concurrent_writers(storage, root):
    def churn(writer):
        for _ in range(300):
            storage.write(f"a/b/{writer}", b"x", durable=False)
            assert f"a/b/{writer}" in [entry.key for entry in storage.list()]
            storage.delete([f"a/b/{writer}"])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))
    assert list(root.iterdir()) == []


def test_a_symbolic_link_never_leads_a_delete_outside(storage, root, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    precious = [outside / "data", outside / f".data.{'a' * 16}.partial"]
    for path in precious:
        path.write_text("precious")
    root.mkdir()
    (root / "folder").symlink_to(outside)
    (root / "file").symlink_to(outside / "data")

    assert [entry.key for entry in storage.list()] == ["file"]
    storage.delete(["file"])
    storage.clear_unfinished("", lambda key: True)
    with pytest.raises(StorageError, match="symbolic link"):
        storage.delete(["folder/data"])
    with pytest.raises(StorageError, match="symbolic link"):
        storage.clear_unfinished("folder", lambda key: True)
    assert all(path.exists() for path in precious)
