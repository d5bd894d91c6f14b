import errno
import json
import os
import socket
import threading
import time
import urllib.error

import pytest

from launcher.commands.observe import list_runs
from launcher.runs.discovery import discovery_server, target_groups
from tests.support.scraping import fetch
from tests.support.written_runs import new_submission
from trainer.errors import ConfigError
from trainer.reporting.metrics.endpoint import EXPIRY_SECONDS, Endpoint
from trainer.run.records import Outcome
from trainer.storage import StorageError, open_storage


def note(submission, port, **changes):
    endpoint = Endpoint(node=f"node{port}", host=socket.gethostname(), address="127.0.0.1", port=port)
    submission.storage.write(f"endpoints/{port}.json", endpoint.replace(**changes).encode())


def test_only_nodes_that_are_live_and_within_reach_are_targets(tmp_path):
    note(new_submission(tmp_path, "live"), 1)
    live, over = new_submission(tmp_path, "live"), new_submission(tmp_path, "over")
    note(live, 2)
    note(live, 3, address="::1")
    note(live, 4, open=False)
    note(live, 5, time=time.time() - EXPIRY_SECONDS)
    note(live, 6, host="another box")
    live.storage.write("endpoints/torn.json", b"")
    note(over, 7)
    over.end(Outcome(state="cancelled"))
    new_submission(tmp_path, "damaged").storage.write("submission.json", b"{")
    groups = target_groups([open_storage(str(tmp_path))])
    assert [group["targets"] for group in groups] == [["127.0.0.1:2"], ["[::1]:3"]]
    assert groups[0]["labels"]["__meta_launcher_run"] == "live"


def test_a_folder_that_may_not_be_read_hides_no_run(tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if "lost+found" in str(path):  # Permissions would not stop root.
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path)

    note(new_submission(tmp_path, "live"), 1)
    (tmp_path / "lost+found").mkdir()
    monkeypatch.setattr(os, "scandir", scandir)
    assert [group["targets"] for group in target_groups([open_storage(str(tmp_path))])] == [["127.0.0.1:1"]]
    assert [status.name for status in list_runs(str(tmp_path))] == ["live"]


def test_a_storage_outage_is_an_error_and_not_an_empty_list(tmp_path, monkeypatch):
    def outage():
        raise StorageError("the store is away")

    storage = open_storage(str(tmp_path))
    with discovery_server([storage], "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.port}/targets"
        assert json.loads(fetch(url)) == []
        monkeypatch.setattr(storage, "folders", outage)
        with pytest.raises(urllib.error.HTTPError, match="503"):
            fetch(url)
        server.shutdown()


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as squatter, pytest.raises(ConfigError, match="--port"):
        discovery_server([], "127.0.0.1", squatter.getsockname()[1])
