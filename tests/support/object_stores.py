"""S3 servers on loopback, as context managers and as pytest fixtures.

The fixtures `moto_bucket`, `minio_bucket`, `seaweedfs_bucket` and `proxied_bucket` give a fresh bucket and
point this process's environment at it, which subprocesses inherit. All but moto need `services`.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.fault_proxy import FaultProxy
from tests.support.ports import reserved_port

REGION = "us-east-1"


class ObjectStore(ABC):
    """A server process with its own port, data folder and root credentials."""

    def __init__(self) -> None:
        self.access_key, self.secret_key = "test-access-key", f"secret-{secrets.token_hex(12)}"
        self.port = reserved_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="object-store-"))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self, access_key: str | None = None, secret_key: str | None = None) -> None:
        """Starts on the same port and data as before, optionally with other root credentials."""
        self.access_key, self.secret_key = access_key or self.access_key, secret_key or self.secret_key
        log = self.folder / "server.log"
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.folder), **self._variables()}
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                self._command(), env=environment, cwd=self.folder, stdout=output, stderr=output
            )
        session = boto3.Session(self.access_key, self.secret_key, region_name=REGION)
        config = Config(retries={"total_max_attempts": 1}, proxies={})
        self._client = session.client("s3", endpoint_url=self.endpoint, config=config)
        client, deadline = self._client, time.monotonic() + 120
        while True:
            try:
                self._probe(client)
                return
            except (BotoCoreError, ClientError) as error:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start:\n{log.read_text()[-3000:]}") from error
                time.sleep(0.05)

    def stop(self) -> None:
        """Kills the server, as a crash would."""
        if self._process:
            self._process.kill()
            self._process.wait()

    def restart(self, access_key: str | None = None, secret_key: str | None = None) -> None:
        self.stop()
        self.start(access_key, secret_key)

    def client(self) -> Any:
        """A plain boto3 client, for looking behind the code under test."""
        return self._client

    def new_bucket(self) -> "Bucket":
        name = f"test-{secrets.token_hex(6)}"
        self.client().create_bucket(Bucket=name)
        return Bucket(self, name, self.endpoint)

    def proxy(self) -> FaultProxy:
        return FaultProxy(self.endpoint, lambda: (self.access_key, self.secret_key))

    @abstractmethod
    def _command(self) -> list[str]: ...

    def _variables(self) -> dict[str, str]:
        return {}

    def _probe(self, client: Any) -> None:
        client.list_buckets()


class Moto(ObjectStore):
    """Accepts any credentials, and keeps its data in memory."""

    def _command(self) -> list[str]:
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]

    def _variables(self) -> dict[str, str]:
        return {"AWS_EC2_METADATA_DISABLED": "true"}


class MinIO(ObjectStore):
    def _command(self) -> list[str]:
        return [_binary("minio", "minio-server"), "server", "data", "--address", f"127.0.0.1:{self.port}"]

    def _variables(self) -> dict[str, str]:
        return {
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }


class SeaweedFS(ObjectStore):
    _inner_ports: Sequence[int] = ()

    def stop(self) -> None:
        super().stop()
        # It puts these in /tmp whatever it is told.
        for port in self._inner_ports:
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink(missing_ok=True)

    def _command(self) -> list[str]:
        identity = {
            "name": "root",
            "credentials": [{"accessKey": self.access_key, "secretKey": self.secret_key}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        listeners = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
        listeners.append("s3.port.grpc")
        self._inner_ports = [reserved_port() for _ in listeners]
        return [
            _binary("weed", "seaweedfs"),
            "server",
            f"-dir={self.folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.peers=none",
            "-master.volumeSizeLimitMB=256",
            "-volume.max=2000",  # Each bucket takes its own.
            f"-filer.localSocket={self.folder}/filer.sock",
            "-s3",
            "-s3.config=s3.json",
            f"-s3.localSocket={self.folder}/s3.sock",
            f"-s3.port={self.port}",
            "-s3.port.iceberg=0",
            *(f"-{name}={port}" for name, port in zip(listeners, self._inner_ports, strict=True)),
        ]

    def _variables(self) -> dict[str, str]:
        return {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}

    def _probe(self, client: Any) -> None:
        # The gateway answers early: for some 15 s after a start, a second bucket is given no volume.
        for _ in range(2):
            client.put_object(Bucket=self.new_bucket().name, Key="probe", Body=b"probe")


@dataclass(frozen=True)
class Bucket:
    server: ObjectStore
    name: str
    endpoint: str

    @property
    def url(self) -> str:
        return f"s3://{self.name}"

    def behind(self, proxy: FaultProxy) -> "Bucket":
        return replace(self, endpoint=proxy.endpoint)

    def environment(self, credentials_file: Path | None = None) -> dict[str, str]:
        """The variables that lead a process here and nowhere else.

        Credentials go into `credentials_file` if one is given; call again after a restart to rotate them.
        """
        variables = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": str(credentials_file or os.devnull),
            "no_proxy": "127.0.0.1,localhost",
        }
        keys = {"AWS_ACCESS_KEY_ID": self.server.access_key, "AWS_SECRET_ACCESS_KEY": self.server.secret_key}
        if credentials_file is None:
            return variables | keys
        lines = "".join(f"{name.lower()} = {value}\n" for name, value in keys.items())
        credentials_file.write_text(f"[default]\n{lines}")
        return variables

    def use(self, monkeypatch: pytest.MonkeyPatch, credentials_file: Path | None = None) -> Self:
        """Replaces this process's AWS variables with `environment`."""
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in self.environment(credentials_file).items():
            monkeypatch.setenv(name, value)
        return self

    def unfinished_uploads(self) -> list[str]:
        def keys(prefix: str) -> list[str]:
            answer = self.server.client().list_multipart_uploads(Bucket=self.name, Prefix=prefix)
            return [upload["Key"] for upload in answer.get("Uploads", [])]

        # Asked for a whole bucket, MinIO also names the uploads of other buckets.
        return sorted(key for candidate in set(keys("")) for key in keys(candidate) if key == candidate)


def _binary(name: str, package: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise RuntimeError(f"{name} is not on PATH; conda-forge has it as {package}")
    return path


@pytest.fixture(scope="session")
def moto_server() -> Iterator[Moto]:
    with Moto() as server:
        yield server


@pytest.fixture(scope="session")
def minio_server() -> Iterator[MinIO]:
    with MinIO() as server:
        yield server


@pytest.fixture(scope="session")
def seaweedfs_server() -> Iterator[SeaweedFS]:
    with SeaweedFS() as server:
        yield server


@pytest.fixture
def own_minio() -> Iterator[MinIO]:
    """A server that the test may stop and restart."""
    with MinIO() as server:
        yield server


@pytest.fixture
def moto_bucket(moto_server: Moto, monkeypatch: pytest.MonkeyPatch) -> Bucket:
    return moto_server.new_bucket().use(monkeypatch)


@pytest.fixture
def minio_bucket(minio_server: MinIO, monkeypatch: pytest.MonkeyPatch) -> Bucket:
    return minio_server.new_bucket().use(monkeypatch)


@pytest.fixture
def seaweedfs_bucket(seaweedfs_server: SeaweedFS, monkeypatch: pytest.MonkeyPatch) -> Bucket:
    return seaweedfs_server.new_bucket().use(monkeypatch)


@pytest.fixture
def fault_proxy(minio_server: MinIO) -> Iterator[FaultProxy]:
    with minio_server.proxy() as proxy:
        yield proxy


@pytest.fixture
def proxied_bucket(minio_server: MinIO, fault_proxy: FaultProxy, monkeypatch: pytest.MonkeyPatch) -> Bucket:
    """A MinIO bucket behind the `fault_proxy` fixture."""
    return minio_server.new_bucket().behind(fault_proxy).use(monkeypatch)
