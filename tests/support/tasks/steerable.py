"""A task that a test can stop between two steps, or slow down in one worker, through files in `notes`."""

import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from trainer import Task


class Steerable(Task):
    """While `gate` exists no step completes, and `at-gate` says so. `slow-<process id>` makes a straggler."""

    def __init__(self, notes, **_):
        self.notes = Path(notes)
        self.model = nn.Linear(4, 1)
        inputs = torch.randn(120, 4)
        self.train_data = self.val_data = TensorDataset(inputs, inputs.sum(1, keepdim=True))

    def count(self, batch, source):
        return 3 * len(batch[0])

    def loss(self, batch, source):
        while (self.notes / "gate").exists():
            (self.notes / "at-gate").touch()
            time.sleep(0.02)
        if (self.notes / f"slow-{os.getpid()}").exists():
            time.sleep(0.1)
        return self.evaluate(batch, source)

    def evaluate(self, batch, source):
        return nn.functional.mse_loss(self.model(batch[0]), batch[1])

    def after_step(self, step):
        with (self.notes / "steps").open("a") as file:
            file.write(f"{step} {os.getpid()} {time.time()}\n")
        time.sleep(0.02)
