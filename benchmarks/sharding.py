"""`train.shards` against stock FSDP2: the speed on two workers, and the pause after a kill."""

import time

import torch
import torch.distributed as dist
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

from benchmarks.clusters import Ours, Torchrun
from benchmarks.harness import on_workers, paired_ratio, ratio, report, scratch
from benchmarks.recovery import lose_node
from benchmarks.tasks import per_step
from benchmarks.workloads import fully_sharded, transformer
from trainer import Task, fit
from trainer.devices.allocator import keep_freed_memory

WORKERS, STEPS, ROUNDS, KILLS = 2, 11, 5, 4
MICRO_BATCH, TOKENS, ACCUMULATION = 2, 64, 2
BATCH = WORKERS * ACCUMULATION * MICRO_BATCH
STARTS = []


def sequences():
    return torch.randn(STEPS * BATCH, TOKENS, 512)


class Transformer(Task):
    def __init__(self):
        self.model, self.train_data = transformer(), TensorDataset(sequences())

    def loss(self, batch, source):
        STARTS.append(time.perf_counter())
        return mse_loss(self.model(batch[0]), batch[0])


def stock(_):
    """With our malloc settings. Like ours it reduces each micro-batch, and so keeps no whole gradient."""
    keep_freed_memory()
    dist.init_process_group("gloo")
    model = fully_sharded(transformer(), list)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for own in sequences().chunk(WORKERS)[dist.get_rank()].split(BATCH // WORKERS):
        STARTS.append(time.perf_counter())
        for inputs in own.split(MICRO_BATCH):
            (mse_loss(model(inputs), inputs) / ACCUMULATION).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return per_step(STARTS)


def ours(storage, bitwise=False):
    sizes = {"duration": f"{STEPS} steps", "batch_size": BATCH, "micro_batch_size": MICRO_BATCH}
    train = sizes | {"shards": WORKERS, "clip_grad_norm": 1.0, "bitwise": bitwise}
    fit(Transformer, name="bench", storage=str(storage), train=train)
    return per_step(STARTS[::ACCUMULATION])


def throughput():
    cases = {"stock FSDP2": (stock,), "elastic-launcher": (ours,), "elastic-launcher, bitwise": (ours, True)}
    speeds = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, (function, *arguments) in cases.items():
            with scratch() as storage:
                speeds[name].append(BATCH * TOKENS / max(on_workers(WORKERS, function, storage, *arguments)))
    for name, values in speeds.items():
        report(name, values, "tokens/s")
    theirs, default, bitwise = speeds.values()
    paired_ratio("ours / stock FSDP2", default, theirs)
    paired_ratio("ours with bitwise / stock FSDP2", bitwise, theirs)


class StockFsdp(Torchrun):
    job = "fsdp"


def pause(name, cluster, victims, workers_lost):
    losses = []
    with cluster:
        for victim in victims:
            losses.append(lose_node(cluster, victim, workers_lost=workers_lost))
            cluster.replace(victim)
    report(f"{name}: completed steps lost", [lost for _, lost in losses], "steps")
    return report(f"{name}: SIGKILL to the next step", [seconds for seconds, _ in losses], "s")


def main():
    throughput()
    # The peer gets one node less, since it restarts every worker, and two cores are slow to import torch.
    theirs = pause("stock FSDP2 under tuned torchrun", StockFsdp(3, tuned=True), [1, 2] * (KILLS // 2), 1)
    spec = {"resources": {"nodes": "2-4"}, "train": {"shards": 2}}
    ratio("our pause / theirs", pause("elastic-launcher", Ours(4, spec=spec), range(KILLS), 2) / theirs)
