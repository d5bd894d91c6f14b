"""A warm-up runs on weights that are then replaced, so nothing that came of them may stay."""

import functools

import pytest
import torch
from torch import nn

from trainer import Task
from trainer.config.reading.reader import config_from
from trainer.devices.runtime import Runtime
from trainer.process.status import WorkerStatus
from trainer.training.passes.warm_up import warm_up_passes
from trainer.training.workload import Workload

SHARED = {}


class Tower(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("table", torch.zeros(()), persistent=False)
        self.is_ready = False

    def tabled(self):
        if not self.is_ready:
            self.is_ready = True
            self.table.copy_(self.weight.detach().sum())
        return self.table


class Caching(Task):
    def __init__(self, way):
        self.model, self.way, self.kept, self.is_warm = Tower(), way, None, False
        self.model.norm = nn.BatchNorm1d(2)
        self.train_data = torch.rand(8, 2)

    def total(self):
        return self.model.weight.detach().sum()

    lazy = functools.cached_property(total)
    memoised = functools.cache(total)

    def cached(self):
        match self.way:
            case "attribute" | "number" if self.kept is None:
                self.kept = self.total() if self.way == "attribute" else float(self.total())
            case "global":
                return SHARED.setdefault(id(self), self.total())
            case "property":
                return self.lazy
            case "method":
                return self.memoised()
            case "buffer":
                return self.model.tabled()
        return self.kept or 1

    def loss(self, batch, source):
        self.is_warm = True
        return self.model.norm(self.model(batch)).sum() * self.cached()


def warmed_up(task):
    config = config_from({"name": "run", "task": "a:B", "train": {"duration": "2 steps", "batch_size": 4}})
    workload = Workload(task, config, Runtime(torch.device("cpu"), None, False, 1))
    warm_up_passes(workload, WorkerStatus(), 1, [None], task.loss, None)
    return task


@pytest.mark.parametrize("way", ["attribute", "number", "global", "property", "method", "buffer"])
def test_what_the_task_has_cached_is_computed_again(way):
    task = warmed_up(Caching(way))
    nn.init.constant_(task.model.weight, 5)
    assert task.cached() == 20 and task.model.weight.grad is None


def test_a_mere_flag_stays():
    assert warmed_up(Caching("none")).is_warm
