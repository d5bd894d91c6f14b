"""Time and peak memory of a small job, and of one that is ten times as large in one respect."""

import resource
import shutil
import time

import torch

from benchmarks.harness import on_workers, scratch
from benchmarks.tasks import Timed
from benchmarks.workloads import TINY_BATCH, tiny_data, tiny_model
from launcher.commands.observe import list_runs


class Generated(torch.utils.data.Dataset):
    """Takes no memory of its own, whatever its length."""

    def __init__(self, length):
        self.length, self.sample = length, tiny_data(1)[0]

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample


def train(steps=100, samples=10_000, validation=32, storage=None, **spec):
    task = Timed(tiny_model(), Generated(samples), Generated(validation))
    task.train(storage, spec, duration=f"{steps} steps", batch_size=TINY_BATCH, threads=1)


def checkpoints(count):
    train(steps=count, checkpoint={"permanent_every": "1 step"})


def listed_runs(count):
    with scratch() as storage:
        train(storage=storage)
        for index in range(1, count):
            shutil.copytree(storage / "bench", storage / f"copy-{index}")
        started = time.perf_counter()
        assert len(list_runs(str(storage))) == count
        return time.perf_counter() - started


CASES = {
    "steps": (5_000, lambda size: train(steps=size)),
    "training samples": (1_000_000, lambda size: train(samples=size)),
    "validation samples": (50_000, lambda size: train(validation=size)),
    "permanent checkpoints": (50, checkpoints),
    "listed runs": (100, listed_runs),
}


def measure(name, size):
    started = time.perf_counter()
    seconds = CASES[name][1](size) or time.perf_counter() - started
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    for name, (size, _) in CASES.items():
        (small, small_memory), (large, large_memory) = (
            on_workers(1, measure, name, n)[0] for n in (size, 10 * size)
        )
        label = f"{size:,} -> {10 * size:,} {name}"
        print(
            f"{label:<48}{small:.2f} -> {large:.2f} s, {small_memory:.0f} -> {large_memory:.0f} MiB",
            flush=True,
        )
