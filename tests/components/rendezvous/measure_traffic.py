"""Prints what two training nodes ask of MinIO in an hour, from two minutes' count. Run it as a module."""

import collections
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launcher.runs import submitting
from launcher.schedulers.local.scheduler import LocalScheduler
from launcher.spec.model import load_spec
from launcher.testing.site import Site
from tests.support.object_stores import MinIO
from tests.support.runs import wait_until
from trainer.run.folder import RunFolder
from trainer.storage import open_storage

SETTLING_SECONDS, COUNTED_SECONDS = 90, 120


class AgentsOnly(LocalScheduler):
    """As on Kubernetes, where no supervisor reads the folder."""

    def submit(self, launch, submission):
        command = [sys.executable, *launch.agent_arguments(), "--nodes-on-host=2"]
        self.agents = [
            subprocess.Popen([*command, f"--name=node{index}"], stdout=subprocess.DEVNULL) for index in (0, 1)
        ]
        return {}


def main() -> None:
    with MinIO() as server, server.proxy() as proxy, tempfile.TemporaryDirectory() as folder:
        bucket = server.new_bucket().behind(proxy)
        os.environ.update(bucket.environment(), LAUNCHER_ADDRESS="127.0.0.1")
        site, scheduler = Site("local", Path(folder)), AgentsOnly()
        site.write_spec(nodes=2, storage=bucket.url, logging={"every": "50 steps"})
        spec = load_spec(site.spec)
        submitting.submit(spec, site.folder, "agents", scheduler, attached=False)
        submission = RunFolder(open_storage(spec.run_url)).latest_submission()
        try:
            wait_until(submission.progress, "training")
            time.sleep(SETTLING_SECONDS)
            start = len(proxy.requests)
            time.sleep(COUNTED_SECONDS)
            requests = proxy.requests[start:]
        finally:
            asked = time.time()
            submission.request(cancel=True)
            for agent in scheduler.agents:
                agent.wait()
        outcome = submission.outcome()
    hourly = 3600 // COUNTED_SECONDS
    by_key = collections.Counter(
        (method, re.sub(r"[0-9a-f]{6,}", "*", path.partition(spec.name)[2])) for method, path in requests
    )
    for (method, key), count in sorted(by_key.items()):
        print(f"{count * hourly:7,}  {method} {key}")
    for method, count in collections.Counter(method for method, _ in requests).items():
        print(f"{count * hourly:7,}  {method} in all")
    print(f"The run was {outcome.state} {outcome.time - asked:.1f} s after the request.")


if __name__ == "__main__":
    main()
