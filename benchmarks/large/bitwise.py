"""A step with `train.bitwise`, against one without."""

import torch
from torch.utils.data import TensorDataset

from benchmarks.harness import on_workers, paired_ratio, report, scratch
from benchmarks.tasks import Timed
from benchmarks.workloads import LARGE_WIDTH, PACED_MICRO_BATCH, large_model

ROUNDS, STEPS = 3, 10


def seconds_per_step(storage, micro_batches, bitwise):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(1024, LARGE_WIDTH), torch.randint(LARGE_WIDTH, (1024,)))
    sizes = {"batch_size": micro_batches * PACED_MICRO_BATCH, "micro_batch_size": PACED_MICRO_BATCH}
    task = Timed(large_model(), data)
    return task.seconds_per_step(storage, duration=f"{STEPS} steps", bitwise=bitwise, balance=False, **sizes)


def main():
    # Two workers add their sums in one all-reduce. More have to exchange slices, and then gather.
    for workers, micro_batches in ((2, 2), (2, 6), (3, 3)):
        label, seconds = f"{workers} workers, {micro_batches} micro-batches", {False: [], True: []}
        for _ in range(ROUNDS):
            for bitwise, some in seconds.items():
                with scratch() as storage:
                    some.append(max(on_workers(workers, seconds_per_step, storage, micro_batches, bitwise)))
        report(f"{label}: a step", seconds[False], "s")
        paired_ratio(f"{label}: bitwise / default", seconds[True], seconds[False])
