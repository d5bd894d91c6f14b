"""Builds a task on this machine, and gives it a checkpoint's state to score or to export."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from trainer.checkpoint.pretrained import pretrained_part, save_pretrained
from trainer.checkpoint.restore import read_state
from trainer.checkpoint.weights import load_weights, scored_weights
from trainer.config import Config
from trainer.devices.runtime import set_up_process
from trainer.distributed.group import Group
from trainer.errors import ConfigError
from trainer.offline.exporting import UNAVERAGED, read_part, spool_in
from trainer.process.loading import build_task
from trainer.process.status import WorkerStatus
from trainer.run.catalog import Catalog, Manifest
from trainer.run.identity import RefusedChange
from trainer.task import Task
from trainer.tensors.rooms import Room
from trainer.training.state import TrainState
from trainer.training.validation import validate
from trainer.training.workload import Workload


def gpus_here(config: Config) -> int:
    """0 for a run on CPUs."""
    return torch.cuda.device_count() if config.resources.gpus else 0


@contextlib.contextmanager
def restored(
    config: Config,
    catalog: Catalog,
    manifest: Manifest,
    make_task: Callable[[Config], Task] = build_task,
    *,
    rank: int = 0,
    workers: int = 1,
) -> Iterator[tuple[Workload, TrainState]]:
    """With the weights that validation saw, whole."""
    resources = config.resources.model_copy(update={"gpus": gpus_here(config), "workers": workers})
    train = config.train.model_copy(update={"shards": 1})
    config = config.model_copy(update={"resources": resources, "train": train})
    runtime = set_up_process(config, local_rank=rank, workers_on_host=workers)
    workload = Workload(make_task(config), config, runtime)
    with contextlib.closing(workload.loader):
        saved = read_state(catalog, manifest, room=Room(weights_only=True))
        state = TrainState(workload)
        try:
            state.load_for_scoring(saved)
        except RefusedChange as error:
            raise ConfigError(f"The checkpoint does not fit the task: {error.changes}.") from None
        load_weights(workload.task.model, scored_weights(saved))
        del saved
        yield workload, state


def evaluate(config: Config, catalog: Catalog, manifest: Manifest) -> dict[str, float]:
    """The scores that validation gives at the checkpoint, on this machine's first GPU or its CPUs."""
    with restored(config, catalog, manifest) as (workload, state):
        if not workload.val_sources:
            raise ConfigError("The task has no val_data to evaluate on.")
        validated = validate(workload, state, Group(device=workload.runtime.device), WorkerStatus())
        assert validated
        return validated.scores


def export_pretrained(config: Config, catalog: Catalog, manifest: Manifest, folder: Path, part: str) -> None:
    """Builds the task, since only its model knows how to describe itself."""
    task = build_task(config)
    model = pretrained_part(task, "model" if part == UNAVERAGED else part)
    with spool_in(folder) as spool:
        weights, _ = read_part(catalog, manifest, part, spool)
        try:
            load_weights(model, weights, resize_buffers=True, assign=True)
        except RuntimeError as error:
            raise ConfigError(
                f"The checkpoint does not fit the model that the task builds. {error}"
            ) from error
        save_pretrained(task, model, folder)
