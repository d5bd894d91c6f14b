"""What every backend promises."""

import array
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.object_stores import SeaweedFS
from trainer.storage import MissingObject, StorageError, check_storage, open_storage
from trainer.storage.s3.transfer import PART_SIZE

LARGE = 2 * PART_SIZE + 12345
REAL_SERVERS = [pytest.param(name, marks=pytest.mark.services) for name in ("minio", "seaweedfs")]
ODD_NAMES = [
    "a b",
    "a+b",
    "a%20b",
    "a%b",
    "a?b=c&d",
    "a#b",
    "<a>&'\"",
    "größe 模型",
    "*[a]",
    "..a",
    "-a~",
]


@pytest.fixture(params=["directory", "moto", *REAL_SERVERS])
def bucket(request):
    return None if request.param == "directory" else request.getfixturevalue(f"{request.param}_bucket")


@pytest.fixture
def top(bucket, tmp_path):
    return open_storage(bucket.url if bucket else str(tmp_path))


@pytest.fixture
def storage(top):
    return top.child("run")


def keys(storage, prefix=""):
    return [entry.key for entry in storage.list(prefix)]


@pytest.mark.parametrize("size", [0, 1, 2**20 + 1, LARGE])
def test_what_is_written_reads_back(storage, size):
    data = random.Random(size).randbytes(size)
    storage.write("a/b", memoryview(data))
    buffer = bytearray(size)
    assert storage.read_into("a/b", memoryview(buffer)) == size
    assert buffer == data
    assert storage.read("a/b") == data


def test_typed_buffers_count_in_bytes(storage):
    written, read = array.array("f", [1.5, 2.5]), array.array("f", [0, 0])
    storage.write("floats", memoryview(written))
    assert storage.read_into("floats", memoryview(read)) == 8
    assert read == written


@pytest.mark.parametrize(
    ("size", "room"), [(5, 3), (3, 5), (5, 0), (0, LARGE), (5, LARGE), (LARGE, LARGE - 1)]
)
def test_a_buffer_of_the_wrong_size_learns_the_right_one(storage, size, room):
    storage.write("key", bytes(size))
    assert storage.read_into("key", memoryview(bytearray(room))) == size


def test_a_write_replaces(storage):
    storage.write("key", b"the longer one")
    storage.write("key", b"short", durable=False)
    assert storage.read("key") == b"short"


@pytest.mark.parametrize("key", ["absent", "absent/below", "folder", "folder/key/below"])
def test_a_missing_object_is_named(storage, key):
    storage.write("folder/key", b"x")
    with pytest.raises(MissingObject, match=key):
        storage.read(key)
    for room in (1, LARGE):
        with pytest.raises(MissingObject):
            storage.read_into(key, memoryview(bytearray(room)))


def test_create_keeps_the_first_data(storage):
    assert storage.create("key", b"first")
    assert not storage.create("key", b"second")
    assert storage.create("key", b"first")
    assert storage.read("key") == b"first"
    storage.delete(["key"])
    assert storage.create("key", b"second")


@pytest.mark.parametrize("bucket", ["directory", *REAL_SERVERS], indirect=True)  # moto's check is not atomic.
def test_one_of_racing_creators_wins(storage, bucket):
    # SeaweedFS lets waiting writers of a key in at two seconds each.
    racers, rounds = (2, 3) if bucket and isinstance(bucket.server, SeaweedFS) else (8, 20)
    barrier = threading.Barrier(racers)

    def race(key, racer):
        barrier.wait()
        return storage.create(key, bytes([racer]))

    with ThreadPoolExecutor(racers) as pool:
        for key in (f"race/{index}" for index in range(rounds)):
            won = list(pool.map(race, [key] * racers, range(racers)))
            assert won.count(True) == 1
            assert storage.read(key) == bytes([won.index(True)])


def test_a_listing_is_sorted_deep_and_relative(storage):
    assert storage.list() == []
    assert storage.folders() == ()
    for key in ("b", "a/z/deep", "a/y", "a-b", "a2/x"):
        storage.write(key, key.encode())
    assert keys(storage) == ["a-b", "a/y", "a/z/deep", "a2/x", "b"]
    assert keys(storage, "a") == keys(storage, "a/") == ["a/y", "a/z/deep"]
    assert keys(storage, "absent") == keys(storage, "b") == []
    assert storage.folders() == ("a", "a2")
    assert storage.folders("a") == ("z",)
    (entry,) = storage.list("a/z")
    assert entry.size == len("a/z/deep")
    assert entry.modified == pytest.approx(time.time(), abs=600)


@pytest.mark.parametrize(
    "bucket", ["directory", pytest.param("moto", marks=pytest.mark.long), *REAL_SERVERS], indirect=True
)
def test_more_than_a_thousand_objects_are_listed_and_deleted(storage):
    names = [f"{index:04}" for index in range(1010)]
    for name in names:
        storage.write(f"{name}/key", b"", durable=False)
    assert keys(storage) == [f"{name}/key" for name in names]
    assert storage.folders() == tuple(names)
    storage.delete(f"{name}/key" for name in names)
    assert storage.list() == []


def test_odd_characters_stand_for_themselves(top):
    for name in ODD_NAMES:
        storage = top.child(name)
        assert storage.url == open_storage(f"{top.url}/{name}/").url == f"{top.url}/{name}"
        storage.write(f"{name}/{name}", name.encode())
        assert keys(storage, name) == [f"{name}/{name}"]
        assert storage.folders() == (name,)
        assert top.read(f"{name}/{name}/{name}") == name.encode()
    assert top.folders() == tuple(sorted(ODD_NAMES))
    top.delete(keys(top))
    assert top.list() == []


def test_a_run_never_touches_its_siblings(top, storage):
    for key in ("run/key", "run2/key", "run.json"):
        top.write(key, b"x")
    assert keys(storage) == ["key"]
    storage.delete(keys(storage))
    assert keys(top) == ["run.json", "run2/key"]


def test_delete_takes_only_the_objects_named(storage):
    storage.write("folder/key", b"x")
    for absent in ([], ["absent"], ["folder"], ["absent/below", "folder"]):
        storage.delete(absent)
    assert keys(storage) == ["folder/key"]


@pytest.mark.parametrize(
    "key", ["..", "../run2/key", "/absolute", "a//b", "a/./b", "a\0", f".a.{'0' * 16}.partial"]
)
def test_a_key_cannot_leave_the_root(storage, key):
    for call in (
        storage.read,
        storage.list,
        storage.folders,
        storage.child,
        lambda key: storage.write(key, b""),
        lambda key: storage.create(key, b""),
        lambda key: storage.delete([key]),
    ):
        with pytest.raises(StorageError, match="not a valid key"):
            call(key)


def test_only_abandoned_writes_below_the_folder_are_cleared(storage, bucket, tmp_path):
    kept = ["run/other/old", "run/saves/live", "run/saves2/old", "run2/saves/old"]
    for key in [*kept, "run/saves/old", "run/saves/a b+c/old"]:
        if bucket:
            client, address = bucket.server.client(), {"Bucket": bucket.name, "Key": key}
            upload = client.create_multipart_upload(**address)["UploadId"]
            client.upload_part(**address, UploadId=upload, PartNumber=1, Body=b"half")
        else:
            path = tmp_path / key
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_name(f".{path.name}.{'a' * 16}.partial").write_bytes(b"half")
    storage.write("saves/old", b"whole")
    assert keys(storage) == ["saves/old"]
    offered = []

    storage.clear_unfinished("saves", lambda key: offered.append(key) or key.endswith("old"))

    assert sorted(offered) == ["saves/a b+c/old", "saves/live", "saves/old"]
    on_disk = (path.with_name(path.name.split(".")[1]) for path in tmp_path.rglob(".*.partial"))
    left = bucket.unfinished_uploads() if bucket else [str(path.relative_to(tmp_path)) for path in on_disk]
    assert sorted(left) == kept
    assert storage.read("saves/old") == b"whole"


def test_the_check_passes_and_leaves_nothing(top):
    check_storage(top)
    assert top.list() == []
