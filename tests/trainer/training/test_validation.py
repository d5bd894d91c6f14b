import os
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from tests.support.groups import fit_on
from trainer import Task
from trainer.tensors import shards


class WideColumn(Task):
    """Notes the size of each message that its worker opens."""

    def __init__(self, notes):
        self.model = torch.nn.Linear(1, 1)
        self.train_data = self.val_data = TensorDataset(torch.arange(60.0).view(-1, 1))

        def read(buffer, real=shards.read):
            with Path(notes, f"rank{os.environ['RANK']}").open("a") as file:
                file.write(f"{len(buffer)}\n")
            return real(buffer)

        shards.read = read

    def loss(self, batch, source):
        return self.model(batch[0]).mean()

    def evaluate(self, batch, source):
        return {"wide": batch[0].expand(-1, 2**14)}

    def summarize(self, columns, source):
        return {"in_order": columns["wide"].mean(1).tolist() == list(range(60))}


@pytest.mark.services
def test_a_column_reaches_only_the_worker_that_summarizes_it(make_run):
    run = make_run(steps=2)
    assert fit_on(3, WideColumn, run.spec) == [0] * 3
    largest = [max(map(int, run.noted(f"rank{rank}"))) // 2**20 for rank in range(3)]
    assert (run.status().validation, largest) == ({"in_order": 1}, [1, 0, 0])
