"""From a node's SIGKILL to the next step, and for us also a join and a silent node."""

import itertools
import signal
import sys
import time

from benchmarks.clusters import Ours, Torchft, contenders
from benchmarks.harness import report

BUSY_PROCESSES = 32


def longest_gap(cluster, since):
    """The steps before and after the longest pause since that time."""
    pairs = (pair for pair in itertools.pairwise(cluster.steps()) if pair[1][0] > since)
    return max(pairs, key=lambda pair: pair[1][0] - pair[0][0])


def lose_node(cluster, index, number=signal.SIGKILL, settled_after=10, workers_lost=1):
    """Seconds until the next step, and completed steps lost."""
    cluster.wait_for_size(cluster.nodes, settled_after)
    struck = time.time()
    cluster.hit(index, number)
    cluster.wait_for_size(cluster.nodes - workers_lost, steps=3)
    # The first step of the smaller group, unless the victim died between its step and its note of it.
    steps = cluster.steps()
    smaller = next(i for i, (when, _, size) in enumerate(steps) if when > struck and size < cluster.nodes)
    before, after = max(itertools.pairwise(steps[smaller - 1 : smaller + 2]), key=lambda p: p[1][0] - p[0][0])
    return after[0] - struck, before[1] + 1 - after[1]


def bring_back(cluster, index):
    """The others' pause, with the one step that ends it."""
    started = time.time()
    cluster.replace(index)
    cluster.wait_for_size(cluster.nodes)
    before, after = longest_gap(cluster, started)
    return after[0] - before[0]


def silent_nodes(cluster):
    """Each falls silent once, since one that has come back is given the whole timeout the next time."""
    left, seconds = {f"node{index}": index for index in range(cluster.nodes)}, {True: [], False: []}
    while left:
        cluster.wait_for_size(cluster.nodes)
        is_coordinator = (name := cluster.coordinator()) in left
        index = left.pop(name if is_coordinator else min(left))
        seconds[is_coordinator].append(lose_node(cluster, index, signal.SIGSTOP)[0])
        cluster.hit(index, signal.SIGCONT)
    for role, some in zip(("coordinator", "node"), seconds.values(), strict=True):
        if some:
            report(f"a silent {role} to the next step", some, "s")


def false_alarms():
    """With far more busy processes than cores."""
    with Ours(6) as cluster:
        cluster.wait_for_size(cluster.nodes)
        for _ in range(BUSY_PROCESSES):
            cluster.spawn(sys.executable, "-c", "while True: pass")
        before = cluster.run.latest_generation()
        time.sleep(60)
        report("regroups in a minute under load", [cluster.run.latest_generation() - before], "")


def main():
    for name, (kind, tuned) in contenders().items():
        # Engines that restart every worker get fewer, or two cores would be slow to import torch for all.
        nodes = 6 if kind in (Ours, Torchft) else 3
        victims = range(nodes) if kind is Ours else range(1, min(4, nodes))
        losses, joins = [], []
        with kind(nodes, tuned=tuned) as cluster:
            for index in victims:
                losses.append(lose_node(cluster, index))
                if kind is Ours or index != victims[-1]:
                    joins.append(bring_back(cluster, index))
            report(f"{name}: SIGKILL to the next step, {nodes} nodes", [pause for pause, _ in losses], "s")
            report(f"{name}: completed steps lost", [lost for _, lost in losses], "steps")
            if kind is Ours:
                report(f"{name}: pause for a join", joins, "s")
                silent_nodes(cluster)
        if kind is Ours:
            false_alarms()
