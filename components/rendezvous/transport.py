"""Every connection that a member makes or accepts. The simulation puts its own in place of this class."""

import base64
import socket
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed import Store, TCPStore

from components.rendezvous.network import Network, Node, listen
from components.rendezvous.signing import SignedStore
from trainer import torch_private

_FOREVER = timedelta(days=20)  # About the most that fits the store's 32-bit milliseconds.


class Transport(Network):
    def listen(self, node: Node) -> socket.socket:
        return listen(node.addresses)

    def host_store(self, node: Node, listener: socket.socket) -> Store:
        """It closes with the last reference to it. Its own socket would listen on every interface."""
        port = listener.getsockname()[1]
        return TCPStore(
            node.addresses[0],
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def connect_store(self, address: str, port: int, timeout: float) -> Store:
        store = TCPStore(address, port, timeout=timedelta(seconds=timeout), wait_for_workers=False)
        store.set_timeout(_FOREVER)
        return store

    def connect_gloo(self, store: Store, rank: int, size: int, address: str, **timeouts: timedelta) -> Any:
        return torch_private.gloo_backend(store, rank, size, address, **timeouts)


class BackendStore(Store):
    """A `SignedStore` as gloo, NCCL and torchrun take it, for their addresses.

    Their C++ does not keep a Python object alive, so whoever hands this over must.
    """

    timeout: timedelta

    def __init__(self, connect: Callable[[], SignedStore], prefix: str) -> None:
        super().__init__()
        self.set_timeout(_FOREVER)
        self._connect, self._prefix, self.signed = connect, prefix, connect()
        self._awaited: dict[str, bytes] = {}
        self._clones: list[Store] = []

    def clone(self) -> Store:
        self._clones.append(clone := BackendStore(self._connect, self._prefix))
        return clone

    def set(self, key: str, value: str | bytes) -> None:
        self.signed.set(
            self._name(key), base64.b64encode(value.encode() if isinstance(value, str) else value)
        )

    def check(self, keys: list[str]) -> bool:
        return all(self.signed.first(self._name(key)) is not None for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._awaited[key] = self.signed.get(self._name(key), timeout or self.timeout)

    def get(self, key: str) -> bytes:
        if key not in self._awaited:
            self.wait([key])
        return base64.b64decode(self._awaited.pop(key))

    def add(self, key: str, value: int) -> int:
        """The store's own counters cannot be signed. Callers at the same moment may get the same total."""
        if value:
            self.signed.append(self._name(key), f"{value} {uuid.uuid4().hex}".encode())
        return sum(int(line.split()[0]) for line in self.signed.read_all(self._name(key)))

    def _name(self, key: str) -> str:
        return f"{self._prefix}/{key}"
