"""The workloads as tasks."""

import time

from torch.nn import functional

from benchmarks import workloads
from benchmarks.harness import scratch
from trainer import Task, fit

WARM_UP_STEPS = 5


def per_step(starts):
    """From the times at which steps began, without any contender's set-up and first steps."""
    return (starts[-1] - starts[WARM_UP_STEPS]) / (len(starts) - 1 - WARM_UP_STEPS)


class Timed(Task):
    def __init__(self, model, data, validation=None):
        self.model, self.train_data, self.val_data = model, data, validation
        self.times = []

    def loss(self, batch, source):
        self.times.append(time.perf_counter())
        return functional.cross_entropy(self.model(batch[0]), batch[1])

    def train(self, storage=None, spec=None, **train):
        with scratch() as folder:
            return fit(self, name="bench", storage=str(storage or folder), train=train, **(spec or {}))

    def seconds_per_step(self, storage=None, **train):
        steps = self.train(storage, **train).progress.step
        return per_step(self.times[:: len(self.times) // steps])


class Paced(Task):
    def __init__(self):
        self.model, self.train_data = workloads.paced_model(), range(10**6)

    def loss(self, batch, source):
        return workloads.paced_loss(self.model)

    def after_step(self, step):
        workloads.note_step(step)
