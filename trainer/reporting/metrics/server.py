"""A small HTTP server. Unlike the standard library's, it looks no name up, which can take seconds."""

import socket
import socketserver
from collections.abc import Callable
from typing import Any


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: str, port: int, handler: Callable[..., Any]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, port), handler)
        self.port: int = self.socket.getsockname()[1]

    def finish_request(self, request: Any, client_address: Any) -> None:
        request.settimeout(30.0)
        try:
            super().finish_request(request, client_address)
        except ConnectionError:
            return  # A scraper that gave up is not worth a traceback in the run's log.


def host_and_port(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
