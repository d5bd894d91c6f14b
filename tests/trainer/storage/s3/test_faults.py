"""MinIO behind the fault proxy. `injecting` asserts that its fault fired."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fault_proxy import Fault
from trainer.errors import ConfigError
from trainer.storage import MissingObject, StorageError, check_storage, open_storage
from trainer.storage.s3.transfer import PART_SIZE

pytestmark = pytest.mark.services

LARGE = random.Random(0).randbytes(PART_SIZE + 2**20)


@pytest.fixture
def storage(proxied_bucket, monkeypatch, request):
    if "stall" in request.node.name:
        monkeypatch.setenv("TRAINER_S3_TIMEOUT", "1.5")
    return open_storage(f"{proxied_bucket.url}/run")


def read_large(storage):
    buffer = bytearray(len(LARGE))
    assert storage.read_into("large", memoryview(buffer)) == len(LARGE)
    return buffer


@pytest.mark.parametrize("fault", [Fault.SLOW_DOWN, Fault.RESET, Fault.LOSE_ANSWER])
def test_every_call_outlasts_a_brief_fault(storage, fault_proxy, fault):
    for call, expected in [
        (lambda: storage.write("a/small", b"x"), None),
        (lambda: storage.create("created", b"x"), True),
        (lambda: storage.create("created", b"y"), False),
        (lambda: storage.read("a/small"), b"x"),
        (lambda: len(storage.list()), 2),
        (storage.folders, ("a",)),
        (lambda: storage.delete(["a/small", "created"]), None),
        (storage.list, []),
    ]:
        with fault_proxy.injecting(fault, times=2):
            assert call() == expected


@pytest.mark.parametrize("fault", [Fault.SLOW_DOWN, Fault.RESET, Fault.STALL, Fault.LOSE_ANSWER])
@pytest.mark.parametrize(
    ("method", "path"), [("PUT", "partNumber=1"), ("POST", "uploadId")], ids=["part", "end"]
)
def test_a_large_write_outlasts_a_brief_fault(storage, fault_proxy, proxied_bucket, fault, method, path):
    with fault_proxy.injecting(fault, method=method, path=path, times=1):
        storage.write("large", LARGE)
    assert read_large(storage) == LARGE
    assert proxied_bucket.unfinished_uploads() == []


@pytest.mark.parametrize("fault", [Fault.TRUNCATE, Fault.STALL_BODY])
def test_an_answer_that_breaks_off_is_fetched_again(storage, fault_proxy, fault):
    storage.write("large", LARGE)
    for read in (read_large, lambda storage: storage.read("large")):
        with fault_proxy.injecting(fault, times=1):
            assert read(storage) == LARGE
    with fault_proxy.injecting(fault, times=1):
        assert len(storage.list()) == 1


def test_a_slow_transfer_is_no_stall_and_moves_each_byte_once(storage, fault_proxy, proxied_bucket):
    storage.write("large", LARGE)
    with fault_proxy.injecting(Fault.THROTTLE, bytes_per_second=len(LARGE) / 3):
        assert read_large(storage) == LARGE
    assert fault_proxy.downloaded[f"/{proxied_bucket.name}/run/large"] == pytest.approx(len(LARGE), rel=0.01)


def test_a_conflict_between_conditional_writes_is_retried(storage, fault_proxy):
    with fault_proxy.injecting(Fault.CONFLICT, times=2):
        assert storage.create("key", b"x")
    assert storage.read("key") == b"x"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Fault.SLOW_DOWN, "SlowDown"),
        (Fault.RESET, "reset"),
        (Fault.STALL, "stalled"),
        (Fault.TRUNCATE, "cut short"),
    ],
)
def test_a_lasting_fault_is_named_after_the_allowed_attempts(storage, fault_proxy, monkeypatch, fault, cause):
    storage.write("key", b"some data")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    with fault_proxy.injecting(fault), pytest.raises(StorageError, match=cause) as caught:
        open_storage(storage.url).read("key")
    assert not isinstance(caught.value, MissingObject)
    assert fault_proxy.fired[fault] == 2


def test_a_failed_large_write_is_aborted_and_keeps_the_old_object(storage, fault_proxy, proxied_bucket):
    storage.write("large", b"old")
    with fault_proxy.injecting(Fault.FULL, path="partNumber=2"), pytest.raises(StorageError, match="is full"):
        storage.write("large", LARGE)
    assert storage.read("large") == b"old"
    assert proxied_bucket.unfinished_uploads() == []


def test_an_upload_that_was_cleared_under_its_writer_fails(storage, fault_proxy):
    storage.write("large", LARGE)
    with ThreadPoolExecutor(1) as pool:
        with fault_proxy.injecting(Fault.HOLD, method="POST", path="uploadId"):
            writing = pool.submit(storage.write, "large", LARGE[::-1])
            fault_proxy.wait_until_fired(Fault.HOLD)
            storage.clear_unfinished("", lambda key: True)
        with pytest.raises(StorageError, match="NoSuchUpload"):
            writing.result()
    assert read_large(storage) == LARGE


def test_a_read_never_mixes_two_versions(storage, fault_proxy):
    storage.write("large", LARGE[::-1])
    with ThreadPoolExecutor(1) as pool:
        with fault_proxy.injecting(Fault.HOLD, method="GET", times=1):
            reading = pool.submit(read_large, storage)
            while not fault_proxy.downloaded:  # The other part, from the old version.
                time.sleep(0.01)
            storage.write("large", LARGE)
        assert reading.result() == LARGE


def test_a_key_that_a_batch_fails_to_delete_is_named(storage):
    storage.write("key", b"x")
    with pytest.raises(StorageError, match="x" * 50):
        storage.delete(["key", "x" * 300])


@pytest.mark.parametrize(
    ("fault", "where", "cause"),
    [
        (Fault.IGNORE_CONDITIONS, {}, "ignores conditional writes.*upgrade the store"),
        (Fault.DENY, {"method": "PUT"}, "lack the right to PutObject"),
        (Fault.DENY, {"path": "list-type"}, "lack the right to ListObjects"),
        (Fault.DENY, {"method": "GET", "path": "/created"}, "or to ListBucket"),
        (Fault.FULL, {}, "the store is full"),
        (Fault.STALL, {}, "stalled"),
    ],
)
def test_the_check_explains_a_bad_store_and_leaves_nothing(storage, fault_proxy, fault, where, cause):
    with fault_proxy.injecting(fault, **where), pytest.raises(ConfigError, match=cause):
        check_storage(storage)
    assert storage.list() == []


def test_a_restart_and_rotated_credentials_need_no_reopening(own_minio, monkeypatch, tmp_path):
    bucket = own_minio.new_bucket().use(monkeypatch, tmp_path / "credentials")
    storage = open_storage(bucket.url)
    storage.write("key", b"before")
    own_minio.stop()
    with pytest.raises(StorageError, match="cannot connect"):
        storage.read("key")
    own_minio.start("another-key", "another-secret")
    with pytest.raises(StorageError, match="rejects the credentials"):
        storage.write("large", LARGE)
    bucket.environment(tmp_path / "credentials")
    storage.write("large", LARGE)
    assert storage.read("key") == b"before"


def test_a_store_that_rejects_the_newer_checksums_works(storage, fault_proxy):
    with fault_proxy.injecting(Fault.REJECT_CHECKSUMS):
        check_storage(storage)
        storage.write("large", LARGE)
        storage.write("small", b"x")
        assert read_large(storage) == LARGE
        storage.delete(["large", "small"])
        assert storage.list() == []
    assert any(method == "POST" and path.endswith("?delete") for method, path in fault_proxy.requests)
