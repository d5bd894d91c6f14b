"""Matches the upper half of a digit with its lower half, by CLIP's loss over the whole batch."""

import torch
from digit_drawing import digits
from torch import nn
from torch.nn.functional import cross_entropy, normalize

from trainer import Source, Task


def tower() -> nn.Sequential:
    return nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Dropout(0.2), nn.Linear(256, 32))


class Contrastive(Task):
    def __init__(self, whole_batch: bool = True):
        self.model = nn.ModuleDict({"upper": tower(), "lower": tower()})
        self.model.log_scale = nn.Parameter(torch.tensor(2.0))
        train, self.val_data = digits()
        self.train_data = Source(train, joint=whole_batch)

    def encode(self, batch, source):
        halves = zip(self.model.items(), batch[0].chunk(2, dim=1), strict=True)
        return {name: normalize(encoder(half).float()) for (name, encoder), half in halves}

    def joint_loss(self, encoded, source):
        logits = self.model.log_scale.exp() * encoded["upper"] @ encoded["lower"].T
        own = torch.arange(len(logits), device=self.device)
        return (cross_entropy(logits, own) + cross_entropy(logits.T, own)) / 2

    def evaluate(self, batch, source):
        return self.encode(batch, source)

    def summarize(self, columns, source):
        similarity = columns["upper"] @ columns["lower"].T
        better = (similarity > similarity.diagonal()[:, None]).sum(1)
        return {f"recall_at_{k}": (better < k).float().mean() for k in (1, 5)}
