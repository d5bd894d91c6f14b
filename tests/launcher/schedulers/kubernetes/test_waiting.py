"""Following a run while the way to the API server fails. The server is a mock, and the node is real."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import yaml

from tests.support.fault_proxy import Fault, FaultProxy
from tests.support.runs import LAUNCHER, PATIENCE, wait_until


class OneJob(BaseHTTPRequestHandler):
    """Keeps the Job that is created, and knows of no pod and no event."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body["metadata"]["uid"] = "uid"
        if body["kind"] == "Job" and "dryRun" not in self.path:
            self.server.job = body
        self.answer(201, body)

    def do_GET(self):
        if urlsplit(self.path).path.endswith(("/pods", "/events")):
            self.answer(200, {"items": []})
        elif self.server.job:
            self.answer(200, self.server.job)
        else:
            self.answer(404, {"message": "not found"})

    def answer(self, status, body):
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), OneJob) as server:
        server.job = None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def proxy(server, tmp_path, monkeypatch):
    with FaultProxy(f"http://127.0.0.1:{server.server_port}") as proxy:
        config = {
            "clusters": [{"name": "mock", "cluster": {"server": proxy.endpoint}}],
            "contexts": [{"name": "mock", "context": {"cluster": "mock"}}],
            "current-context": "mock",
        }
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield proxy


@pytest.mark.long
def test_a_waiting_submit_and_followed_logs_outlast_dropped_connections(server, proxy, make_run, tmp_path):
    volumes = [{"path": str(tmp_path), "claim": "shared"}]
    run = make_run(held=True, image="train:1", kubernetes={"volumes": volumes})
    outputs = [tmp_path / "submit.log", tmp_path / "logs.log"]

    def start(output, *command):
        with output.open("w") as file:
            return run.spawn([LAUNCHER, *command, str(run.path)], stdout=file, stderr=file)

    def wait_for_another(text):
        before = {output: output.read_text().count(text) for output in outputs}

        def both_say_it():
            assert [one.poll() for one in followers] == [None, None], [one.read_text() for one in outputs]
            return all(output.read_text().count(text) > count for output, count in before.items())

        if text == "loss":
            run.train(5)
        wait_until(both_say_it, f"both commands to print {text!r}")

    followers = [start(outputs[0], "submit", "--scheduler", "kubernetes", "--wait")]
    job = run.wait_for(lambda: server.job, "the Job")
    followers.append(start(outputs[1], "logs", "--follow"))
    (container,) = job["spec"]["template"]["spec"]["containers"]
    node = run.spawn(
        [sys.executable, *container["args"]], env=run.environment() | {"LAUNCHER_ADDRESS": "127.0.0.1"}
    )
    wait_for_another("loss")

    for fault in (Fault.RESET, Fault.TRUNCATE, Fault.SLOW_DOWN):
        with proxy.injecting(fault):
            wait_for_another("cannot be reached")
            wait_for_another("loss")

    run.finish()
    server.job = job | {"status": {"conditions": [{"type": "Complete", "status": "True"}]}}
    assert [one.wait(PATIENCE) for one in (node, *followers)] == [0, 0, 0]
    whole_log = run.launcher("logs").stdout.splitlines()
    for output in outputs:
        assert [line for line in output.read_text().splitlines() if line in whole_log] == whole_log
