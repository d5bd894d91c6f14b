"""Tasks small enough to check by hand."""

import math

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from trainer import Source, Task


def tokens():
    """Samples 2 to 5 have no token that counts, and nor has any of the whole third step of 8."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randint(20, (29, 6), generator=generator)
    targets = torch.randint(20, (29, 6), generator=generator)
    targets[torch.rand(29, 6, generator=generator) < 0.4] = -100
    targets[2:6] = targets[16:24] = -100
    return inputs, targets


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 8), nn.LayerNorm(8), nn.Linear(8, 20))
    model[2].weight = model[0].weight
    return model


class Tokens(Task):
    def __init__(self):
        self.model = tied_model()
        self.train_data = Source(TensorDataset(*tokens()), shuffle=False)
        self.val_data = TensorDataset(*tokens())

    def count(self, batch, source):
        return (batch[1] != -100).sum()

    def loss(self, batch, source):
        return functional.cross_entropy(self.model(batch[0]).flatten(0, 1), batch[1].flatten())


def plain_pytorch(steps):
    """Whole batches in one process, with nothing of the trainer."""
    model, (inputs, targets) = tied_model(), tokens()
    groups = [
        {"params": [model[0].weight], "weight_decay": 0.1},
        {"params": [model[1].weight, model[1].bias, model[2].bias], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.05)
    losses = {}
    for step in range(steps):
        rows = slice(8 * (step % 4), 8 * (step % 4) + 8)
        for group in optimizer.param_groups:
            group["lr"] = 0.05 * (
                (step + 1) / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / 10)) / 2
            )
        if (targets[rows] != -100).any():
            loss = functional.cross_entropy(model(inputs[rows]).flatten(0, 1), targets[rows].flatten())
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses[step + 1] = loss.item()
    return model, losses


class Regression(Task):
    def __init__(self, scale=1.0, samples=32):
        self.model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 1))
        self.scale = scale
        inputs = torch.randn(samples, 2, 4, 4)
        self.train_data = self.val_data = TensorDataset(inputs, inputs.mean((1, 2, 3))[:, None])

    def loss(self, batch, source):
        return self.scale * functional.mse_loss(self.model(batch[0]).float(), batch[1])


class Scripted(Regression):
    """Its score at each step is given."""

    def __init__(self, scores):
        super().__init__()
        self.scores, self.step = scores, 0

    def after_step(self, step):
        self.step = step

    def summarize(self, columns, source):
        return {"score": float(self.scores[self.step]), "loss": columns["loss"]}

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class Deep(Task):
    """Many buckets, one layer that no step uses, and optionally one shared under reentrant checkpointing."""

    def __init__(self, reentrant=False):
        from trainer.distributed import gradients, group

        gradients.BUCKET_BYTES, group.LEAST_BROADCAST = 64, 0
        self.model = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))
        self.reentrant = reentrant
        self.train_data = TensorDataset(torch.randn(24, 4))

    def loss(self, batch, source):
        hidden = self.model[1](batch[0])
        for layer in (self.model[2], self.model[3], self.model[4], self.model[4]):
            hidden = checkpoint(layer, hidden, use_reentrant=True) if self.reentrant else layer(hidden)
        return hidden.square().mean()
