"""Every connection that a member makes or accepts. The simulation puts its own in place of this class."""

import socket
from datetime import timedelta
from typing import Any

from torch.distributed import PrefixStore, Store, TCPStore

from components.rendezvous.network import Network, Node, listen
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

    def connect_store(self, address: str, port: int, timeout: float, prefix: str = "") -> Store:
        store = TCPStore(address, port, timeout=timedelta(seconds=timeout), wait_for_workers=False)
        store.set_timeout(_FOREVER)
        return PrefixStore(prefix, store) if prefix else store

    def connect_gloo(self, store: Store, rank: int, size: int, address: str, **timeouts: timedelta) -> Any:
        return torch_private.gloo_backend(store, rank, size, address, **timeouts)
