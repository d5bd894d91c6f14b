"""Scores the validation sets. Batches are cut before they are dealt out, so each sample counts once."""

import contextlib
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data.plan import MicroBatch, share_of, validation_batches
from trainer.devices.runtime import modules_of
from trainer.distributed.group import Group
from trainer.errors import ConfigError, NonFiniteError
from trainer.process import seeds
from trainer.process.status import WorkerStatus
from trainer.task import Task
from trainer.training.scoreboard import qualified
from trainer.training.workload import Workload

BatchScores = tuple[float, dict[str, Any]]
"""A batch's count, and what `evaluate` gave for it."""


@dataclass
class Validated:
    scores: dict[str, float] = field(default_factory=dict)
    previews: dict[str, bytes | str] = field(default_factory=dict)
    """On rank 0 only."""


def validate(workload: Workload, group: Group, status: WorkerStatus) -> Validated | None:
    """None if a worker was asked to stop meanwhile, since a validation may outlast the grace period."""
    config, validated = workload.config, Validated()
    with _evaluating(workload.task):
        for name, source in workload.val_sources.items():
            size = source.micro_batch_size or source.batch_size
            size = size or config.validation.batch_size or config.train.micro_batch_size
            cap, seed = config.validation.max_samples, config.train.seed
            batches = validation_batches(
                name, len(source.dataset), size or config.train.batch_size, cap, seed
            )
            share = share_of(len(batches), group.rank, group.size)
            own = _score(
                workload, batches[share.start : share.stop], status, validated if group.rank == 0 else None
            )
            status.wait_for_others()
            shares = group.gather(own)
            if any(scored is None for scored in shares):
                return None

            def summarize(name: str = name, shares: list[Any] = shares) -> dict[str, float]:
                status.expect(config.recovery.slow_timeout)
                scores = _summarize(workload, name, [batch for scored in shares for batch in scored])
                status.wait_for_others()
                return scores

            validated.scores |= group.decide(summarize)
            _refuse_non_finite_loss(name, [batch for scored in shares for batch in scored])
    return validated


def _score(
    workload: Workload, batches: Sequence[MicroBatch], status: WorkerStatus, previews: Validated | None
) -> list[BatchScores] | None:
    task, runtime = workload.task, workload.runtime
    scored = []
    status.expect(workload.config.recovery.slow_timeout)
    for planned, batch in zip(batches, workload.loader.load(batches), strict=False):
        if status.stop:
            return None
        count = workload.count(batch, planned.source, len(planned.indices))
        batch = runtime.move(batch)
        with runtime.autocast():
            seeds.seed_globals(seeds.derive(planned.seed, "forward"), runtime.device)
            returned = task.evaluate(batch, planned.source)
            if previews is not None and planned is batches[0]:
                seeds.seed_globals(seeds.derive(planned.seed, "forward"), runtime.device)
                files = task.preview(batch, planned.source)
                previews.previews |= {qualified(planned.source, name): data for name, data in files.items()}
        if not isinstance(returned, Mapping | Tensor | numbers.Real):
            raise ConfigError(
                f"evaluate() must return a dict of scores or a loss, not a {type(returned).__name__}."
            )
        named = returned if isinstance(returned, Mapping) else {"loss": returned}
        scored.append((count, {name: _off_device(value) for name, value in named.items()}))
        status.expect(workload.config.recovery.slow_timeout)
    if runtime.device.type == "cuda":
        torch.cuda.synchronize(runtime.device)
    return scored


def _off_device(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy()) if value.dtype.kind in "biuf" else value.tolist()
    # A copy, so that a slice does not keep a whole batch of activations alive.
    return value.to("cpu", non_blocking=True, copy=True) if isinstance(value, Tensor) else value


def _summarize(workload: Workload, source: str, batches: Sequence[BatchScores]) -> dict[str, float]:
    names = dict.fromkeys(name for _, named in batches for name in named)
    columns = {
        name: _column(name, [(count, named[name]) for count, named in batches if name in named])
        for name in names
    }
    seeds.seed_globals(seeds.derive(workload.config.train.seed, "summarize", source), workload.runtime.device)
    scores = {}
    if not isinstance(summary := workload.task.summarize(columns, source), Mapping):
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


def _refuse_non_finite_loss(source: str, batches: Sequence[BatchScores]) -> None:
    for count, named in batches:
        if count and "loss" in named and not torch.as_tensor(named["loss"]).isfinite().all():
            raise NonFiniteError(f"The validation {qualified(source, 'loss')} is not finite")


@contextlib.contextmanager
def _evaluating(task: Task) -> Iterator[None]:
    modes = {layer: layer.training for module in modules_of(task) for layer in module.modules()}
    for module in modules_of(task):
        module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training
