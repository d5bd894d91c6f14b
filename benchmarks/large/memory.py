"""Extra memory for a join, a restore and a validation, and what a LoRA run stores and sends."""

import os

import torch

from benchmarks.clusters import Ours
from benchmarks.harness import on_workers, report, scratch
from benchmarks.large.tasks import Metered, peak_growth
from benchmarks.tasks import Timed
from benchmarks.workloads import LARGE_LAYERS, PACED_MICRO_BATCH, tiny_data, tiny_model
from trainer import fit
from trainer.loop import trainer
from trainer.run.journal import read_events

MOMENTS_MIB = 32 * LARGE_LAYERS
COLUMN_ROWS, COLUMN_WIDTH = 5000, 10_000


def join(task, **spec):
    """What the newcomer noted, and the run's events."""
    with Ours(
        3, layers=LARGE_LAYERS, pause=0, spec={"task": f"benchmarks.large.tasks:{task}", **spec}
    ) as cluster:
        cluster.wait_for_size(3, steps=2)
        cluster.hit(2)
        cluster.replace(2)
        cluster.wait_for_size(2, steps=1)
        cluster.wait_for_size(3, steps=3)
        events = read_events(cluster.run.storage)
        return *map(float, (cluster.home / "sync").read_text().split()), events


def train(folder, steps):
    os.environ.update(PACED_LAYERS=str(LARGE_LAYERS), PACED_SECONDS="0", STEP_LOG=str(folder / "steps"))
    settings = {"duration": f"{steps} steps", "batch_size": PACED_MICRO_BATCH}
    fit(Metered, name="bench", storage=str(folder), train=settings)


class WideColumn(Timed):
    def evaluate(self, batch, source):
        return {"wide": torch.ones(len(batch[0]), COLUMN_WIDTH)}

    def summarize(self, columns, source):
        return {"rows": len(columns["wide"])}


def validate(storage):
    growths = []

    def metered(*arguments, real=trainer.validate):
        with peak_growth() as growth:
            result = real(*arguments)
        growths.extend(growth)
        return result

    trainer.validate = metered
    WideColumn(tiny_model(), tiny_data(64), tiny_data(COLUMN_ROWS)).train(
        storage, duration="1 step", batch_size=64
    )
    return growths


def main():
    growth, sent, _ = join("Metered")
    report("768 MiB: a newcomer's extra memory", [growth], "MiB")
    report("768 MiB: sent for a join", [sent], "MiB")
    with scratch() as folder:
        for steps in (1, 2):
            on_workers(1, train, folder, steps)
        growth = float((folder / "sync").read_text().split()[0])
    report("768 MiB: a restore's extra memory, beyond the moments", [growth - MOMENTS_MIB], "MiB")

    _, sent, events = join("Lora", checkpoint={"every": "2 steps"})
    first, *later = (event["written"] / 2**20 for event in events if event["kind"] == "checkpoint")
    report("LoRA: written by the first save", [first], "MiB")
    report("LoRA: written by each later one", later, "MiB")
    report("LoRA: sent for a join", [sent], "MiB")

    with scratch() as storage:
        first, *others = on_workers(4, validate, storage)
    report("A 200 MB column on four workers: rank 0", first, "MiB")
    report("A 200 MB column on four workers: the others", [one for (one,) in others], "MiB")
