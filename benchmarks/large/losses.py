"""A lost node, and the goodput when one is killed and replaced every minute."""

import itertools
import statistics
import time

from benchmarks.clusters import Ours, contenders
from benchmarks.goodput import NODES, steps_under_kills
from benchmarks.harness import report
from benchmarks.recovery import lose_node
from benchmarks.workloads import LARGE_LAYERS, PACED_MICRO_BATCH

PERIOD_SECONDS, KILLS, PAUSE_SECONDS = 60, 3, 1.0


def goodput(steps):
    """Each step counts as long as the median one of as many workers. A newcomer's first is without it."""
    gaps = [(b[0] - a[0], min(a[2], b[2])) for a, b in itertools.pairwise(steps[:-1])]
    usual = {size: statistics.median(gap for gap, n in gaps if n == size) for _, size in gaps}
    return sum(usual[size] for _, size in gaps) / sum(gap for gap, _ in gaps)


def pause_beyond_a_step(cluster, victim):
    seconds, _ = lose_node(cluster, victim, settled_after=2)
    (before, *_), (after, *_) = cluster.steps()[-3:-1]
    cluster.replace(victim)
    return seconds - (after - before)


def losses():
    batch = {"batch_size": 2 * PACED_MICRO_BATCH, "micro_batch_size": PACED_MICRO_BATCH}
    with Ours(NODES, layers=LARGE_LAYERS, pause=0, spec={"train": batch}) as cluster:
        pauses = [pause_beyond_a_step(cluster, victim % NODES) for victim in range(5)]
    report("SIGKILL to the next step, less that step's own time", pauses, "s")


def main():
    losses()
    for name, (kind, tuned) in contenders().items():
        if name in ("elastic-launcher", "torchft, tuned"):
            with kind(NODES, tuned=tuned, layers=LARGE_LAYERS, pause=PAUSE_SECONDS) as cluster:
                cluster.wait_for_size(NODES, steps=3)
                steps = steps_under_kills(cluster, started := time.time(), PERIOD_SECONDS, KILLS)
            first = sum(when < started for when, _, _ in steps) - 1
            report(f"{name}: goodput over {KILLS} minutes", [goodput(steps[first:])], "%", 100)
