"""Makes a process reach its peers the way that Ray does."""

import os

import ray

from components.rendezvous.network import interface_of


def use_rays_interface() -> None:
    """gloo would go by the hostname, which often leads to an address that peers cannot reach."""
    address = ray.util.get_node_ip_address()
    os.environ.setdefault("LAUNCHER_ADDRESS", address)
    if interface := interface_of("127.0.0.1" if address.startswith("127.") else address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
