import contextlib
import socket
import sys
import time

import psutil
import pytest

from tests.support.runs import wait_until
from tests.support.scraping import Scrape, endless_run, endpoints_of, gated, scrape
from tests.support.written_runs import new_submission
from trainer.reporting.metrics.collector import NodeCollector
from trainer.reporting.metrics.endpoint import open_endpoints, serving
from trainer.run.records import Ledger, Progress
from trainer.storage.publisher import Publisher


@contextlib.contextmanager
def served(submission):
    """Gives the lines that the endpoint logged."""
    lines = []
    with (
        contextlib.closing(Publisher(submission.run.storage)) as publisher,
        serving(NodeCollector("run", "node", 0), submission, publisher, "127.0.0.1", lines.append),
    ):
        publisher.flush()
        yield lines


def test_a_node_whose_port_is_taken_serves_on_another_and_only_on_loopback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        taken = squatter.getsockname()[1]
        submission = new_submission(tmp_path, metrics={"port": taken})
        with served(submission) as lines:
            (endpoint,) = open_endpoints(submission)
            assert Scrape(endpoint).value("samples_total", run="run", node="node") == 0
            sockets = psutil.Process().net_connections()
            assert {one.laddr.ip for one in sockets if one.laddr.port == endpoint.port} == {"127.0.0.1"}
    assert lines == [f"Metrics are at http://127.0.0.1:{endpoint.port}/metrics, since port {taken} is taken"]
    assert open_endpoints(submission) == []


def test_an_address_that_cannot_be_listened_on_costs_only_the_metrics(tmp_path):
    submission = new_submission(tmp_path, metrics={"port": 0, "address": "::not an address"})
    with served(submission) as lines:
        assert open_endpoints(submission) == []
    assert "metrics.address" in lines[0]


def test_the_first_scrape_of_a_resumed_run_has_its_earlier_counts(tmp_path):
    progress = Progress(step=50, ledger=Ledger(steps_redone=9))
    new_submission(tmp_path).storage.write("progress.json", progress.encode())
    submission = new_submission(tmp_path, metrics={"port": 0})
    with served(submission):
        assert Scrape(*open_endpoints(submission)).value("run_redone_steps_total") == 9


def test_the_endpoint_and_the_ledger_outlast_the_only_worker(make_run):
    run = endless_run(make_run, checkpoint={"every": "1000000 steps"})
    began = time.time()
    run.start()
    run.wait_for_step(5)
    with gated(run):
        done, (worker,) = run.last_step(), run.workers_of("node0")
        endpoint = run.wait_for(lambda: endpoints_of(run).get("node0"), "the endpoint")
        run.wait_for(lambda: run.status().step == done, "the progress in the folder")
        worker.kill()
        # Every one of these scrapes must be answered.
        run.wait_for(lambda: Scrape(endpoint).value("run_recoveries_total", cause="restart"), "the restart")
        metrics = Scrape(endpoint)
    assert metrics.value("crashes_total", kind="signal") == 1
    assert metrics.value("run_redone_steps_total") == metrics.value("steps_total") == done
    assert (metrics.value("samples_total"), metrics.value("units_total")) == (12 * done, 36 * done)
    assert metrics.value("run_goodput_ratio") == metrics.value("run_samples") == 0

    run.wait_for_step(done + 1)
    run.launcher("cancel")
    ledger = run.status().ledger
    assert (ledger.steps_redone, ledger.recoveries) == (done, {"restart": 1})
    assert min(ledger.seconds["redone"], ledger.kept_seconds) >= 0.02 * done
    assert sum(ledger.seconds.values()) <= time.time() - began


def test_a_resume_goes_on_with_the_ledger_of_its_checkpoint(make_run):
    run = make_run(steps=10, metrics={"port": 0})
    before = run.fit().progress.ledger
    run.change(train={"duration": "11 steps"})
    after = run.fit().progress.ledger
    assert (after.step, after.steps_redone, after.recoveries) == (11, 0, {})
    assert after.kept_seconds > before.kept_seconds > 0
    assert after.seconds["redone"] == pytest.approx(0)
    assert after.seconds["validation"] > before.seconds["validation"] > 0


@pytest.mark.services
def test_under_torchrun_one_endpoint_has_all_the_workers_of_the_node(make_run):
    run = endless_run(make_run)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run.spawn([*torchrun, "--nproc-per-node=2", "-m", "trainer", str(run.path)])
    run.wait_for_step(3)
    host = socket.gethostname()
    with gated(run):

        def settled():
            steps = scrape(run, host).by("worker", "worker_steps_total")
            return steps == {f"{host}/0": run.last_step(), f"{host}/1": run.last_step()}

        run.wait_for(settled, "both workers' counts")
        wait_until(lambda: scrape(run, host).value("samples_total") == 12 * run.last_step(), "the samples")
    assert [endpoint.address for endpoint in endpoints_of(run).values()] == ["127.0.0.1"]
