"""Prometheus HTTP service discovery for the live runs in storage locations. It asks no scheduler."""

import json
import socket
import sys
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from trainer.errors import ConfigError, FatalError
from trainer.reporting.metrics.endpoint import Endpoint, is_loopback, open_endpoints
from trainer.reporting.metrics.server import Server
from trainer.run.folder import RunFolder
from trainer.storage import Storage, StorageError
from trainer.storage.parallel import parallel_map


def target_groups(storages: Sequence[Storage]) -> list[dict[str, Any]]:
    """Only `__meta` labels, so that a port that has passed from one run to another is scraped once."""
    runs = [RunFolder(storage.child(name)) for storage in storages for name in storage.folders()]
    return [
        {
            "targets": [endpoint.target],
            "labels": {"__meta_launcher_run": run.name, "__meta_launcher_node": endpoint.node},
        }
        for run, endpoints in zip(runs, parallel_map(_reachable_endpoints, runs, threads=16), strict=True)
        for endpoint in endpoints
    ]


def discovery_server(storages: Sequence[Storage], address: str, port: int) -> Server:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            try:
                status, answer = HTTPStatus.OK, json.dumps(target_groups(storages))
            except StorageError as error:
                # On an error Prometheus keeps the targets that it has, whereas an empty list would drop them.
                print(error, file=sys.stderr)
                status, answer = HTTPStatus.SERVICE_UNAVAILABLE, json.dumps({"error": str(error)})
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer.encode())

        def log_message(self, *_: Any) -> None:
            pass

    try:
        return Server(address, port, Handler)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on port {port} of {address}: {error.strerror}. Try another --port or --address."
        ) from error


def _reachable_endpoints(run: RunFolder) -> list[Endpoint]:
    """One unreadable run does not hide the others."""
    try:
        submission = run.latest_submission()
        endpoints = open_endpoints(submission) if submission and not submission.outcome() else []
    except FatalError:
        return []
    except StorageError as error:
        if not isinstance(error.__cause__, PermissionError):
            raise
        return []  # Another user's run, or a volume's lost+found.
    return [one for one in endpoints if one.host == socket.gethostname() or not is_loopback(one.address)]
