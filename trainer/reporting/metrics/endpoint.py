"""A node's `/metrics`, and the note in the run's folder by which `launcher monitor` finds it."""

import contextlib
import hashlib
import ipaddress
import math
import socket
import threading
import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, MetricsHandler
from pydantic import Field

from trainer.errors import FatalError
from trainer.reporting.metrics.collector import NodeCollector
from trainer.reporting.metrics.server import Server, host_and_port
from trainer.run.folder import DamagedRecord, Submission, read_record
from trainer.run.records import Record
from trainer.storage import StorageError
from trainer.storage.publisher import Publisher

NEXT_PORTS = 16
"""How many ports from `metrics.port` up are tried, before any free one."""
RENEWAL_SECONDS = 15.0
EXPIRY_SECONDS = 120.0


class Endpoint(Record):
    node: str
    host: str
    address: str
    port: int
    open: bool = True
    time: float = Field(default_factory=time.time)

    @property
    def target(self) -> str:
        return host_and_port(self.address, self.port)


def open_endpoints(submission: Submission) -> list[Endpoint]:
    """A node that was killed stays listed until its note expires or its successor replaces it."""
    found = []
    for entry in submission.storage.list("endpoints"):
        with contextlib.suppress(DamagedRecord):
            found.append(read_record(submission.storage, entry.key, Endpoint))
    fresh = (one for one in found if one and one.open and time.time() - one.time < EXPIRY_SECONDS)
    return sorted(fresh, key=lambda one: one.node)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


@contextlib.contextmanager
def serving(
    collector: NodeCollector,
    submission: Submission,
    publisher: Publisher,
    node_address: str,
    log: Callable[[str], None],
    in_use: Callable[[], str | None] | None = None,
) -> Iterator[None]:
    """Nothing that goes wrong here ends a run. `node_address` is where the other nodes find this one.

    If that is only a guess among several, `in_use` gives None until it is known which one they do reach.
    """
    settings = submission.config.metrics
    everywhere = "::" if ":" in node_address else "0.0.0.0"
    address = settings.address or (node_address if is_loopback(node_address) else everywhere)
    try:
        server = _listen(address, settings.port, collector)
    except (OSError, TypeError) as error:  # The second is the socket's word for a name that cannot be one.
        log(f"No metrics: cannot listen on {address} (metrics.address): {error}")
        server = None
    if server is None:
        yield
        return
    on_all = address in ("0.0.0.0", "::")

    def known_address() -> str | None:
        return (in_use() if in_use else node_address) if on_all else address

    def endpoint() -> Endpoint:
        reachable = known_address() or node_address
        return Endpoint(node=collector.node, host=socket.gethostname(), address=reachable, port=server.port)

    def announce() -> str | None:
        moved = f", since port {settings.port} is taken" if settings.port not in (0, server.port) else ""
        if known := known_address():
            log(f"Metrics are at http://{host_and_port(known, server.port)}/metrics{moved}")
        else:
            log(f"Metrics are on port {server.port} of each of this node's addresses{moved}")
        return known

    announced = announce()
    key = f"{submission.folder}/endpoints/{hashlib.sha256(collector.node.encode()).hexdigest()[:16]}.json"
    closed = threading.Event()

    def note() -> bytes:
        return endpoint().replace(open=not closed.is_set()).encode()

    def serve() -> None:
        # Before the first answer, or a resumed run's counters would seem to leap from 0.
        with contextlib.suppress(StorageError, FatalError):
            if progress := submission.run.last_progress():
                collector.hear_of(progress)
        threading.Thread(target=keep_up, name="metrics-upkeep", daemon=True).start()
        with contextlib.suppress(OSError, ValueError):
            while not closed.is_set():
                server.handle_request()

    def keep_up() -> None:
        renewed, known = time.monotonic(), announced
        renewal = EXPIRY_SECONDS / 4 if submission.storage.metered else RENEWAL_SECONDS
        while not closed.wait(submission.storage.refresh_seconds):
            if known != known_address():
                renewed, known = -math.inf, announce()
            if time.monotonic() - renewed > renewal:
                renewed = time.monotonic()
                publisher.publish(key, note)
            with contextlib.suppress(StorageError, FatalError):
                if not collector.is_training and (progress := submission.progress()):
                    collector.hear_of(progress)

    publisher.publish(key, note)
    threading.Thread(target=serve, name="metrics", daemon=True).start()
    try:
        yield
    finally:
        closed.set()
        publisher.publish(key, note)
        # This wakes the thread, and frees the port even if a forked loader process still holds the socket.
        with contextlib.suppress(OSError):
            server.socket.shutdown(socket.SHUT_RDWR)
        server.server_close()


def _listen(address: str, first_port: int, collector: NodeCollector) -> Server:
    registry = CollectorRegistry()
    registry.register(collector)
    handler = MetricsHandler.factory(registry)
    for port in range(first_port, min(first_port + NEXT_PORTS, 65536)) if first_port else ():
        with contextlib.suppress(OSError):
            return Server(address, port, handler)
    return Server(address, 0, handler)
