"""The table's rows, and the small task that most of them change one thing of."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

from trainer import Source, Task

IDIOMS = {}
RATE = 0.02


def whole_loss(task, batch):
    returned = task.loss(batch, "default")
    return returned["loss"] if isinstance(returned, dict) else returned


@dataclass
class Idiom:
    task: type
    train: dict = field(default_factory=dict)
    validation: dict = field(default_factory=dict)
    tolerance: float = 2e-5
    is_warned_of: bool = False
    draws: bool = False
    """Its data draws at random, so the plain loop gets the batches that the trainer has made."""

    # What the plain loop does where the task leaves it to the spec or the trainer.
    optimizer: Callable = lambda model: torch.optim.AdamW(model.parameters(), RATE, weight_decay=0)
    scheduler: Callable | None = None
    set_modes: Callable = lambda model: None
    loss: Callable = whole_loss


def idiom(name=None, **options):
    def add(task):
        IDIOMS[name or task.__name__] = Idiom(task, **options)
        return task

    return add


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def rows(count, seed=5):
    inputs = torch.randn(count, 4, generator=seeded(seed))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())


def network(outputs=1):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, outputs))


class Small(Task):
    """An epoch is three steps and a short one."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = network()
        self.train_data, self.val_data = Source(rows(58), shuffle=False), rows(23, seed=6)
        self.build()

    def build(self):
        pass


class Fitting(Small):
    def loss(self, batch, source):
        return mse_loss(self.model(batch[0]), batch[1])


def having(base=Fitting, **members):
    return type("Case", (base,), members)


def own(make):
    return having(make_optimizer=lambda self: make(self.model.parameters()))
