"""A pass that is part of no step, and leaves the state as it was."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from trainer.devices.runtime import modules_of
from trainer.distributed.engine_group import default_group_hidden
from trainer.errors import ConfigError
from trainer.process.failures import LONE_SAMPLE
from trainer.training.passes.result import named_terms
from trainer.training.workload import Workload


def try_out(workload: Workload, loaded: Any, source: str, step: int, phases: Sequence[str | None]) -> None:
    """Forward and backward, in each phase. All workers must be `together` meanwhile."""
    for phase in phases:
        workload.enter(step, phase)
        task = copy.copy(workload.task)
        with _undone(workload):
            forward_and_backward(workload, loaded, source, step, task.loss, getattr(task, "encode", None))


def forward_and_backward(
    workload: Workload, loaded: Any, source: str, seed: int, loss: Any, encode: Any
) -> None:
    batch = workload.runtime.move(copy.deepcopy(loaded))
    with workload.generators.borrowed(seed), default_group_hidden(), workload.layout.turn():
        with workload.runtime.autocast():
            if source in workload.joint_sources:
                outputs = list(encode(batch, source).values())
            else:
                returned = workload.layout.run(loss, batch, source)
                outputs = [] if returned is None else [named_terms(returned)["loss"]]
        if ends := [one.sum() for one in outputs if isinstance(one, Tensor) and one.requires_grad]:
            sum(ends[1:], ends[0]).backward()


def refuse_lone_samples(workload: Workload, step: int, phases: Sequence[str | None]) -> None:
    """BatchNorm fails on one sample, unless that has many pixels. Only trying tells."""
    layers = (layer for module in modules_of(workload.task) for layer in module.modules())
    if not any(hasattr(layer, "track_running_stats") for layer in layers):
        return
    for lone in filter(None, (workload.plan.lone_sample(name, step) for name in workload.plan.sources)):
        try:
            try_out(workload, next(workload.loader.load([lone])), lone.source, 1, phases)
        except ValueError as error:
            if LONE_SAMPLE not in str(error):
                raise
            shape = workload.plan.sources[lone.source]
            raise ConfigError(
                f"{shape.length} samples in batches of {shape.batch_size} and micro-batches of "
                f"{shape.micro_batch_size} leave one sample alone, and BatchNorm cannot train on that. "
                "Set train.drop_last, or change train.batch_size or train.micro_batch_size."
            ) from error


@contextlib.contextmanager
def _undone(workload: Workload) -> Iterator[None]:
    modules = modules_of(workload.task)
    layers = {layer for module in modules for layer in module.modules()}
    buffers = [(layer, name, one) for layer in layers for name, one in layer.named_buffers(recurse=False)]
    try:
        for layer, name, buffer in buffers:
            setattr(layer, name, buffer.clone())
        yield
    finally:
        for module in modules:
            module.zero_grad()
        for layer, name, buffer in buffers:
            setattr(layer, name, buffer)
