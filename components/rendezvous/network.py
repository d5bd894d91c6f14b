"""Which of a node's addresses its peers can reach, and whether a peer's workers are alive.

Liveness is answered by the agent, which runs no user code. So a worker that is merely busy is never taken
for dead, a dead one is known at once, and only a frozen or cut-off node has to be waited for.
"""

import contextlib
import ipaddress
import math
import os
import secrets
import selectors
import socket
import threading
import time
import uuid
from collections.abc import Sequence

import psutil

from components.rendezvous.signing import Key
from trainer.errors import ConfigError
from trainer.run.records import Record

_VIRTUAL_INTERFACES = ("docker", "veth", "virbr", "br-", "cni", "flannel")
_MOST_SILENT_CALLERS = 256
"""Beyond this the oldest is sent away, so that idle connections cannot use up the agent's open files."""
_LONGEST_ANSWER = 2**16


class Node(Record):
    id: str
    """Unique to one life of an agent."""
    name: str
    host: str
    addresses: tuple[str, ...]
    pulse_port: int
    """Of its `LivenessServer`. The name is stored format."""
    workers: int

    def __str__(self) -> str:
        return f"{self.name} on {self.host}" if self.name != self.host else self.host


def own_addresses() -> tuple[str, ...]:
    """Where peers may find this node, the likeliest first. The hostname plays no part."""
    if address := os.environ.get("LAUNCHER_ADDRESS"):
        return (address,)
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    found = [
        (name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family in (socket.AF_INET, socket.AF_INET6)
        if not ipaddress.ip_address(entry.address).is_link_local
    ]
    if wanted := os.environ.get("GLOO_SOCKET_IFNAME"):
        usable = [(name, address) for name, address in found if name in wanted.split(",")]
        if not usable:
            names = ", ".join(dict(found))
            raise ConfigError(
                f"GLOO_SOCKET_IFNAME is '{wanted}', but {socket.gethostname()} has only: {names}."
            )
    else:
        usable = [(name, address) for name, address in found if not ipaddress.ip_address(address).is_loopback]
    usable = [(name, address) for name, address in usable if ":" not in address] or usable
    usable.sort(key=lambda pair: pair[0].startswith(_VIRTUAL_INTERFACES))
    return tuple(address for _, address in usable) or ("127.0.0.1",)


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(e.address == address for e in entries)), None)


def listen(addresses: Sequence[str]) -> socket.socket:
    """A listening socket on a free port: of the one address, or of all if there are several."""
    family = socket.AF_INET6 if ":" in addresses[0] else socket.AF_INET
    try:
        return socket.create_server(
            (addresses[0] if len(addresses) == 1 else "", 0), family=family, backlog=4096
        )
    except OSError as error:
        raise ConfigError(f"Cannot listen on {addresses[0]}: {error.strerror}.") from error


class LivenessServer:
    """Answers a signed challenge with the node's id and those of its living workers."""

    def __init__(self, name: str, workers: int, key: Key) -> None:
        addresses = own_addresses()
        self._socket, self._key = listen(addresses), key.derive("probe")
        self.living: frozenset[str] = frozenset()
        self.address = addresses[0] if len(addresses) == 1 else None
        """Of several, the one at which another node has first reached this one."""
        self.node = Node(
            id=uuid.uuid4().hex[:12],
            name=name,
            host=socket.gethostname(),
            addresses=addresses,
            pulse_port=self._socket.getsockname()[1],
            workers=workers,
        )
        threading.Thread(target=self._serve, name="liveness", daemon=True).start()

    def _serve(self) -> None:
        """It never waits for one caller, or a connection that stays silent would make the node seem so."""
        selector, callers = selectors.DefaultSelector(), list[socket.socket]()
        self._socket.setblocking(False)
        selector.register(self._socket, selectors.EVENT_READ)
        while True:
            ready = {found.fileobj for found, _ in selector.select()}
            surplus = len(callers) - _MOST_SILENT_CALLERS
            for caller in [one for index, one in enumerate(callers) if one in ready or index < surplus]:
                selector.unregister(caller)
                callers.remove(caller)
                with contextlib.suppress(OSError), caller:
                    caller.sendall(self._answer(caller))
            with contextlib.suppress(OSError):
                caller = self._socket.accept()[0]
                caller.setblocking(False)
                selector.register(caller, selectors.EVENT_READ)
                callers.append(caller)

    def _answer(self, caller: socket.socket) -> bytes:
        challenge = None
        with contextlib.suppress(BlockingIOError):
            challenge = self._key.verify(caller.recv(1024))
        if challenge is None:
            return b"?"  # No answer at all would mean that the agent has died.
        if not self.address and caller.getpeername()[0] not in self.node.addresses:
            self.address = caller.getsockname()[0]
        return self._key.derive(challenge.hex()).sign(" ".join([self.node.id, *self.living]).encode())


class Network:
    """This process's view of the other nodes."""

    def __init__(self, patience: float, key: Key) -> None:
        self.patience, self._key = patience, key.derive("probe")
        self._routes: dict[str, tuple[str, str]] = {}

    def living(self, node: Node) -> frozenset[str] | None:
        """The node's living workers: none if its agent is gone, and None after `patience` of silence."""
        started, silent = time.monotonic(), False
        for address in self._routes[node.id][:1] if node.id in self._routes else node.addresses:
            try:
                with socket.create_connection((address, node.pulse_port), self.patience) as connection:
                    own_address = connection.getsockname()[0]
                    words = self._ask(connection)
            except (ConnectionRefusedError, ConnectionResetError, BrokenPipeError):
                continue
            except OSError:
                silent = True
                continue
            if words[:1] == [node.id]:
                self._routes[node.id] = (address, own_address)
                return frozenset(words[1:])
        if not silent:
            return frozenset()
        # "No route to host" comes at once, and must not count for more than the time that it took.
        time.sleep(max(0.0, started + self.patience - time.monotonic()))
        return None

    def _ask(self, connection: socket.socket) -> list[str]:
        """An answer that is forged, or drawn out, counts as silence."""
        challenge, answer, deadline = secrets.token_bytes(16), b"", time.monotonic() + self.patience
        connection.sendall(self._key.sign(challenge))
        while more := connection.recv(_LONGEST_ANSWER):
            answer += more
            if (words := self._key.derive(challenge.hex()).verify(answer)) is not None:
                return words.decode().split()
            if len(answer) > _LONGEST_ANSWER or time.monotonic() > deadline:
                break
        if answer:
            raise TimeoutError
        return []

    def route(self, node: Node) -> tuple[str, str] | None:
        """The node's address that answered, and ours on the way there."""
        if node.id not in self._routes:
            self.living(node)
        return self._routes.get(node.id)


class Promptness:
    """Tells nodes whose silence is news from those that are under load, and so are often slow to answer."""

    SLOW_SHARE, REMEMBERED_SECONDS = 0.25, 600.0

    def __init__(self) -> None:
        self._missed: set[str] = set()
        self._slow_at: dict[str, float] = {}

    def note(self, node: str, share: float | None) -> None:
        """`share` is how much of a probe's time the answer took, or None if there was none."""
        if share is None:
            return self._missed.add(node)
        if share > self.SLOW_SHARE or node in self._missed:
            self._slow_at[node] = time.monotonic()
        return self._missed.discard(node)

    def is_prompt(self, node: str) -> bool:
        return time.monotonic() - self._slow_at.get(node, -math.inf) > self.REMEMBERED_SECONDS
