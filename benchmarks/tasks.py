"""The workloads as tasks."""

import time

from torch.nn import functional

from benchmarks import workloads
from benchmarks.harness import scratch
from trainer import Task, fit

WARM_UP_STEPS = 5


class Timed(Task):
    def __init__(self, model, data, validation=None):
        self.model, self.train_data, self.val_data = model, data, validation
        self.started = self.ended = self.steps = 0

    def loss(self, batch, source):
        return functional.cross_entropy(self.model(batch[0]), batch[1])

    def after_step(self, step):
        self.ended, self.steps = time.perf_counter(), step - WARM_UP_STEPS
        if step == WARM_UP_STEPS:
            self.started = self.ended

    def seconds_per_step(self, storage=None, spec=None, **train):
        with scratch() as folder:
            fit(self, name="bench", storage=str(storage or folder), train=train, **(spec or {}))
        return (self.ended - self.started) / self.steps


class Paced(Task):
    def __init__(self):
        self.model, self.train_data = workloads.paced_model(), range(10**6)

    def loss(self, batch, source):
        return workloads.paced_loss(self.model)

    def after_step(self, step):
        workloads.note_step(step)
