"""Tasks that stream their data. They import nothing from the tests, so they also run in a container."""

import json
import os
import time
import zlib
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from trainer import Shards, Source, Task, Tokens


class Noting(Task):
    notes = None

    def after_step(self, step):
        self.note("steps", step, os.getpid(), time.time())

    def note(self, name, *words):
        if self.notes:
            with Path(self.notes, name).open("a") as file:
                file.write(" ".join(map(str, words)) + "\n")


class NextWord(Noting):
    """A language model that tells 16 kinds of word apart."""

    def __init__(self, files, notes=None, length=512):
        self.notes = notes
        self.model = nn.Sequential(nn.Embedding(16, 4), nn.Dropout(0.1), nn.Linear(4, 16))
        self.train_data = Tokens(
            files, length, lambda text: [zlib.crc32(word) % 16 for word in text.encode().split()]
        )

    def loss(self, batch, source):
        return functional.cross_entropy(self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


class Lengths(Noting):
    """Learns a document's length from its number, and notes which ones it has seen."""

    def __init__(self, files, val=None, notes=None):
        self.notes = notes
        self.model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.1), nn.Linear(4, 1))
        named = files if isinstance(files, dict) else {"default": files}
        self.train_data = {name: Source(Shards(pattern, sample_of)) for name, pattern in named.items()}
        self.val_data = val and Shards(val, sample_of)

    def loss(self, batch, source):
        numbers, lengths = batch
        if self.model.training:
            self.note("samples", self.context.step, source, *numbers.tolist())
        return functional.mse_loss(self.model(numbers[:, None].float().sin())[:, 0], lengths / 100)

    def evaluate(self, batch, source):
        return {"loss": self.loss(batch, source), "id": batch[0]}

    def summarize(self, columns, source):
        return {"loss": columns["loss"], "distinct": len(columns["id"].unique()), "seen": len(columns["id"])}


def sample_of(record):
    row = json.loads(record["json"]) if "json" in record else record
    return row["id"], torch.tensor(float(len(row["text"])))
