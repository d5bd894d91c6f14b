"""Save-to-commit, restore and peak memory, against MinIO on loopback."""

import io
import os
import resource
import time
import uuid

import boto3
import psutil
import torch
import torch.distributed as dist

from benchmarks.harness import on_workers, report
from tests.support.object_stores import MinIO
from trainer.checkpoint.restore import read_state
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.upload import Destination
from trainer.config.model import Checkpoint
from trainer.distributed.group import Group
from trainer.process.status import WorkerStatus
from trainer.run.catalog import Catalog, Manifest
from trainer.run.folder import RunFolder
from trainer.run.journal import EventLog
from trainer.storage import open_storage
from trainer.storage.publisher import Publisher

ROUNDS = 5


def make_state(mebibytes):
    return {f"tensor{index}": torch.rand(2**20) for index in range(mebibytes // 4)}


def join_group():
    dist.init_process_group("gloo")
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    return Group(rank=dist.get_rank(), size=dist.get_world_size(), generation=1, backend=backend)


def timed(action):
    dist.barrier()
    started = time.perf_counter()
    result = action()
    return time.perf_counter() - started, result


def ours(url, mebibytes, rounds):
    group, state, run = join_group(), make_state(mebibytes), RunFolder(open_storage(url))
    catalog, before = Catalog(run.storage), psutil.Process().memory_info().rss
    destination = Destination(run, catalog, EventLog(Publisher(run.storage)), 1, WorkerStatus().counters)
    saver = Saver(destination, Checkpoint(), before_commit=lambda: None)
    facts = {
        "generation": 1,
        "serial": 0,
        "time": 0,
        "permanent": False,
        "best": {},
        "validation": {},
        "identity": {},
    }
    commits = []
    for step in range(1 + rounds):
        dist.barrier()
        started = time.perf_counter()
        saver.save(group, state, Manifest(step=step, objects=(), **facts), (step, 0))
        while saver.in_flight:
            time.sleep(0.01)
            saver.observe(bool(group.sum([saver.busy])[0]))
        commits.append(time.perf_counter() - started)
    extra = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    state.clear()
    manifest = catalog.newest()
    restores = [timed(lambda: read_state(catalog, manifest, group))[0] for _ in range(rounds)]
    return {
        ("save to commit, with pruning", "s"): commits[1:],
        ("restore", "s"): restores,
        ("peak memory beyond the state, while saving", "MiB"): [extra / 2**20],
    }


def torch_and_boto3(bucket):
    join_group()
    state, client = make_state(512), boto3.client("s3")

    def save():
        torch.save(state, buffer := io.BytesIO())
        buffer.seek(0)
        client.upload_fileobj(buffer, bucket, "state.pt")

    def load():
        client.download_fileobj(bucket, "state.pt", buffer := io.BytesIO())
        buffer.seek(0)
        return torch.load(buffer)

    return {(step.__name__, "s"): [timed(step)[0] for _ in range(ROUNDS)] for step in (save, load)}


def show(label, workers, function, *arguments):
    """Each figure is the slowest worker's."""
    results = on_workers(workers, function, *arguments)
    label = f"{label}, {workers} worker{'s' * (workers > 1)}"
    worst = {
        key: [max(each) for each in zip(*(result[key] for result in results), strict=True)]
        for key in results[0]
    }
    for (name, unit), values in worst.items():
        report(f"{label}: {name}", values, unit)


def main():
    with MinIO() as server:
        bucket = server.new_bucket()
        os.environ.update(bucket.environment())
        for workers in (1, 2):
            show("ours, 512 MiB", workers, ours, f"{bucket.url}/{uuid.uuid4()}", 512, ROUNDS)
        show("torch and boto3, 512 MiB", 1, torch_and_boto3, bucket.name)
        show("ours, 5120 MiB", 1, ours, f"{bucket.url}/{uuid.uuid4()}", 5120, 2)
