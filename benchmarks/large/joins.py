"""What a join costs the workers that are training, beside a bare send of the state's bytes."""

import itertools
import statistics
import time

import torch
import torch.distributed as dist

from benchmarks.clusters import Ours
from benchmarks.harness import on_workers, ratio, report
from benchmarks.large import SIZES
from benchmarks.workloads import PACED_MICRO_BATCH

LATER_STEPS = 5


def bare_send(layers):
    """With gloo, into memory that is in use already."""
    dist.init_process_group("gloo")
    tensors, seconds = [torch.ones(2**22) for _ in range(3 * layers)], []
    for _ in range(5):
        dist.barrier()
        started = time.perf_counter()
        for tensor in tensors:
            dist.recv(tensor, 0) if dist.get_rank() else dist.send(tensor, 1)
        seconds.append(time.perf_counter() - started)
    return seconds


def cost_of_a_join(cluster):
    """How much longer the first two steps with the newcomer take than the later ones, regrouping included."""
    cluster.hit(victim := cluster.nodes - 1)
    cluster.wait_for_size(victim, steps=1)
    cluster.replace(victim)
    cluster.wait_for_size(cluster.nodes, steps=2 + LATER_STEPS)
    steps = cluster.steps()[:-1]
    last_without = max(index for index, (_, _, workers) in enumerate(steps) if workers == victim)
    first, second, *later = (b[0] - a[0] for a, b in itertools.pairwise(steps[last_without:]))
    usual = statistics.median(later)
    return first + second - 2 * usual, usual


def measure(label, send, *, survivors, rounds, spec=None, **options):
    """A step has a micro-batch for each survivor, so that it is the same work before the join and after."""
    batch = {"batch_size": survivors * PACED_MICRO_BATCH, "micro_batch_size": PACED_MICRO_BATCH}
    with Ours(survivors + 1, spec={"train": batch} | (spec or {}), **options) as cluster:
        cluster.wait_for_size(cluster.nodes, steps=1)
        costs, steps = zip(*(cost_of_a_join(cluster) for _ in range(rounds)), strict=True)
    report(f"{label}: a step", steps, "s")
    ratio(f"{label}: a join / a bare send", report(f"{label}: a join", costs, "s") / send)


def main():
    for size, layers in SIZES.items():
        send = report(f"{size}: a bare send", on_workers(2, bare_send, layers)[1], "s")
        pause = layers / 16
        if layers == 16:
            measure(f"{size}, two survivors", send, survivors=2, rounds=5, layers=layers, pause=0)
            measure(f"{size}, two survivors, padded", send, survivors=2, rounds=5, layers=layers, pause=pause)
            slow = {"task": "benchmarks.large.tasks:SlowToStart"}
            measure(
                f"{size}, slow to start", send, survivors=2, rounds=2, layers=layers, pause=pause, spec=slow
            )
        # Three workers of the larger size would need over 24 GiB.
        measure(f"{size}, one survivor", send, survivors=1, rounds=3, layers=layers, pause=0)
