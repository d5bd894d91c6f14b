"""What is measured. Each function but the last runs in a process of its own."""

import copy
import gc
import json
import logging
import os
import subprocess
import sys
import time
import warnings
from unittest import mock

import torch

from benchmarks.gpu.loops import LOOPS, WARM_UP_STEPS, AsTask, Trial, ours
from benchmarks.gpu.models import Workload
from benchmarks.harness import PEERS, scratch
from launcher.gpus import visible_gpus
from trainer.checkpoint.saver import Saver
from trainer.process.shadowing import PYTHON

DRILL_BATCH = 48


def describe(device):
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    return {"device": name, "torch": torch.__version__, "python": sys.version.split()[0]}


def loops(workload, device):
    """Rows of figures. The contenders take turns, and share what the compiler and cuDNN have cached."""
    sys.path.append(PEERS)
    for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK"):
        del os.environ[name]  # The peers would set up a process group.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.backends.cudnn.benchmark = True
    rounds, steps = (1, 2) if workload.tiny else (3, 15)
    if workload.tiny:
        torch.compiler.set_stance(force_backend="eager")  # Building the graphs takes g++ minutes.
    model, data, rows = workload.model(), workload.data((WARM_UP_STEPS + steps) * workload.batch_size), []
    for compiled in (False, True):
        for _ in range(rounds):
            for name, loop in LOOPS.items():
                figures = _run(loop, Trial(copy.deepcopy(model), data, workload.batch_size, device, compiled))
                rows.append({"model": workload.name, "compiled": compiled, "loop": name, **figures})
    return rows


def _run(loop, trial):
    gc.collect()
    left_over = torch.cuda.memory_allocated() if trial.on_gpu else 0
    tick, peak = trial.tick, None

    def tick_and_watch_memory():
        nonlocal peak
        tick()
        # From the first step's end, since only whoever goes first pays for cuDNN's and the compiler's trials.
        if trial.on_gpu and trial.steps_done == 1:
            torch.cuda.reset_peak_memory_stats()
        if trial.on_gpu and trial.steps_done == trial.steps:
            peak = torch.cuda.max_memory_allocated() - left_over

    trial.tick = tick_and_watch_memory
    loop(trial)
    return {"samples_per_second": trial.samples_per_second(), "peak_bytes": peak, "mfu": trial.mfu}


def save_stalls(workload, device):
    """Seconds that each of three snapshots held training up. The first also allocates its memory."""
    stalls = []

    def timed_save(*arguments, save=Saver.save):
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        save(*arguments)
        stalls.append(time.perf_counter() - started)

    trial = Trial(
        workload.model(), workload.data(6 * workload.batch_size), workload.batch_size, device, False
    )
    with mock.patch.object(Saver, "save", timed_save):
        ours(trial, checkpoint={"permanent_every": "2 steps"})
    return stalls


class Drilled(AsTask):
    def __init__(self, tiny: bool):
        workload = Workload("resnet-50", tiny)
        super().__init__(workload.model(), workload.data(4 * DRILL_BATCH))


def kill_pauses(device):
    """From a node's SIGKILL to the next step, in a drill of three nodes that share the device."""
    on_gpu = device.type == "cuda"
    spec = {
        "name": "bench",
        "task": f"{__name__}:Drilled",
        "args": {"tiny": not on_gpu},
        "resources": {"gpus": int(on_gpu)},
        "train": {"duration": "1 epoch", "batch_size": DRILL_BATCH},
    }
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": visible_gpus()[0]} if on_gpu else {})
    with scratch() as folder:
        (folder / "spec.yaml").write_text(json.dumps(spec))
        faults = ["--kind", "kill-node", "--faults", str(1 + on_gpu), "--json"]
        command = [*PYTHON, "-m", "launcher", "drill", folder / "spec.yaml", *faults]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return [blow["pause"] for blow in json.loads(done.stdout)["blows"]]
