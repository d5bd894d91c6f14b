"""The share of wall time spent on steps that were kept, while a node is killed and replaced every 15 s."""

import itertools
import statistics
import time

from benchmarks.clusters import contenders
from benchmarks.harness import report

NODES, PERIOD_SECONDS, KILLS = 3, 15, 4


def kept_seconds(steps, start, end):
    """A step is kept unless it is run again later. One that ends a pause counts as long as its successors."""
    total = 0.0
    gaps = [after[0] - before[0] for before, after in itertools.pairwise(steps)]
    last_run = {step: index for index, (_, step, _) in enumerate(steps)}
    for index, (when, step, _) in enumerate(steps[1:], start=1):
        if start < when <= end and last_run[step] == index:
            usual = statistics.median(gaps[index : index + 10] or gaps)
            total += gaps[index - 1] if gaps[index - 1] < 2 * usual else usual
    return total


def steps_under_kills(cluster, started, period, kills):
    for kill in range(kills):
        victim = 1 + kill % (NODES - 1)
        cluster.hit(victim)
        cluster.replace(victim)
        time.sleep(started + (kill + 1) * period - time.time())
    return cluster.steps()


def main():
    for name, (kind, tuned) in contenders().items():
        with kind(NODES, tuned=tuned) as cluster:
            cluster.wait_for_size(NODES)
            steps = steps_under_kills(cluster, started := time.time(), PERIOD_SECONDS, KILLS)
        starts = [started + kill * PERIOD_SECONDS for kill in range(KILLS)]
        shares = [kept_seconds(steps, start, start + PERIOD_SECONDS) / PERIOD_SECONDS for start in starts]
        report(f"{name}: goodput per 15 s", shares, "%", 100)
