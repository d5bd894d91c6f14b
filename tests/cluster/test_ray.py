import json
import sys

import psutil
import pytest

from launcher.testing import SchedulerConformance
from launcher.testing.site import undisturbed_weights
from tests.cluster.testbeds import ray_network
from tests.support.runs import wait_until
from tests.support.sharded_runs import test_two_nodes_that_hold_a_shard_each_end_like_one_undisturbed_worker  # noqa: F401

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("hosts"), pytest.mark.timeout(1800)]

SCRIPT = """
import json, pathlib, sys
from ray.train import UserCallback
from components.ray_train import train

class Noting(UserCallback):
    def __init__(self, path):
        self.path = path

    def after_report(self, run_context, metrics, checkpoint):
        pathlib.Path(self.path).write_text(json.dumps(metrics))

outcome = train("spec.yaml", callbacks=[Noting(sys.argv[1])])
print("ended as", outcome.state)
"""

IDLE_SCRIPT = """
import os, signal, sys
place = f"rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']}"
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print(place, "saves")))
print(place, "is up")
signal.pause()
"""


@pytest.fixture(scope="module")
def cluster():
    """With one node, which has room for two workers."""
    with ray_network() as network:
        network.start_head()
        network.first_node = network.add_node(cpus=2)
        yield network


@pytest.fixture
def site(cluster, tmp_path):
    site = cluster.site(tmp_path)
    yield site
    site.stop()


class TestRay(SchedulerConformance):
    scales = False


def test_a_wrong_token_is_refused_before_anything_is_submitted(site):
    site.write_spec()
    site.environment = {**site.environment, "RAY_AUTH_TOKEN": "wrong"}
    assert "RAY_AUTH_TOKEN" in site.submit(expect=2).stderr
    assert "There is no run" in site.launcher("status", site.spec, expect=2).stderr


def test_a_users_ray_script_trains_and_gets_the_metrics(cluster, site):
    site.write_spec(steps=12, resources={"workers": 2})
    (site.folder / "script.py").write_text(SCRIPT)
    site.environment = {**site.environment, "RAY_ADDRESS": "127.0.0.2:6379", "RAY_AUTH_MODE": "token"}
    assert "ended as succeeded" in site.run(sys.executable, "script.py", site.folder / "report.json").stdout
    reports = json.loads((site.folder / "report.json").read_text())
    assert [(report["step"], report["world_size"]) for report in reports] == [(12, 2), (12, 2)]
    assert reports[0]["validation/loss"] == site.status()["validation"]["loss"]


@pytest.mark.long
def test_a_torchrun_script_gets_a_lost_node_back_is_scaled_and_saves_when_cancelled(site):
    site.write_script(IDLE_SCRIPT, nodes="1-2")
    site.submit()
    wait_until(lambda: "rank 0 of 2 is up" in site.logs(), "two nodes")
    url = site.status()["url"]
    (agent,) = (p for p in psutil.process_iter(["cmdline"]) if {url, "node1"} <= set(p.info["cmdline"] or ()))
    agent.parent().kill()
    wait_until(lambda: site.logs().count("rank 0 of 2 is up") > 1, "two nodes again")
    site.launcher("scale", site.spec, 1)
    wait_until(lambda: "rank 0 of 1 is up" in site.logs().rpartition("of 2 is up")[2], "one node")
    site.launcher("cancel", site.spec)
    assert site.status()["state"] == "cancelled"
    assert "rank 0 of 1 saves" in site.logs().rpartition("is up")[2]


@pytest.mark.long
def test_a_run_uses_a_new_node_and_survives_a_killed_one_without_losing_a_step(cluster, site, tmp_path):
    """The last of the module, since it kills the cluster's first node."""
    steps = 600
    site.write_spec(steps=steps, nodes="1-3", args={"pause": 1.0}, metrics={"port": 9411})
    site.submit()
    status = site.wait_for_training(workers=2)
    fetch = "import urllib.request as u; print(u.urlopen('http://127.0.0.3:9411/metrics').read().decode())"
    assert 'run="Trial_run.1"' in site.run(sys.executable, "-c", fetch).stdout

    cluster.add_node()
    status = site.wait_for_training(workers=3, beyond=status["step"])
    cluster.kill(cluster.first_node)
    site.wait_for_training(workers=1, beyond=site.status()["step"] + 1)

    site.hurry()
    final = site.wait_until(lambda s: s["state"] == "succeeded")
    assert (final["submission"], final["ledger"]["steps_redone"]) == (1, 0)
    assert site.weights() == undisturbed_weights(tmp_path / "undisturbed", steps)
