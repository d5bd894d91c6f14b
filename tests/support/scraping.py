"""Reads a run's endpoints as Prometheus would. Only those that the run itself has noted in its folder."""

import contextlib
import shutil
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support.runs import PROBE
from trainer.reporting.metrics.endpoint import open_endpoints

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url):
    with _DIRECT.open(url, timeout=60) as answer:
        return answer.read().decode()


def endpoints_of(run):
    submission = run.folder.latest_submission()
    return {endpoint.node: endpoint for endpoint in open_endpoints(submission)} if submission else {}


def endless_run(make_run, **changes):
    """Of the steerable task, with 12 samples and 36 units in a step."""
    train = {"batch_size": 12, "bitwise": False}
    run = make_run(steps=10**6, task="steerable.py:Steerable", train=train, metrics={"port": 0})
    run.change(**changes)
    shutil.copy(PROBE.with_name("steerable.py"), run.path.parent)
    return run


@contextlib.contextmanager
def gated(run):
    """Keeps an endless run between two steps."""
    (run.notes / "at-gate").unlink(missing_ok=True)
    (run.notes / "gate").touch()
    run.wait_for((run.notes / "at-gate").exists, "a worker at the gate")
    yield
    (run.notes / "gate").unlink()


class Scrape:
    def __init__(self, endpoint):
        self.text = fetch(f"http://{endpoint.target}/metrics")
        self.samples = [s for family in text_string_to_metric_families(self.text) for s in family.samples]

    def select(self, name, **labels):
        return [s for s in self.samples if s.name == f"trainer_{name}" and labels.items() <= s.labels.items()]

    def value(self, name, **labels):
        (sample,) = self.select(name, **labels)
        return sample.value

    def by(self, label, name, **labels):
        return {sample.labels[label]: sample.value for sample in self.select(name, **labels)}


def scrape(run, node):
    return Scrape(run.wait_for(lambda: endpoints_of(run).get(node), f"the endpoint of {node}"))
