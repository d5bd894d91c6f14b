"""How long a save holds up a real run, beside `async_save` with reused buffers."""

import collections
import os
import time
import warnings

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from benchmarks.checkpoints import join_group, make_state, timed
from benchmarks.harness import on_workers, ratio, report, scratch
from benchmarks.large import SIZES
from benchmarks.tasks import Paced
from benchmarks.workloads import PACED_MICRO_BATCH
from trainer import fit
from trainer.loop.saving import Saving

STEPS_BETWEEN = 4


def stalls(storage, layers, pause, saves, key):
    """For each save, the seconds that the training thread spends on it."""
    os.environ.update(PACED_LAYERS=str(layers), PACED_SECONDS=str(pause), STEP_LOG=os.devnull)
    seconds = collections.Counter()

    def begin(saving, *arguments, real=Saving.save_if_due, **options):
        if key == "permanent_every":
            saving.await_commit()  # The time of a slow disk is no part of the copy's.
        before, started = saving._saver.in_flight, time.perf_counter()
        real(saving, *arguments, **options)
        if saving._background or saving._saver.in_flight is not before:
            seconds[saving._state.step] += time.perf_counter() - started

    def finish(saving, real=Saving.before_update):
        if saving._background:
            saving._voter.group.wait()  # The step would wait for its gradients anyway.
            started = time.perf_counter()
            real(saving)
            seconds[saving._state.step] += time.perf_counter() - started

    Saving.save_if_due, Saving.before_update = begin, finish
    steps, batch = STEPS_BETWEEN * saves + 2, PACED_MICRO_BATCH * int(os.environ["WORLD_SIZE"])
    train = {"duration": f"{steps} steps", "batch_size": batch}
    fit(Paced, name="bench", storage=str(storage), train=train, checkpoint={key: f"{STEPS_BETWEEN} steps"})
    return [stall for step, stall in seconds.items() if step < steps]


def async_save(folder, mebibytes):
    warnings.simplefilter("ignore")
    join_group()
    # This stager reuses its buffers. Its other options need a GPU, or return before the copy is done.
    off = dict.fromkeys(
        ("use_pinned_memory", "use_shared_memory", "use_async_staging", "use_non_blocking_copy"), False
    )
    options = {"process_group": dist.new_group(), "async_stager": DefaultStager(StagingOptions(**off))}
    state, seconds = make_state(mebibytes), []
    for _ in range(4):
        stall, pending = timed(lambda: dcp.async_save(state, checkpoint_id=folder, **options))
        pending.result()
        seconds.append(stall)
    return seconds[1:]


def slowest(workers, function, *arguments):
    with scratch() as folder:
        results = on_workers(workers, function, folder, *arguments)
    return [max(each) for each in zip(*results, strict=True)]


def main():
    for size, layers in SIZES.items():
        is_small = layers == 16
        for workers in (1, 2) if is_small else (1,):
            label = f"{size}, {workers} worker{'s' * (workers > 1)}"
            peer = report(f"{label}: async_save", slowest(workers, async_save, 48 * layers), "s")
            cases = {"padded": (layers / 16, 6, "every")}
            if is_small:
                cases |= {"not padded": (0, 6, "every"), "permanent": (0.3, 3, "permanent_every")}
            for name, case in cases.items():
                first, *later = slowest(workers, stalls, layers, *case)
                report(f"{label}, {name}: the first save", [first], "s")
                ratio(
                    f"{label}, {name}: ours / async_save",
                    report(f"{label}, {name}: later ones", later, "s") / peer,
                )
