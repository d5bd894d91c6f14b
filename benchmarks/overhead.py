"""The loop's own cost, on a model so small that it shows."""

import logging
import os
import sys
import time
import warnings

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks.harness import PEERS, on_workers, paired_ratio, report
from benchmarks.tasks import Timed, per_step
from benchmarks.workloads import TINY_BATCH, tiny_data, tiny_model

STEPS, ROUNDS = 500, 31


class Samples(torch.utils.data.Dataset):
    """An ordinary dataset, which can be read only sample by sample."""

    def __init__(self, data):
        self.inputs, self.labels = data.tensors

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


def parts(fused):
    model = tiny_model()
    loader = DataLoader(Samples(tiny_data(TINY_BATCH * STEPS)), TINY_BATCH, shuffle=True)
    return model, torch.optim.AdamW(model.parameters(), fused=fused or None), loader


def loop(model, optimizer, loader, backward=torch.Tensor.backward):
    starts = []
    for inputs, labels in loader:
        starts.append(time.perf_counter())
        backward(cross_entropy(model(inputs), labels))
        optimizer.step()
        optimizer.zero_grad()
    return per_step(starts)


def plain(fused):
    return loop(*parts(fused))


def accelerate(fused):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    return loop(*accelerator.prepare(*parts(fused)), accelerator.backward)


def lightning(fused):
    from lightning import LightningModule, Trainer

    model, optimizer, loader = parts(fused)
    starts = []

    class Module(LightningModule):
        def training_step(self, batch):
            starts.append(time.perf_counter())
            return cross_entropy(model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=1, enable_model_summary=False, **({"barebones": True} if fused else quiet))
    trainer.fit(module, loader)
    return per_step(starts)


def ours(_):
    task = Timed(tiny_model(), Samples(tiny_data(TINY_BATCH * STEPS)))
    return task.seconds_per_step(duration="1 epoch", batch_size=TINY_BATCH, threads=1)


CASES = {
    "plain PyTorch": (plain, False),
    "plain PyTorch, fused optimizer": (plain, True),
    "elastic-launcher, defaults": (ours, None),
    "Accelerate": (accelerate, False),
    "Accelerate, fused optimizer": (accelerate, True),
    "Lightning": (lightning, False),
    "Lightning, fused optimizer and barebones": (lightning, True),
}


def measure():
    sys.path.append(PEERS)
    for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK"):
        del os.environ[name]  # The peers would set up a process group.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    rounds = [[function(argument) for function, argument in CASES.values()] for _ in range(ROUNDS)]
    return dict(zip(CASES, zip(*rounds, strict=True), strict=True))


def main():
    (results,) = on_workers(1, measure)
    for name, times in results.items():
        report(name, times, "µs/step", 1e6)
    for name in list(results)[1:]:
        paired_ratio(f"{name} / plain", results[name], results["plain PyTorch"])
