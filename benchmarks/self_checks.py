"""What the checks that are on by default cost two workers, with a tiny state and with 768 MiB."""

import functools
import statistics
import time

import torch
from torch import nn

from benchmarks import workloads
from benchmarks.harness import on_workers, report, scratch
from benchmarks.tasks import Timed
from benchmarks.workloads import LARGE_WIDTH, tiny_data, tiny_model
from trainer.checks.nodes import NodeCheck
from trainer.config.model import Checkpoint
from trainer.devices.check import check_health
from trainer.loop.balancer import SECONDS_PER_REVIEW, STEPS_PER_REVIEW, Balancer
from trainer.loop.sync import Synchronizer
from trainer.loop.trainer import FIRST_CHECKS, Trainer

HOUR = 3600


def large_model():
    return nn.Sequential(nn.Linear(64, LARGE_WIDTH), *workloads.large_model())


def timed(function, seconds):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        started = time.perf_counter()
        result = function(*arguments, **options)
        seconds.append(time.perf_counter() - started)
        return result

    return wrapper


def measure(storage, model, steps):
    start, replicas, reviews, step_times = [], [], [], []
    timed(check_health, start)(torch.device("cpu"))
    NodeCheck.__init__ = timed(NodeCheck.__init__, start)
    Synchronizer.verified_state = timed(Synchronizer.verified_state, replicas)
    Balancer.review = timed(Balancer.review, reviews)
    Trainer._step = timed(Trainer._step, step_times)
    torch.manual_seed(0)
    Timed(model(), tiny_data(4096)).train(storage, duration=f"{steps} steps", batch_size=32, bitwise=True)
    return sum(start), replicas, reviews, statistics.median(step_times)


def main():
    for name, model, steps in (("tiny", tiny_model, 4000), ("768 MiB", large_model, 21)):
        with scratch() as storage:
            start, replicas, reviews, step = on_workers(2, measure, storage, model, steps)[0]
        report(f"{name}: health check and fingerprint", [start], "s")
        comparison = report(f"{name}: comparing replicas", replicas, "s")
        review = report(f"{name}: a review of speeds", reviews, "s")
        comparisons = len(FIRST_CHECKS) + HOUR / Checkpoint().every.amount
        period = max(SECONDS_PER_REVIEW, STEPS_PER_REVIEW * step)
        report(f"{name}: between reviews", [period], "s")
        seconds = start + comparisons * comparison + HOUR / period * review
        report(f"{name}: all of them, in an hour's run", [100 * seconds / HOUR], "%")
