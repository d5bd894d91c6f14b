"""What metrics cost a worker, in CPU time."""

import contextlib
import tempfile
import time
import timeit
from unittest import mock

import torch
from torch import nn
from torch.utils.data import TensorDataset

from trainer import Task, fit
from trainer.reporting.metrics.readings import Readings
from trainer.reporting.timing.meter import Meter


class Tiny(Task):
    def __init__(self):
        self.model = nn.Linear(4, 1)
        self.train_data = TensorDataset(torch.randn(64, 4))

    def loss(self, batch, source):
        return self.model(batch[0]).square().mean()


def microseconds(action) -> float:
    return min(timeit.repeat(action, timer=time.thread_time, number=2000, repeat=7)) / 2000 * 1e6


def main() -> None:
    # The calls of a real run are caught, and then repeated.
    with (
        tempfile.TemporaryDirectory() as storage,
        contextlib.redirect_stdout(None),
        mock.patch.object(Meter, "stepped", autospec=True, side_effect=Meter.stepped) as stepped,
        mock.patch.object(Readings, "start", autospec=True, side_effect=Readings.start) as started,
    ):
        train = {"duration": "300 steps", "batch_size": 8}
        fit(Tiny, name="cost", storage=storage, train=train, metrics={"port": 0})
    (meter, result), (readings,) = stepped.call_args.args, started.call_args.args
    print(f"per step:    {microseconds(lambda: meter.stepped(result)):.1f} µs")
    print(f"per reading: {microseconds(lambda: readings._counters.show(readings._take())):.0f} µs")
