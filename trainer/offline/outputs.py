"""One worker's part of `launcher predict`: the task's outputs for every so many batches."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.config import Config
from trainer.data.plan import MicroBatch, iter_validation_batches
from trainer.data.sources import named_sources
from trainer.errors import ConfigError
from trainer.inspection.hooks import takes
from trainer.process.loading import build_task
from trainer.task import Task
from trainer.training.validation import batch_size_of, computing, evaluating
from trainer.training.workload import Workload

Columns = dict[str, Any]
"""Each an array or a list, with one entry per sample."""
_ADVICE = " Add a method predict(self, batch, source) that returns a dict of tensors or lists."


def task_with_data(config: Config, data: str) -> Task:
    """`data` is `ATTRIBUTE` or `ATTRIBUTE/NAME`. It takes the place of `val_data`, which the loader reads."""
    task = build_task(config)
    attribute, _, name = data.partition("/")
    found = getattr(task, attribute, None)
    if isinstance(found, nn.Module | str) or not (sources := named_sources(found, attribute)):
        others = [key for key, value in vars(task).items() if key.endswith("_data") and value is not None]
        raise ConfigError(f"The task has no dataset {attribute}. Name one with --data: {', '.join(others)}.")
    if name and name not in sources:
        raise ConfigError(f"The task's {attribute} has no set {name!r}. It has {', '.join(sources)}.")
    task.val_data = {name: sources[name]} if name else sources
    return task


def outputs(workload: Workload, rank: int, workers: int) -> Iterator[Columns]:
    """Batches are cut and seeded as in a validation, so no output depends on the number of workers."""
    method, is_own = _method_of(workload.task)
    if not is_own and rank == 0 and getattr(workload.task, "predict", None) is not None:
        print(
            "WARNING: The task's predict does not take (batch, source), so the columns are those of evaluate."
        )

    def own_batches() -> Iterator[MicroBatch]:
        return itertools.islice(_batches(workload), rank, None, workers)

    with evaluating(workload.task):
        for planned, batch in zip(own_batches(), workload.loader.load(own_batches()), strict=False):
            with computing(workload, planned):
                returned = method(workload.runtime.move(batch), planned.source)
            samples = len(planned.indices)
            columns = _columns(returned, samples, is_own=is_own)
            if len(workload.val_sources) > 1:
                columns = {"source": [planned.source] * samples} | columns
            yield columns


def _batches(workload: Workload) -> Iterator[MicroBatch]:
    for name, source in workload.val_sources.items():
        length, size = len(source.dataset), batch_size_of(workload, name)
        yield from iter_validation_batches(name, length, size, None, workload.config.train.seed)


def _method_of(task: Task) -> tuple[Callable[[Any, str], Any], bool]:
    """A task of the first release may have a `predict` that means something else."""
    own = getattr(task, "predict", None)
    if own is not None and not isinstance(own, nn.Module) and takes(own, 2):
        return own, True
    return task.evaluate, False


def _columns(returned: Any, samples: int, *, is_own: bool) -> Columns:
    named = returned if isinstance(returned, Mapping) else {"prediction" if is_own else "loss": returned}
    columns = {}
    for name, value in named.items():
        value = _plain(value)
        if isinstance(value, np.ndarray | list) and len(value) == samples:
            columns[str(name)] = value
        elif is_own or isinstance(value, np.ndarray | list):  # Only the means of `evaluate` are left out.
            raise ConfigError(
                f"{'predict' if is_own else 'evaluate'}() must give '{name}' as one entry for each of the "
                f"batch's {samples} samples, to make a row of each.{_ADVICE * (not is_own)}"
            )
    if not columns:
        raise ConfigError(f"The task gives no value for each sample.{_ADVICE}")
    return columns


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        is_narrow = value.is_floating_point() and value.dtype != torch.float64
        value = (value.float() if is_narrow else value).detach().cpu().numpy()
    if isinstance(value, np.ndarray | np.generic):
        return value if value.ndim and value.dtype.kind in "biuf" else value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_lists(_plain(item)) for key, item in value.items()}
    return [_as_lists(_plain(item)) for item in value] if isinstance(value, list | tuple) else value


def _as_lists(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value
