"""Reads a run's endpoints as Prometheus would. Only those that the run itself has noted in its folder."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from trainer.metrics.endpoint import open_endpoints

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url):
    with _DIRECT.open(url, timeout=60) as answer:
        return answer.read().decode()


def endpoints_of(run):
    submission = run.folder.latest_submission()
    return {endpoint.node: endpoint for endpoint in open_endpoints(submission)} if submission else {}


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
