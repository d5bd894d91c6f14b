"""Loopback ports for servers that must be told theirs before they start."""

import atexit
import socket


def reserved_port() -> int:
    """Only a server that asks for it by number can take it, and until then it refuses connections.

    A port that was merely found free could go to another test meanwhile, or while its server restarts.
    """
    placeholder = socket.socket()
    placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    placeholder.bind(("127.0.0.1", 0))
    atexit.register(placeholder.close)
    return placeholder.getsockname()[1]
