"""`trainer.fit` and `torchrun -m trainer`: the processes that train also submit the run."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from trainer.checkpoint.restore import read_state
from trainer.config import Config
from trainer.config.reading.reader import config_from
from trainer.distributed.engine_group import engine_group
from trainer.errors import ConfigError
from trainer.process.loading import build_task, construct, seed_construction
from trainer.run import admission
from trainer.run.catalog import Catalog
from trainer.run.folder import RunFolder
from trainer.run.liveness import present
from trainer.run.records import Outcome
from trainer.standalone.admission import admit_standalone, engine_run
from trainer.standalone.borrowing import process_left_as_it_was
from trainer.standalone.training import train_in_group
from trainer.storage import open_storage
from trainer.streaming import settings as streaming
from trainer.task import Task
from trainer.training.state import TrainState
from trainer.training.workload import Workload


def fit(task: type[Task] | Task, /, **spec: Any) -> Outcome:
    """Trains in this process, or in all that torchrun started, and resumes if the run exists.

    `spec` has the keys of a spec file, but for `task`. Pass a class, with its `args`, to have the initial
    weights follow `train.seed`. The outcome's `progress` has the last step and scores.
    """
    kind = task if isinstance(task, type) else type(task)
    config = config_from({**spec, "task": f"{kind.__module__}:{kind.__name__}"})

    def make_task(config: Config) -> Task:
        if isinstance(task, type):
            return construct(task, config)
        seed_construction(config)
        return task

    if config.train.shards > 1 and not isinstance(task, type):
        raise ConfigError(
            "Under train.shards a task is left with only some rows of its weights. Pass its class to fit(), "
            "and get the weights with launcher export."
        )
    _check_processes(config)
    with process_left_as_it_was():
        return run_standalone(config, make_task, None if isinstance(task, type) else task)


def run_standalone(
    config: Config, make_task: Callable[[Config], Task] = build_task, callers_task: Task | None = None
) -> Outcome:
    """Submits the run and trains it. If it has finished already, `callers_task` gets its last state."""
    os.environ.update(config.env | config.secrets())
    config = _with_gpus(config)
    run = RunFolder(open_storage(config.run_url, config.s3))
    with engine_group(config) as (group, runtime):
        admitted = group.decide(lambda: admit_standalone(run, config, group.size))
        if "refusal" in admitted:
            raise ConfigError(admitted["refusal"])
        submission = run.submission(admitted["number"])
        assert submission
        if outcome := submission.outcome():
            if callers_task is not None:
                with streaming.using(streaming.of_worker(submission, None)):
                    _load_last_state(Workload(callers_task, submission.task_config, runtime), run)
            return outcome
        with present(submission, engine_run=engine_run()) if group.rank == 0 else contextlib.nullcontext():
            return train_in_group(submission, group, runtime, make_task)


def _check_processes(config: Config) -> None:
    started = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    workers, nodes = config.resources.workers or 1, config.resources.nodes.min
    remedy = f"Start this program with torchrun --nproc-per-node {workers}, or use launcher submit."
    if workers > started:
        raise ConfigError(
            f"resources.workers is {workers}, but fit() starts no process, and has {started}. {remedy}"
        )
    if nodes > started:
        print(f"\nWARNING: fit() starts no node, and trains on {started} of {nodes}.\n", file=sys.stderr)


def _load_last_state(workload: Workload, run: RunFolder) -> None:
    with contextlib.closing(workload.loader):
        catalog = Catalog(run.storage)
        TrainState(workload).load_state_dict(read_state(catalog, catalog.select("last")))


def _with_gpus(config: Config) -> Config:
    """Settles `gpus: auto`, which needs a GPU for each of the processes that were started here."""
    processes, visible = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    warning = admission.idle_gpu_warning(config, visible)
    if config.resources.gpus == "auto" and 0 < visible < processes:
        warning = (
            f"WARNING: This run trains on CPUs, since its {processes} processes need a GPU each, "
            f"and this machine has {visible}."
        )
    if warning and os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"\n{warning}\n", file=sys.stderr, flush=True)
    return admission.settle_gpus(config, processes if visible >= processes else 0)
