"""A small task of which some workers have another version. It imports nothing from the tests."""

import os
import time

import numpy as np
import psutil
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from trainer import Source, Task


def own_node():
    """Its agent's name for it, or else one made from its rank."""
    for parent in psutil.Process().parents()[:2]:
        if "--name" in (words := parent.cmdline()):
            return words[words.index("--name") + 1]
    return f"node{os.environ.get('RANK', 0)}"


class Rows:
    def __init__(self, task):
        self.has = task.has
        self.inputs = torch.randn(3000, 4, generator=torch.Generator().manual_seed(1))
        self.labels = self.inputs.argmax(1)
        if self.has("other labels"):
            self.labels[::3] = 0
        if self.has("other rounding"):
            self.inputs *= 1 + 1e-6

    def __len__(self):
        return len(self.labels) - self.has("a sample less")

    def __getitem__(self, index):
        if self.has("stale mount"):
            raise OSError("Stale file handle")
        if index == 2003 and self.has("poisoned sample"):
            raise OSError("image file is truncated")
        if index == 2003 and self.has("deadly sample"):
            os.abort()
        inputs = self.inputs[index]
        if self.has("unseeded data"):
            inputs = inputs + np.random.default_rng().normal()
        if index == 125 and self.has("outlier"):
            inputs = inputs * 1e25
        return inputs, self.labels[index], f"/scratch/{os.getpid()}/{index}.png"


class Ailing(Task):
    """`ailment` is what the `nodes` have, or all. With ten samples a step, number 2003 is in step 201."""

    def __init__(self, ailment=None, nodes=None, notes=None):
        self.ailment = ailment if nodes is None or own_node() in nodes else None
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.model.norm = nn.BatchNorm1d(4)
        self.model.register_buffer("mask", torch.full((2,), -torch.inf))
        self.model.register_buffer("table", torch.ones(3) + self.has("other table"), persistent=False)
        self.teacher = nn.Linear(4, 4).requires_grad_(False)
        self.helpers = [nn.BatchNorm1d(4).requires_grad_(False)]
        if self.has("other teacher"):
            self.teacher.weight.mul_(2)
        if self.has("other statistics"):
            self.helpers[0].running_mean += 1
        if self.has("unseeded weights"):
            self.model[0].bias.data += np.random.default_rng().normal()
        self.train_data = Source(Rows(self), shuffle=False)
        self.seen = 0
        self.model[0].weight.register_hook(self.spoil)

    def has(self, ailment):
        return self.ailment == ailment

    def loss(self, batch, source):
        self.seen += self.has("counts samples")
        if self.has("slow"):
            time.sleep(0.03)
        self.model.norm(batch[0])
        if self.has("helper in a list"):
            self.helpers[0](batch[0])
        outputs = self.model[2](self.model[1](self.model[0](batch[0])))
        return cross_entropy(outputs + self.teacher(batch[0]).tanh(), batch[1])

    def spoil(self, gradient):
        if self.has("wrong gradients") and self.context.step >= 7:
            return gradient * 1.5
        if self.has("one wrong gradient") and self.context.step == 7:
            self.ailment = None
            return gradient * 1.5
        if self.has("last bit of a gradient") and self.context.step == 7:
            gradient = gradient.contiguous().clone()
            gradient.view(torch.int32)[0, 0] ^= 1
            return gradient
        return None

    def after_step(self, step):
        weight = self.model[2].weight.detach()
        if self.has("unseeded noise"):
            # A number for each weight, or two workers' draws would now and then agree within rounding.
            weight += 0.01 * torch.from_numpy(np.random.default_rng().normal(size=weight.shape)).to(weight)
        if step == 12 and self.has("flipped bit"):
            weight.view(torch.int32)[0, 0] ^= 1 << 22
        if step == 12 and self.has("last bit"):
            weight.view(torch.int32)[0, 0] ^= 2

    def state_dict(self):
        return {"seen": self.seen} | (
            {"rng": torch.get_rng_state()} if self.has("saves its generator") else {}
        )

    def load_state_dict(self, state):
        self.seen = state["seen"]
