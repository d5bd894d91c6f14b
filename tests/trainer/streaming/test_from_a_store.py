"""Streams from MinIO, behind a proxy that counts the bytes and injects the faults."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.corpora import as_lines, documents, size_of, upload, write_corpus
from tests.support.fault_proxy import Fault
from tests.support.groups import as_own_node, fit_on
from tests.support.runs import PROBE, assert_same_bits, wait_until
from tests.support.tasks.streamed import Lengths, NextWord
from trainer import Shards
from trainer.errors import ConfigError

pytestmark = pytest.mark.services

OWN_CACHE = "\nos.environ['NODE'] = str(os.getpid())\n"
"""Local nodes would share one. A node that replaces another so starts with none, as on a new machine."""


def fetched(proxy, part):
    return sum(size for path, size in proxy.downloaded.items() if part in path)


def as_job(run, task, code="", **args):
    (run.path.parent / "streamed.py").write_text(PROBE.with_name("streamed.py").read_text() + code)
    run.change(task=f"streamed.py:{task}", args=args)
    return run


RECIPE = """
from trainer.recipes.language.task import LanguageModel

class Pretraining(Noting, LanguageModel):
    def __init__(self, files, model, notes=None):
        super().__init__(model, files, pretrained=False, length=256)
        self.notes = notes
"""


@pytest.mark.long
@pytest.mark.parametrize("task", ["NextWord", "Pretraining"])
def test_a_kill_and_two_resizes_with_a_small_cache_end_as_one_worker_on_local_files(
    make_run, proxied_bucket, fault_proxy, tmp_path, places, task
):
    folder = write_corpus(tmp_path / "corpus", [1400] * 8, "jsonl.zst", words=450)
    train, args, code = {"duration": "1 epoch", "batch_size": 64, "micro_batch_size": 8}, {}, OWN_CACHE
    if task == "Pretraining":
        from tests.support.language_models import write_language_model

        args, code = {"model": write_language_model(tmp_path / "model")}, code + RECIPE
        train["duration"] = "150 steps"
    cache_size = size_of(folder) // 10
    run = make_run(held=True, train=train, storage=f"{proxied_bucket.url}/runs", resources={"nodes": "2-3"})
    run.change(streaming={"cache_size": cache_size, "cache_dir": f"{tmp_path}/caches/$NODE"})
    run.change(recovery={"heartbeat_timeout": "30s"})
    as_job(run, task, code, files=upload(folder, proxied_bucket), **args).start()
    run.wait_for_workers(3)
    run.train(20)
    dead = run.kill_node("node1")
    run.wait_for_workers(3, without=dead)
    for nodes in (2, 3):
        run.train(20)
        run.launcher("scale", nodes)
        run.wait_for_workers(nodes)
    run.finish()

    caches = [size_of(one) for one in (tmp_path / "caches").iterdir()]
    assert len(caches) >= 5 and cache_size / 2 < max(caches) <= cache_size
    assert run.steps_lost() == 0
    if task == "NextWord":
        stored = sum(size for path, size in fault_proxy.uploaded.items() if path.endswith(".bin"))
        print(f"Fetched {fetched(fault_proxy, '.bin') / stored:.3f} times the tokens")
        assert stored <= fetched(fault_proxy, ".bin") <= 1.4 * stored
        calm = make_run(train=train, streaming=places)
        calm.fit_task(NextWord, files=str(folder))
    else:
        (
            calm := as_job(make_run(train=train, streaming=places), task, code, files=str(folder), **args)
        ).submit()
    assert_same_bits(run.state(), calm.state())


@pytest.fixture
def indexed(proxied_bucket, fault_proxy, tmp_path):
    """A corpus in the bucket that an earlier run has indexed. Returns its folder and its URL."""

    def indexed(counts, kind="jsonl", words=150):
        folder = write_corpus(tmp_path / "corpus", counts, kind, words)
        url = upload(folder, proxied_bucket)
        assert len(Shards(url)) == sum(counts)
        fault_proxy.downloaded.clear()
        return folder, url

    return indexed


@pytest.mark.parametrize(
    ("kind", "nodes"),
    [
        ("jsonl", 3),
        *(pytest.param(kind, 7, marks=pytest.mark.long) for kind in ("jsonl", "tar", "parquet", "jsonl.zst")),
    ],
)
def test_all_nodes_together_fetch_an_epoch_about_once(streaming_run, indexed, fault_proxy, kind, nodes):
    folder, url = indexed({"jsonl.zst": [20] * 400, "parquet": [1000] * 24}.get(kind, [500] * 8), kind)
    run = streaming_run(train={"duration": "1 epoch", "batch_size": 64, "micro_batch_size": 4})
    assert fit_on(nodes, Lengths, run.spec | {"args": {"files": url}}, as_own_node) == [0] * nodes
    print(f"Fetched {(ratio := fetched(fault_proxy, '/corpus/') / size_of(folder)):.3f} times the data")
    assert 0.95 < ratio <= 1.15


def test_a_late_resume_on_a_new_machine_fetches_nothing_that_it_has_passed(
    streaming_run, indexed, fault_proxy, tmp_path
):
    _, url = indexed([8] * 100, "jsonl.gz")
    run = streaming_run(steps=70)
    run.fit_task(Lengths, files=url)
    shutil.rmtree(tmp_path / "caches")
    fault_proxy.downloaded.clear()
    run.change(train={"duration": "80 steps"})
    run.fit_task(Lengths, files=url, notes=str(run.notes))

    needed = {f"{int(number) // 8:04}.jsonl.gz" for row in run.noted("samples") for number in row.split()[2:]}
    assert {path.rpartition("/")[2] for path in fault_proxy.downloaded if "/corpus/" in path} == needed
    assert len(needed) < 90


def test_a_store_that_refuses_and_breaks_off_only_delays_training(streaming_run, indexed, fault_proxy):
    folder, url = indexed([100] * 3)
    run = streaming_run(recovery={"hang_timeout": "3s"})
    fault_proxy.inject(Fault.SLOW_DOWN, path="/corpus/")
    as_job(run, "Lengths", files=url).start()
    run.wait_for(lambda: "Training waits for its data" in run.output(), "the store's own retries to end")
    for fault in (Fault.RESET, Fault.TRUNCATE):
        fault_proxy.inject(fault, path="/corpus/", times=8)
    fault_proxy.clear(Fault.SLOW_DOWN)
    run.finish()

    assert min(fault_proxy.fired[fault] for fault in (Fault.SLOW_DOWN, Fault.RESET, Fault.TRUNCATE)) > 0
    assert len(run.events("group")) == 1
    (calm := streaming_run()).fit_task(Lengths, files=str(folder))
    assert_same_bits(run.state(), calm.state())


@pytest.mark.long
@pytest.mark.parametrize("loader_workers", [0, 1])
def test_an_absent_store_is_outlasted_and_a_stop_meanwhile_saves(
    streaming_run, own_minio, monkeypatch, tmp_path, loader_workers
):
    folder = write_corpus(tmp_path / "corpus", [3000], words=400)
    url = upload(folder, own_minio.new_bucket().use(monkeypatch))
    run = streaming_run(held=True, steps=280, resources={"workers": 2}, streaming={"cache_size": "1M"})
    run.change(recovery={"hang_timeout": "2s", "grace_period": "20s"})
    as_job(run, "Lengths", files=url).change(train={"loader_workers": loader_workers})

    def lose_the_store():
        run.train(10)
        own_minio.stop()
        notes = run.output().count("Training waits for its data")
        run.allow(run.last_step() + 100)
        run.wait_for(lambda: run.output().count("Training waits for its data") > notes, "training to wait")

    run.start()
    lose_the_store()
    run.process.send_signal(signal.SIGTERM)
    run.process.wait()
    assert run.status().state in ("preempted", "cancelled") and run.checkpoint_steps()[-1] == run.last_step()
    own_minio.start()
    run.start()
    lose_the_store()
    own_minio.start()
    run.finish()

    assert len(run.events("group")) == 2
    (calm := streaming_run(steps=280)).fit_task(Lengths, files=str(folder))
    assert_same_bits(run.state(), calm.state())


def test_an_object_that_changes_under_a_run_ends_it_by_name(
    streaming_run, indexed, proxied_bucket, fault_proxy
):
    _, url = indexed([100] * 3)
    fault_proxy.inject(Fault.HOLD, method="GET", path="/corpus/0001")
    with ThreadPoolExecutor(1) as pool:

        def rewrite():
            wait_until(lambda: fault_proxy.fired[Fault.HOLD], "the run to ask for the object")
            body = as_lines(documents(100, first=500, words=150))
            proxied_bucket.server.client().put_object(
                Bucket=proxied_bucket.name, Key="corpus/0001.jsonl", Body=body
            )
            fault_proxy.clear()

        pool.submit(rewrite)
        with pytest.raises(ConfigError, match=f"{url}/0001.jsonl has changed"):
            streaming_run().fit_task(Lengths, files=url)
