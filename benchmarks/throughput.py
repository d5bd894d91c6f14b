"""A conv net on two workers with accumulation, against hand-tuned DistributedDataParallel."""

import contextlib
import time

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness import on_workers, paired_ratio, report, scratch
from benchmarks.tasks import Timed, per_step
from benchmarks.workloads import CONV_ACCUMULATION, CONV_MICRO_BATCH, conv_data, conv_model
from trainer.devices.allocator import keep_freed_memory

WORKERS, STEPS, ROUNDS = 2, 21, 11
BATCH = WORKERS * CONV_ACCUMULATION * CONV_MICRO_BATCH


def tuned_ddp(_, our_allocator=False):
    if our_allocator:
        keep_freed_memory()
    dist.init_process_group("gloo")
    model = DistributedDataParallel(conv_model(), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    images, labels = conv_data().tensors
    starts = []
    for _ in range(STEPS):
        starts.append(time.perf_counter())
        for index, rows in enumerate(
            torch.randint(len(labels), (CONV_ACCUMULATION, CONV_MICRO_BATCH)), start=1
        ):
            with contextlib.nullcontext() if index == CONV_ACCUMULATION else model.no_sync():
                (cross_entropy(model(images[rows]), labels[rows]) / CONV_ACCUMULATION).backward()
        optimizer.step()
        optimizer.zero_grad()
    return per_step(starts)


def ours(storage, bitwise=False):
    sizes = {"batch_size": BATCH, "micro_batch_size": CONV_MICRO_BATCH}
    task = Timed(conv_model(), conv_data())
    return task.seconds_per_step(storage, duration=f"{STEPS} steps", bitwise=bitwise, **sizes)


def main():
    cases = {
        "tuned DDP": (tuned_ddp,),
        "elastic-launcher": (ours,),
        "tuned DDP with our malloc settings": (tuned_ddp, True),
        "elastic-launcher, bitwise": (ours, True),
    }
    speeds = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, (function, *arguments) in cases.items():
            with scratch() as storage:
                speeds[name].append(BATCH / max(on_workers(WORKERS, function, storage, *arguments)))
    for name, values in speeds.items():
        report(name, values, "samples/s")
    ddp, default, ddp_with_our_allocator, bitwise = speeds.values()
    paired_ratio("ours / tuned DDP", default, ddp)
    paired_ratio("ours / tuned DDP with our malloc settings", default, ddp_with_our_allocator)
    paired_ratio("bitwise / our default", bitwise, default)
