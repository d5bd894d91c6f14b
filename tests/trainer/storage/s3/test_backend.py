"""S3 settings, credentials and sizes."""

import mmap
import os
import random
import subprocess
import sys
import threading
import traceback
import tracemalloc
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.fault_proxy import Fault
from tests.support.ports import reserved_port
from trainer.config.model import S3
from trainer.errors import ConfigError
from trainer.storage import StorageError, check_storage, open_storage
from trainer.storage.s3.failures import conditional_write_remedy
from trainer.storage.s3.transfer import MAX_PARTS, PART_SIZE, split


@pytest.fixture
def bare_bucket(moto_bucket, monkeypatch):
    """A bucket for which the environment holds no credentials."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return moto_bucket


@pytest.fixture
def aws_config(tmp_path, monkeypatch, bare_bucket):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


def refusal(url, settings=None):
    """Everything that a failed check could print."""
    with pytest.raises(ConfigError) as caught:
        check_storage(open_storage(url, settings))
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("size", [PART_SIZE + 1, PART_SIZE * MAX_PARTS, PART_SIZE * MAX_PARTS + 1, 5 * 2**40])
def test_parts_cover_an_object_within_the_limits_of_s3(size):
    parts = split(size)
    assert len(parts) <= 10_000
    assert [part.start for part in parts] + [size] == [0] + [part.stop for part in parts]
    assert all(5 * 2**20 <= len(part) <= 5 * 2**30 for part in parts[:-1])


def test_transfers_make_no_copy_of_the_buffer(moto_bucket):
    storage, buffer = open_storage(moto_bucket.url), memoryview(bytearray(2 * PART_SIZE))
    storage.list()
    tracemalloc.start()
    try:
        storage.write("key", buffer)
        storage.read_into("key", buffer)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < PART_SIZE / 2


def test_the_settings_choose_the_endpoint_and_the_profile(bare_bucket, aws_config, monkeypatch):
    aws_config.write_text("[profile lab]\naws_access_key_id = id\naws_secret_access_key = secret\n")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{reserved_port()}")
    storage = open_storage(bare_bucket.url, S3(endpoint=bare_bucket.endpoint, profile="lab"))
    storage.write("key", b"x")
    assert storage.read("key") == b"x"


def test_a_role_is_assumed_with_a_web_identity(bare_bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/trainer")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    assert str(tmp_path / "token") in refusal(bare_bucket.url)
    (tmp_path / "token").write_text("a token")
    check_storage(open_storage(bare_bucket.url))


def test_the_check_explains_absent_credentials(bare_bucket):
    assert "no AWS credentials were found" in refusal(bare_bucket.url)


def test_the_check_explains_a_missing_bucket_profile_or_server(moto_bucket, monkeypatch):
    assert "the bucket does not exist" in refusal("s3://absent/runs")
    assert "profile 'absent' is not in" in refusal(moto_bucket.url, S3(profile="absent"))
    address = f"127.0.0.1:{reserved_port()}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://user:hunter2@{address}")
    text = refusal(moto_bucket.url)
    assert f"cannot connect to http://{address}" in text
    assert "hunter2" not in text


@pytest.mark.parametrize(
    "config",
    [
        "aws_secret_access_key = hunter2\n",
        "[default]\ncredential_process = sh -c 'echo hunter2 >&2; exit 1'\n",
        "[default]\naws_access_key_id = a\naws_secret_access_key = b\naws_session_token = hunter2\n c\rd\n",
    ],
    ids=["no section", "failing process", "token of several lines"],
)
def test_broken_credentials_are_not_quoted(bare_bucket, aws_config, config):
    aws_config.write_text(config)
    assert "hunter2" not in refusal("s3://absent")


@pytest.mark.parametrize("variable", ["AWS_MAX_ATTEMPTS", "TRAINER_S3_TIMEOUT"])
@pytest.mark.parametrize("value", ["0", "soon", "nan"])
def test_a_malformed_variable_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=variable):
        open_storage("s3://bucket")


def test_a_missing_bucket_is_neither_empty_nor_a_missing_object(moto_bucket):
    storage = open_storage("s3://absent")
    for call in (storage.list, storage.folders, lambda: storage.read("key")):
        with pytest.raises(StorageError, match="the bucket does not exist"):
            call()


@pytest.mark.parametrize(
    ("status", "page", "cause"),
    [
        (200, b"<html><body>Welcome</body></html>", "does not answer like an S3 store"),
        (404, b"No such page", "does not answer like an S3 store"),
        (400, b"<Error><Code>InvalidRegion</Code></Error>", "check s3.region"),
        (400, b"<Error><Code>KMS.ThrottlingException</Code></Error>", "the store is busy"),
    ],
)
def test_the_wrong_server_does_not_pass_for_an_empty_store(moto_bucket, status, page, cause):
    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(page)

    with HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        storage = open_storage(moto_bucket.url, S3(endpoint=f"http://127.0.0.1:{server.server_port}"))
        with pytest.raises(StorageError, match=cause):
            storage.impatient().list()
        server.shutdown()


def test_folder_markers_are_not_objects(moto_bucket):
    for key in ("run/", "run/a/"):
        moto_bucket.server.client().put_object(Bucket=moto_bucket.name, Key=key)
    assert open_storage(f"{moto_bucket.url}/run").list() == []


STALLED_UPLOAD = """
import os, sys, threading
from trainer.storage import open_storage
storage = open_storage(sys.argv[1])
threading.Thread(target=storage.write, args=("big", bytes(2**26)), daemon=True).start()
input()
for child in (lambda: None, lambda: storage.write("child", b"x")):
    if os.fork() == 0:
        child()
        sys.exit()
    assert os.wait()[1] == 0
assert storage.read("child") == b"x"
"""


def test_a_stalled_upload_hinders_neither_a_fork_nor_the_exit(moto_bucket):
    with moto_bucket.server.proxy() as proxy:
        proxy.inject(Fault.STALL, path="partNumber")
        environment = os.environ | moto_bucket.behind(proxy).environment() | {"TRAINER_S3_TIMEOUT": "600"}
        command = [sys.executable, "-c", STALLED_UPLOAD, moto_bucket.url]
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE) as process:
            try:
                proxy.wait_until_fired(Fault.STALL, times=4)
                process.communicate(b"\n", timeout=60)
            finally:
                process.kill()
        assert process.returncode == 0


@pytest.mark.services
def test_the_check_explains_wrong_credentials_without_quoting_them(minio_bucket, monkeypatch):
    for variable in ("AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"):
        monkeypatch.setenv(variable, "wrong-hunter2")
        text = refusal(minio_bucket.url)
        assert "rejects the credentials" in text
        assert "hunter2" not in text


@pytest.mark.services
def test_clearing_uploads_spares_the_same_key_in_another_bucket(minio_bucket):
    other = minio_bucket.server.new_bucket()
    other.server.client().create_multipart_upload(Bucket=other.name, Key="twin/key")
    open_storage(minio_bucket.url).clear_unfinished("twin", lambda key: True)
    assert other.unfinished_uploads() == ["twin/key"]


@pytest.mark.services
def test_every_part_is_checksummed_on_request(minio_bucket, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    storage = open_storage(minio_bucket.url)
    storage.write("key", bytes(2 * PART_SIZE))
    monkeypatch.setattr("trainer.storage.s3.transfer.content_md5", lambda data: "A" * 22 + "==")
    with pytest.raises(StorageError, match="BadDigest"):
        storage.write("key", bytes(2 * PART_SIZE))


@pytest.mark.long
def test_an_object_above_five_gibibytes_reads_back(minio_bucket):
    size, stride = 5 * 2**30 + 12345, 2**20 - 1
    storage = open_storage(minio_bucket.url)
    # Untouched pages of a private map take no memory, so only the copy that is read back does.
    written, read = (memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)) for _ in range(2))
    written[::stride] = random.Random(0).randbytes(len(written[::stride]))
    written[-4:] = b"last"
    storage.write("huge", written)
    assert storage.read_into("huge", read) == size
    storage.delete(["huge"])
    assert all(bytes(written[p.start : p.stop]) == bytes(read[p.start : p.stop]) for p in split(size))


@pytest.mark.parametrize(
    ("endpoint", "is_google"),
    [
        ("https://storage.googleapis.com", True),
        ("https://storage.europe-west3.rep.googleapis.com:443/", True),
        ("https://minio.lab/storage.googleapis.com", False),
    ],
)
def test_nobody_is_told_to_upgrade_google_cloud_storage(endpoint, is_google):
    remedy = conditional_write_remedy(endpoint)
    assert ("Filestore" in remedy, "upgrade" in remedy) == (is_google, not is_google)
