"""Which of a node's addresses its peers can reach, and whether a peer's workers are alive.

Liveness is answered by the agent, which runs no user code. So a worker that is merely busy is never taken
for dead, a dead one is known at once, and only a frozen or cut-off node has to be waited for.
"""

import contextlib
import ipaddress
import os
import socket
import threading
import time
import uuid
from collections.abc import Sequence

import psutil

from trainer.errors import ConfigError
from trainer.run.records import Record

_VIRTUAL_INTERFACES = ("docker", "veth", "virbr", "br-", "cni", "flannel")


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
    """Answers every connection with the node's id and those of its living workers."""

    def __init__(self, name: str, workers: int) -> None:
        addresses = own_addresses()
        self._socket = listen(addresses)
        self.living: frozenset[str] = frozenset()
        self.node = Node(
            id=uuid.uuid4().hex[:12],
            name=name,
            host=socket.gethostname(),
            addresses=addresses,
            pulse_port=self._socket.getsockname()[1],
            workers=workers,
        )
        threading.Thread(target=self._answer, name="liveness", daemon=True).start()

    def _answer(self) -> None:
        while True:
            with contextlib.suppress(OSError), self._socket.accept()[0] as caller:
                caller.sendall(" ".join([self.node.id, *self.living]).encode())


class Network:
    """This process's view of the other nodes."""

    def __init__(self, patience: float) -> None:
        self.patience = patience
        self._routes: dict[str, tuple[str, str]] = {}

    def living(self, node: Node) -> frozenset[str] | None:
        """The node's living workers: none if its agent is gone, and None after `patience` of silence."""
        started, silent = time.monotonic(), False
        for address in self._routes[node.id][:1] if node.id in self._routes else node.addresses:
            try:
                with socket.create_connection((address, node.pulse_port), self.patience) as connection:
                    own_address = connection.getsockname()[0]
                    with connection.makefile("rb") as stream:
                        words = stream.read(2**16).decode(errors="replace").split()
            except (ConnectionRefusedError, ConnectionResetError):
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

    def route(self, node: Node) -> tuple[str, str] | None:
        """The node's address that answered, and ours on the way there."""
        if node.id not in self._routes:
            self.living(node)
        return self._routes.get(node.id)
