"""A tiny task with dropout and BatchNorm, slow enough to be interrupted on any scheduler."""

import hashlib
import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from trainer import Task


class Paced(Task):
    def __init__(self, pause: float = 0.0, fail_at: int | None = None):
        self.pause, self.fail_at = pause, fail_at
        self.model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 1))
        inputs = torch.randn(200, 6)
        self.train_data = self.val_data = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
        # A digest, since the secret itself would be masked.
        digest = hashlib.sha256(os.environ.get("SERVICE_TOKEN", "").encode()).hexdigest()
        print(f"Built with greeting <{os.environ.get('GREETING')}> and token {digest}")

    def loss(self, batch, source):
        inputs, targets = batch
        return nn.functional.mse_loss(self.model(inputs), targets)

    def after_step(self, step):
        if step == self.fail_at:
            raise RuntimeError(f"broken on purpose at step {step}")
        if not Path("hurry").exists():
            time.sleep(self.pause)
