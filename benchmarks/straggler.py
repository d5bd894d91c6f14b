"""Four nodes of which one is three times slower, against DistributedDataParallel."""

import contextlib
import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness import on_workers, paired_ratio, report, scratch
from benchmarks.workloads import tiny_data, tiny_model
from trainer import Task, fit

WORKERS, MICRO_BATCHES, SLOWDOWN, SECONDS = 4, 16, 3, 0.05
STEPS, DDP_STEPS, ROUNDS = 300, 50, 3
"""Ours begins with even shares, which count. DDP has one speed throughout."""


def padded_loss(model, inputs, labels):
    """The sleep stands in for a GPU's work, so that four nodes fit on two cores."""
    time.sleep(SECONDS * (SLOWDOWN if os.environ["RANK"] == "1" else 1))
    return torch.nn.functional.cross_entropy(model(inputs), labels)


def ddp(_):
    dist.init_process_group("gloo")
    model, each = DistributedDataParallel(tiny_model()), MICRO_BATCHES // WORKERS
    optimizer, batch, ends = torch.optim.AdamW(model.parameters(), fused=True), tiny_data(8).tensors, []
    for _ in range(DDP_STEPS):
        for index in range(1, each + 1):
            with contextlib.nullcontext() if index == each else model.no_sync():
                padded_loss(model, *batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return ends


class Padded(Task):
    def __init__(self):
        self.model, self.train_data = tiny_model(), tiny_data(8 * MICRO_BATCHES)
        self.ends = []

    def loss(self, batch, source):
        return padded_loss(self.model, *batch)

    def after_step(self, step):
        self.ends.append(time.perf_counter())


def ours(storage):
    torch.manual_seed(0)
    train = {"duration": f"{STEPS} steps", "batch_size": 8 * MICRO_BATCHES, "micro_batch_size": 8}
    fit(task := Padded(), name="bench", storage=str(storage), train=train | {"bitwise": True})
    return task.ends


def main():
    ideal = (WORKERS - 1 + 1 / SLOWDOWN) / SECONDS
    print(f"The ideal is {ideal:.1f} micro-batches/s")
    speeds = {name: [] for name in ("DDP", "ours", "ours, second half")}
    for _ in range(ROUNDS):
        for name, function in (("DDP", ddp), ("ours", ours)):
            with scratch() as storage:
                ends = on_workers(WORKERS, function, storage)[0]
            speeds[name].append(MICRO_BATCHES * (len(ends) - 1) / (ends[-1] - ends[0]))
        speeds["ours, second half"].append(MICRO_BATCHES * (STEPS // 2) / (ends[-1] - ends[-1 - STEPS // 2]))
    for name, values in speeds.items():
        report(name, values, "% of ideal", 100 / ideal)
    paired_ratio("ours / DDP", speeds["ours"], speeds["DDP"])
