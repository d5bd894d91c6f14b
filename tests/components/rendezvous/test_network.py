"""Nodes in network namespaces of their own, whose links get cut."""

import subprocess
import sys
import time
import uuid

import pytest

from components.rendezvous.network import own_addresses
from launcher.runs import submitting
from launcher.schedulers.local.scheduler import LocalScheduler
from launcher.spec.model import load_spec
from trainer.errors import ConfigError
from trainer.reporting.metrics.endpoint import open_endpoints
from trainer.run.journal import Follower

NODES = (1, 2, 3)


def ip(namespace, *commands):
    subprocess.run(["ip", "-n", namespace, "-batch", "-"], input="\n".join(commands), text=True, check=True)


def logged(run):
    return str(list(Follower(run.folder.storage, "logs").read()))


@pytest.fixture
def lan():
    """Three hosts on a switch. Each has an interface before the real one that leads nowhere."""
    switch = f"lan-{uuid.uuid4().hex[:8]}"
    namespaces = [switch, *(f"{switch}-{node}" for node in NODES)]
    for namespace in namespaces:
        subprocess.run(["ip", "netns", "add", namespace], check=True)
    try:
        ip(switch, "link add switch up type bridge")
        for node in NODES:
            host = f"{switch}-{node}"
            ip(
                host,
                "link set lo up",
                "link add decoy up type bridge",
                f"addr add 10.61.{node}.1/24 dev decoy",
            )
            ip(switch, f"link add port{node} up master switch type veth peer name eth0 netns {host}")
            ip(host, "link set eth0 up", f"addr add 10.62.0.{node}/24 dev eth0")
        yield switch
    finally:
        for namespace in namespaces:
            subprocess.run(["ip", "netns", "delete", namespace], check=True)


class InNamespaces(LocalScheduler):
    def __init__(self, switch, environment):
        super().__init__()
        self.switch, self.environment = switch, environment

    def submit(self, launch, submission):
        self.agents = [
            subprocess.Popen(
                [
                    "ip",
                    "netns",
                    "exec",
                    f"{self.switch}-{node}",
                    sys.executable,
                    *launch.agent_arguments(),
                    f"--name=n{node}",
                ],
                env=self.environment,
            )
            for node in NODES
        ]
        return {}


@pytest.mark.services
@pytest.mark.parametrize(
    "metered",
    [pytest.param(False, marks=pytest.mark.long), True],
    ids=["a directory's lease", "a bucket's lease"],
)
def test_a_cut_link_is_named_and_healed_and_the_weights_are_the_same(lan, make_run, metered):
    recovery = {"join_window": "60s"}
    run = make_run(
        held=True, steps=80, resources={"nodes": "2-3"}, recovery=recovery, checkpoint={"every": "10 steps"}
    )
    # The namespaces cannot reach a store on loopback, so the workers treat the directory as a bucket.
    # A property also overrules the wrappers that copied the value before the task was imported.
    fixed = f"property(lambda _: {metered}, lambda *_: None)"
    run.append_to_task(f"import trainer.storage; trainer.storage.Storage.metered = {fixed}")
    scheduler = InNamespaces(lan, run.environment())
    submitting.submit(load_spec(run.path), run.path.parent, "namespaces", scheduler, attached=False)
    everyone = run.wait_for_workers(3)

    # What each node says, and where it is scraped, is not the interface that comes first.
    def addresses():
        return [endpoint.address for endpoint in open_endpoints(run.folder.latest_submission())]

    run.wait_for(lambda: addresses() == [f"10.62.0.{node}" for node in NODES], "the metrics' addresses")
    for node in NODES:
        for words in (f"uses 10.62.0.{node} (eth0) for the group", f"Metrics are at http://10.62.0.{node}:"):
            run.wait_for(lambda words=words: words in logged(run), words)
    assert "10.61." not in logged(run)

    def coordinator():
        return int(run.coordinating_node()[1])

    def others():
        return [node for node in NODES if node != coordinator()]

    def reports(since):
        """By time and not by count, since a report of an earlier cut may be published late."""
        return [event["message"] for event in run.events("unreachable") if event["time"] > since]

    # Both sides of each cut still reach the run's folder, so either could try to go on.
    for pick in (coordinator, lambda: others()[0]):
        victim, cut_at = pick(), time.time()
        ip(lan, f"link set port{victim} nomaster")
        run.wait_for_workers(2)
        run.wait_for(
            lambda node=victim, at=cut_at: any(report.startswith(f"n{node} ") for report in reports(at)),
            "its report",
        )
        ip(lan, f"link set port{victim} master switch")
        assert run.wait_for_workers(3) == everyone

    one, other = others()
    cut_at = time.time()
    for here, there in ((one, other), (other, one)):
        ip(f"{lan}-{here}", f"route add blackhole 10.62.0.{there}")
    run.wait_for_workers(2)
    (report, *_) = run.wait_for(lambda: reports(cut_at), "a report of the pair")
    assert f"n{one} " in report and f"n{other} " in report
    for here, there in ((one, other), (other, one)):
        ip(f"{lan}-{here}", f"route del blackhole 10.62.0.{there}")
    assert run.wait_for_workers(3) == everyone

    run.release()
    assert [agent.wait(180) for agent in scheduler.agents] == [0, 0, 0]
    assert not run.folder.latest_submission().failures() and not run.events("restored")
    assert [row["step"] for row in run.history()] == list(range(5, 81, 5))
    assert any(entry.key.endswith(".call") for entry in run.folder.storage.list("leases")) == metered
    run.assert_ended_as_if_undisturbed()


def test_overrides_decide_the_address(monkeypatch):
    monkeypatch.delenv("LAUNCHER_ADDRESS", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert own_addresses() == ("127.0.0.1",)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(ConfigError, match=r"'absent0', but .* has only: lo"):
        own_addresses()
    monkeypatch.setenv("LAUNCHER_ADDRESS", "127.0.0.7")
    assert own_addresses() == ("127.0.0.7",)
