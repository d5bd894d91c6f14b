"""The smallest task whose every step shows in its state, and the plain loop that it is compared with."""

import functools

import torch
from torch.utils.data import TensorDataset

from trainer import Source, Task

STEPS, BATCH, RATE, MOMENTUM = 8, 4, 0.25, 0.5


def samples():
    """Small whole numbers, with which every sum is exact in any order."""
    return torch.arange(STEPS * BATCH * 2, dtype=torch.float64).view(-1, 2) % 7


class Drift(Task):
    def __init__(self):
        self.model = torch.nn.ParameterList([torch.zeros(2, dtype=torch.float64)])
        self.model.register_parameter("frozen", torch.nn.Parameter(torch.ones(2), requires_grad=False))
        self.train_data = Source(TensorDataset(samples()), shuffle=False)
        self.val_data = TensorDataset(samples()[:2])

    def loss(self, batch, source):
        return (self.model[0] - self.model.frozen * batch[0]).square().mean()

    def make_optimizer(self):
        return torch.optim.SGD([self.model[0]], RATE, MOMENTUM)


@functools.cache
def weights_by_step():
    task = Drift()
    optimizer, weights = task.make_optimizer(), [task.model[0].tolist()]
    for batch in samples().split(BATCH):
        task.loss([batch], "default").backward()
        optimizer.step()
        optimizer.zero_grad()
        weights.append(task.model[0].tolist())
    return weights
