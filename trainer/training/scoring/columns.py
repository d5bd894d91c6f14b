"""From what `evaluate` returned for each batch to a whole set's scores."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.errors import ConfigError
from trainer.training.scoreboard import qualified
from trainer.training.workload import Workload

BatchScores = tuple[float, dict[str, Any]]
"""A batch's count, and what `evaluate` gave for it."""


def off_device(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy()) if value.dtype.kind in "biuf" else value.tolist()
    # A copy, so that a slice does not keep a whole batch of activations alive.
    return value.to("cpu", non_blocking=True, copy=True) if isinstance(value, Tensor) else value


def summarize(workload: Workload, source: str, batches: Sequence[BatchScores]) -> dict[str, float]:
    names = dict.fromkeys(name for _, named in batches for name in named)
    columns = {
        name: _column(name, [(count, named[name]) for count, named in batches if name in named])
        for name in names
    }
    seed = workload.seed_globals("summarize", source)
    scores = {}
    with workload.generators.borrowed(seed):
        summary = workload.task.summarize(columns, source)
    if not isinstance(summary, Mapping):
        raise ConfigError(f"summarize() must return a dict of scores, not a {type(summary).__name__}.")
    for name, value in summary.items():
        try:
            scores[qualified(source, str(name))] = float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(f"summarize() must return numbers, but '{name}' is {value!r:.60}.") from error
    return scores


def _column(name: str, parts: Sequence[tuple[float, Any]]) -> Tensor | list[Any]:
    values = [value for _, value in parts]
    if all(map(_is_mean, values)):
        total = sum(count for count, _ in parts)
        weighted = sum(count * float(value) for count, value in parts if count)
        return torch.tensor(weighted / total if total else math.nan, dtype=torch.float64)
    if any(_is_mean(value) or not isinstance(value, Tensor | list | tuple) for value in values):
        raise ConfigError(
            f"evaluate() must give '{name}' as a mean in every batch, or as one entry per sample."
        )
    if all(isinstance(value, Tensor) and value.shape[1:] == values[0].shape[1:] for value in values):
        return torch.cat(values)
    entries = [entry for value in values for entry in value]
    if all(map(_is_mean, entries)):
        whole = all(isinstance(entry, int) for entry in entries)
        return torch.tensor(
            entries if whole else [float(e) for e in entries], dtype=None if whole else torch.float64
        )
    return entries


def _is_mean(value: Any) -> bool:
    return value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, numbers.Real)


def has_finite_loss(batches: Sequence[BatchScores]) -> bool:
    losses = (named["loss"] for count, named in batches if count and "loss" in named)
    return all(torch.as_tensor(loss).isfinite().all() for loss in losses)
