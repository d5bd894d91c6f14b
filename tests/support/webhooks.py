"""An HTTP server on loopback that keeps what is posted to it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest


@pytest.fixture
def webhook():
    """Set its `status` to another than 200, or to None for no answer at all."""
    hook, closing = SimpleNamespace(posts=[], status=200), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.headers["Content-Type"] == "application/json"
            hook.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if hook.status is None:
                closing.wait()
            else:
                self.send_response(hook.status)
                self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hook.url = f"http://127.0.0.1:{server.server_port}/services/T0/unguessable"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield hook
        closing.set()
        server.shutdown()
