"""The way to an S3 endpoint: its client, credentials, timeouts and retries."""

import base64
import hashlib
import math
import os
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import boto3
import botocore.session
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.exceptions import NoCredentialsError

from trainer.config.model import S3
from trainer.errors import ConfigError
from trainer.storage.base import MissingObject, StorageError
from trainer.storage.s3.failures import REQUEST_ERRORS, Failure, Refused, Remedy, diagnose, without_login

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

T = TypeVar("T")

SMALL_BODY = 2**20

_POOL_SIZE = 64
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 2.0
_SHORTEST_SECRET = 8


@dataclass(frozen=True)
class Patience:
    attempts: int = 4
    stall_s: float = 20.0
    """How long a connection may make no progress."""

    @classmethod
    def from_environment(cls) -> "Patience":
        return cls(
            attempts=int(_positive("AWS_MAX_ATTEMPTS", int, cls.attempts)),
            stall_s=_positive("TRAINER_S3_TIMEOUT", float, cls.stall_s),
        )


@dataclass
class _ClientSlot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    client: "S3Client | None" = None


class Connection:
    def __init__(self, settings: S3, patience: Patience) -> None:
        self._settings = settings
        self._patience = patience
        self.endpoint = settings.endpoint or "the endpoint"
        self._secrets: frozenset[str] = frozenset()
        # By process id, since a forked child must share neither sockets nor a held lock with its parent.
        self._slots: dict[int, _ClientSlot] = {}

    def impatient(self) -> "Connection":
        patience = Patience(min(self._patience.attempts, 2), min(self._patience.stall_s, 5.0))
        return Connection(self._settings, patience)

    def call(self, action: str, url: str, request: "Callable[[S3Client], T]") -> T:
        """Runs `request` until it succeeds or the attempts are spent.

        The retries are here and not in botocore, whose own do not cover a body that breaks off.
        """
        slot = self._slots.setdefault(os.getpid(), _ClientSlot())
        attempt, renewed = 1, False
        while True:
            client = None
            try:
                with slot.lock:
                    client = slot.client = slot.client or self._connect()
                return request(client)
            except REQUEST_ERRORS as error:
                failure = diagnose(error, self.endpoint)
            if failure.remedy is Remedy.NEW_CREDENTIALS:
                # A session reads a credentials file only once.
                with slot.lock:
                    if slot.client is client:
                        slot.client = None
                if not renewed:
                    renewed = True
                    continue
            if failure.remedy is not Remedy.WAIT or attempt >= self._patience.attempts:
                # Outside the handler, so that no traceback shows the original, which may quote a secret.
                raise self._error(action, url, failure)
            pause = min(_FIRST_PAUSE_S * 2 ** min(attempt - 1, 10), _LONGEST_PAUSE_S)
            # Not the global generator, which belongs to the training run.
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1.0))
            attempt += 1

    def _connect(self) -> "S3Client":
        core = botocore.session.Session()
        # As the session's default, this also bounds the requests that fetch a role's credentials.
        core.set_default_client_config(
            Config(
                connect_timeout=self._patience.stall_s,
                read_timeout=self._patience.stall_s,
                retries={"mode": "standard", "total_max_attempts": 1},
            )
        )
        session = boto3.Session(
            botocore_session=core, profile_name=self._settings.profile, region_name=self._settings.region
        )
        credentials = session.get_credentials()
        if credentials is None:
            raise NoCredentialsError
        frozen = credentials.get_frozen_credentials()
        self._secrets |= {text for text in (frozen.access_key, frozen.secret_key, frozen.token) if text}
        config = Config(
            max_pool_connections=_POOL_SIZE,
            tcp_keepalive=True,
            # Each of these is a pass over data that the caller checksums anyway.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": False},
        )
        client = session.client("s3", endpoint_url=self._settings.endpoint, config=config)
        client.meta.events.register("before-call.s3.DeleteObjects", _use_content_md5)
        client.meta.events.register("before-sign.s3.PutObject", _skip_continue_when_small)
        self.endpoint = without_login(client.meta.endpoint_url)
        return client

    def _error(self, action: str, url: str, failure: Failure) -> StorageError:
        if failure.code == "NoSuchKey":
            return MissingObject(f"{url} does not exist")
        cause = without_login(failure.cause)
        for secret in self._secrets:
            if len(secret) >= _SHORTEST_SECRET:
                cause = cause.replace(secret, "***")
        error = Refused(f"cannot {action} {url}: {cause}", failure.code)
        error.is_passing = failure.remedy is Remedy.WAIT
        return error


def content_md5(data: bytes | memoryview) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def _use_content_md5(params: dict[str, Any], **_: object) -> None:
    # botocore would send a CRC with a batched delete. Many compatible stores insist on the older MD5, and
    # some reject the CRC's headers.
    params["context"].pop("checksum", None)
    params["headers"]["Content-MD5"] = content_md5(params["body"])


def _skip_continue_when_small(request: AWSRequest, **_: object) -> None:
    # Asking for leave to send the body costs a round trip, which only a large body is worth.
    if int(request.headers["Content-Length"]) <= SMALL_BODY:
        del request.headers["Expect"]


def _positive(variable: str, parse: Callable[[str], float], default: float) -> float:
    text = os.environ.get(variable)
    try:
        value = parse(text) if text else default
    except ValueError:
        value = 0
    if not 0 < value < math.inf:
        kind = "whole number" if parse is int else "number of seconds"
        raise ConfigError(f"{variable} must be a positive {kind}, not {text!r}")
    return value
