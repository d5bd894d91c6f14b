"""An HTTP proxy on loopback that makes an S3 store misbehave on demand.

with FaultProxy(server.endpoint) as proxy:
    proxy.inject(Fault.RESET, method="PUT", path="checkpoints/", times=2)
    ...
    assert proxy.fired[Fault.RESET] == 2
"""

import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from enum import StrEnum, auto
from http.client import HTTPConnection, HTTPException, HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from typing import Self
from urllib.parse import unquote, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

_CHUNK = 2**16


class Fault(StrEnum):
    SLOW_DOWN = auto()
    """Answers 503 SlowDown."""
    CONFLICT = auto()
    """Answers 409 ConditionalRequestConflict."""
    DENY = auto()
    """Answers 403 AccessDenied."""
    FULL = auto()
    """Answers 507, as MinIO does on a full disk."""
    RESET = auto()
    """Resets the connection half-way through the request, which never reaches the store."""
    STALL = auto()
    """Says nothing until the fault is cleared, then hangs up. The request never reaches the store."""
    HOLD = auto()
    """Keeps the request until the fault is cleared, then delivers it."""
    TRUNCATE = auto()
    """Hangs up half-way through the answer's body."""
    STALL_BODY = auto()
    """Falls silent half-way through the answer's body."""
    THROTTLE = auto()
    """Passes bodies at `bytes_per_second`, over all connections together."""
    IGNORE_CONDITIONS = auto()
    """Drops `If-None-Match` from writes."""
    REJECT_CHECKSUMS = auto()
    """Answers 501 to a request with a header of the newer checksums, and passes the others."""
    LOSE_ANSWER = auto()
    """Lets the store act, then resets the connection."""


_REFUSALS = {
    Fault.SLOW_DOWN: (503, "SlowDown"),
    Fault.CONFLICT: (409, "ConditionalRequestConflict"),
    Fault.DENY: (403, "AccessDenied"),
    Fault.FULL: (507, "XMinioStorageFull"),
}


@dataclass
class _Rule:
    fault: Fault
    method: str | None
    path: str
    times: int | None
    bytes_per_second: float
    lifted: threading.Event = field(default_factory=threading.Event)
    busy_until: float = 0.0


class FaultProxy:
    def __init__(self, upstream: str, credentials: Callable[[], tuple[str, str]] | None = None) -> None:
        """`credentials` give the key and secret with which IGNORE_CONDITIONS signs what it has altered."""
        self.fired: Counter[Fault] = Counter()
        self.requests: list[tuple[str, str]] = []
        """The method and the decoded path, with its query, of every request."""
        self.uploaded: Counter[str] = Counter()
        """Bytes of body passed to the store, by decoded path without the query."""
        self.downloaded: Counter[str] = Counter()
        """Bytes of body passed to clients, likewise."""
        self._upstream = urlsplit(upstream).netloc
        self._credentials = credentials
        self._rules: list[_Rule] = []
        self._clients: set[socket.socket] = set()
        self._changed = threading.Condition()
        self._server = _Server(("127.0.0.1", 0), _Relay)
        self._server.proxy = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()
        self._server.shutdown()
        self._server.server_close()
        for client in self._clients.copy():
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def inject(
        self,
        fault: Fault | str,
        *,
        method: str | None = None,
        path: str = "",
        times: int | None = None,
        bytes_per_second: float = 2**20,
    ) -> None:
        """Hits requests whose path or query contains `path`: the next `times`, or all until `clear`.

        Several faults can be on at once; a request meets the oldest that matches.
        """
        with self._changed:
            self._rules.append(_Rule(Fault(fault), method, path, times, bytes_per_second))

    def clear(self, fault: Fault | str | None = None) -> None:
        """Switches off one kind of fault, or all. The counts stay."""
        with self._changed:
            for rule in self._rules:
                if fault in (None, rule.fault):
                    rule.lifted.set()
            self._rules = [rule for rule in self._rules if not rule.lifted.is_set()]

    @contextmanager
    def injecting(self, fault: Fault | str, **options: object) -> Iterator[None]:
        """`inject` for the length of a block, during which the fault must fire."""
        before = self.fired[Fault(fault)]
        self.inject(fault, **options)
        try:
            yield
        finally:
            self.clear(fault)
        assert self.fired[Fault(fault)] > before, f"the fault {fault} never fired"

    def wait_until_fired(self, fault: Fault | str, times: int = 1, timeout: float = 60) -> None:
        with self._changed:
            reached = self._changed.wait_for(lambda: self.fired[Fault(fault)] >= times, timeout)
        assert reached, f"the fault {fault} fired {self.fired[Fault(fault)]} of {times} times"

    def _rule_for(self, method: str, target: str, conditional: bool) -> _Rule | None:
        with self._changed:
            self.requests.append((method, target))
            for rule in self._rules:
                if rule.method not in (None, method) or rule.path not in target or rule.times == 0:
                    continue
                if rule.fault is Fault.IGNORE_CONDITIONS and not conditional:
                    continue
                if rule.times is not None:
                    rule.times -= 1
                self.fired[rule.fault] += 1
                self._changed.notify_all()
                return rule
        return None

    def _pass(self, counter: Counter[str], path: str, size: int, rule: _Rule | None) -> None:
        with self._changed:
            counter[path] += size
            if rule is None or rule.fault is not Fault.THROTTLE:
                return
            due = rule.busy_until = max(rule.busy_until, time.monotonic()) + size / rule.bytes_per_second
        rule.lifted.wait(due - time.monotonic())


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    proxy: FaultProxy


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self.proxy = self.server.proxy
        self.proxy._clients.add(self.connection)
        try:
            super().handle()
        except (OSError, HTTPException):
            self._reset()  # Also how a store that is down looks through the proxy.
        finally:
            self.proxy._clients.discard(self.connection)

    def log_message(self, *_: object) -> None:
        pass

    def _relay(self) -> None:
        self.rule = self.proxy._rule_for(self.command, unquote(self.path), "If-None-Match" in self.headers)
        self.fault = self.rule and self.rule.fault
        self.object_path = unquote(self.path.partition("?")[0])
        length = int(self.headers.get("Content-Length", 0))
        if self.fault is Fault.RESET:
            self.rfile.read(length // 2)
            raise ConnectionResetError
        if self.fault is Fault.STALL:
            self.rule.lifted.wait()
            raise ConnectionResetError
        if self.fault is Fault.REJECT_CHECKSUMS and any(
            name.lower().startswith(("x-amz-checksum-", "x-amz-sdk-checksum-", "x-amz-trailer"))
            for name in self.headers
        ):
            self.rfile.read(length)
            self._refuse(501, "NotImplemented")
            return
        if self.fault in _REFUSALS:
            self.rfile.read(length)
            self._refuse(*_REFUSALS[self.fault])
            return
        body = self._receive(length)
        if self.fault is Fault.HOLD:
            self.rule.lifted.wait()
        with closing(HTTPConnection(self.proxy._upstream, timeout=120)) as store:
            store.request(self.command, self.path, body or None, self._headers_for_store(body))
            answer = store.getresponse()
            if self.fault is Fault.LOSE_ANSWER:
                answer.read()
                raise ConnectionResetError
            self._answer(answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay

    def _receive(self, length: int) -> bytearray:
        body = bytearray()
        while len(body) < length:
            chunk = self.rfile.read(min(_CHUNK, length - len(body)))
            if not chunk:
                raise ConnectionResetError
            self.proxy._pass(self.proxy.uploaded, self.object_path, len(chunk), self.rule)
            body += chunk
        return body

    def _headers_for_store(self, body: bytearray) -> dict[str, str]:
        del self.headers["Expect"]
        if self.fault is not Fault.IGNORE_CONDITIONS:
            return dict(self.headers)
        del self.headers["If-None-Match"]
        # The dropped header was signed.
        request = AWSRequest(self.command, self.proxy.endpoint + self.path, dict(self.headers), bytes(body))
        S3SigV4Auth(Credentials(*self.proxy._credentials()), "s3", "us-east-1").add_auth(request)
        return dict(request.headers)

    def _answer(self, answer: HTTPResponse) -> None:
        headers = {name.lower(): value for name, value in answer.getheaders()}
        read = answer.read
        if "content-length" not in headers:
            whole = BytesIO(answer.read())
            headers["content-length"], read = str(len(whole.getvalue())), whole.read
        self.send_response_only(answer.status)
        for name, value in headers.items():
            if name != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        left = 0 if self.command == "HEAD" else int(headers["content-length"])
        if self.fault in (Fault.TRUNCATE, Fault.STALL_BODY):
            left //= 2
            self.close_connection = True
        while left:
            chunk = read(min(_CHUNK, left))
            if not chunk:
                raise ConnectionResetError
            self.proxy._pass(self.proxy.downloaded, self.object_path, len(chunk), self.rule)
            self.wfile.write(chunk)
            left -= len(chunk)
        if self.fault is Fault.STALL_BODY:
            self.rule.lifted.wait()

    def _refuse(self, status: int, code: str) -> None:
        body = f"<Error><Code>{code}</Code><Message>Injected by the proxy.</Message></Error>".encode()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _reset(self) -> None:
        # With no time to linger, closing sends RST instead of FIN.
        with suppress(OSError):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
