"""Scores the validation sets. Batches are cut before they are dealt out, so each sample counts once."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.plan import MicroBatch, validation_batches
from trainer.devices.runtime import modules_of
from trainer.distributed.engine_group import default_group_hidden
from trainer.distributed.group import Group
from trainer.errors import ConfigError, NonFiniteError
from trainer.inspection.hooks import overrides
from trainer.inspection.modes import set_modes
from trainer.process import seeds
from trainer.process.status import WorkerStatus
from trainer.task import Task
from trainer.tensors.batches import map_leaves
from trainer.tensors.codec import is_storable
from trainer.training.buffers import Buffers
from trainer.training.scoreboard import qualified
from trainer.training.scoring.columns import BatchScores, has_finite_loss, off_device, summarize
from trainer.training.scoring.leftovers import Leftovers
from trainer.training.scoring.metric_objects import Contribution
from trainer.training.state import TrainState
from trainer.training.workload import Workload

_ALONE = "evaluate() keeps state, so one worker scores the whole set. Return columns to share that work."

Scored = dict[int, tuple[BatchScores, Contribution]]
"""By the batch's position in its set."""


@dataclass
class Validated:
    scores: dict[str, float] = field(default_factory=dict)
    previews: dict[str, bytes | str] = field(default_factory=dict)
    """On rank 0 only."""


def validate(workload: Workload, state: TrainState, group: Group, status: WorkerStatus) -> Validated | None:
    """None if a worker was asked to stop meanwhile, since a validation may outlast the grace period.

    `state.scored` holds what earlier tries have scored. So faults cannot keep a validation from ending.
    """
    kept = state.scored
    buffers = Buffers(nn.ModuleList(state.attributes.modules().values()), group)
    with contextlib.ExitStack() as unless_done:
        unless_done.callback(buffers.assign, buffers.copies())
        with evaluating(workload.task), default_group_hidden(), contextlib.ExitStack() as at_end:
            validation = _Validation(
                workload, group, status, Leftovers(workload, buffers, at_end, unless_done)
            )
            if not all(validation.score(name, kept.setdefault(name, {})) for name in workload.val_sources):
                return None
        if validation.is_alone and buffers:
            # Quantization's observers learn in eval mode too, and a plain loop keeps that.
            buffers.assign(buffers.of_rank_0(buffers.copies()))
        unless_done.pop_all()
    kept.clear()
    return validation.validated


class _Validation:
    def __init__(self, workload: Workload, group: Group, status: WorkerStatus, leftovers: Leftovers) -> None:
        self._workload, self._group, self._status = workload, group, status
        self._leftovers, self._metrics = leftovers, leftovers.metrics
        self.validated = Validated()
        self.is_alone = False
        """Whether rank 0 has state that the others lack, so that they leave the remaining batches to it."""

    def score(self, source: str, kept: Scored) -> bool:
        group, batches = self._group, dict(enumerate(_batches_of(self._workload, source)))
        earlier = map_leaves(self._metrics.take(), off_device)  # From training, or from the sets before.
        if not self.is_alone:
            self._pool(kept)
            left = [index for index in batches if index not in kept or index == 0]  # The preview is of 0.
            own = {left[place]: batches[left[place]] for place in group.share(len(left))}
            scored, shares = self._score(own, kept, whole=group.size == 1)
            self.is_alone = any(one["left_state"] for one in shares)
        if self.is_alone:
            self._workload.warn(_ALONE, kind="scored-alone")
            kept.clear()
            scored, shares = self._score(batches if group.rank == 0 else {}, {}, whole=True)
        if any(one["stopped"] for one in shares):
            self._pool(kept)
            return False
        # A column may be as large as the set, so only the worker that summarizes gets them all.
        parts = group.collect((scored, earlier))
        found = kept | {index: batch for some, _ in parts for index, batch in some.items()}

        def summary() -> tuple[dict[str, float], dict[str, Any], bool]:
            self._status.expect(self._workload.config.recovery.slow_timeout)
            columns, metrics = zip(*(found[index] for index in batches), strict=True) if batches else ((), ())
            self._metrics.add_up([one for _, one in parts])
            self._metrics.add_up(metrics, scored=True)
            with self._leftovers.of_summarize() as report, layout.turn():
                scores = layout.run(summarize, self._workload, source, columns)
            self._status.wait_for_others()
            return scores, report, has_finite_loss(columns)

        with (layout := self._workload.layout).together():
            summarized = summary() if group.rank == 0 else None
        scores, report, is_finite = group.decide(lambda: summarized)
        self.validated.scores |= scores
        if group.rank:
            self._leftovers.share(report)
        self.is_alone |= bool(report["unshared"]) and group.size > 1
        if not is_finite:
            raise NonFiniteError(f"The validation {qualified(source, 'loss')} is not finite")
        return True

    def _pool(self, kept: Scored) -> None:
        """Gives everyone what anyone has kept, so that it outlives the worker that scored it."""
        self._status.wait_for_others()
        held = [set(indices) for indices in self._group.gather(list(kept))]
        if any(indices != held[0] for indices in held):
            others = set.intersection(*held).union(*held[: self._group.rank])
            for some in self._group.gather({index: kept[index] for index in kept.keys() - others}):
                kept |= map_leaves(some, off_device)

    def _score(
        self, batches: Mapping[int, MicroBatch], kept: Scored, *, whole: bool
    ) -> tuple[Scored, list[dict[str, bool]]]:
        """This worker's results, and how it went for each."""
        scored: Scored = {}
        own = {"stopped": False}
        self._status.expect(self._workload.config.recovery.slow_timeout)
        with self._leftovers.of_evaluate(whole=whole) as has_left_state, self._workload.layout.together():
            loaded = self._workload.loader.load(batches.values())
            for (index, planned), batch in zip(batches.items(), loaded, strict=False):
                if self._status.stop or self._group.broken.is_set():
                    own["stopped"] = True
                    break
                scored[index] = (self._evaluate(planned, batch), map_leaves(self._metrics.take(), off_device))
                if index == 0:
                    self._preview(planned, batch)
                if len(scored) == 1 and not whole and has_left_state():
                    break
                self._status.expect(self._workload.config.recovery.slow_timeout)
            # What returns nothing must have left its scores somewhere, if only in a file.
            is_silent = any(not named for (_, named), _ in scored.values())
            is_silent &= not any(any(metrics) for _, metrics in scored.values())
            is_silent &= overrides(self._workload.task, "summarize")
            own["left_state"] = not whole and (is_silent or has_left_state())
            kept |= {} if whole or own["left_state"] else scored
        if self._workload.runtime.device.type == "cuda":
            torch.cuda.synchronize(self._workload.runtime.device)
        self._status.wait_for_others()
        return scored, self._group.gather(own)

    def _evaluate(self, planned: MicroBatch, batch: Any) -> BatchScores:
        count = self._workload.count(batch, planned.source, len(planned.indices))
        returned = self._run(self._workload.task.evaluate, planned, batch)
        if not isinstance(returned, Mapping | Tensor | numbers.Real | None):
            raise ConfigError(
                f"evaluate() must return a dict of scores or a loss, not a {type(returned).__name__}."
            )
        named = {} if returned is None else returned if isinstance(returned, Mapping) else {"loss": returned}
        scores = {name: off_device(value) for name, value in named.items()}
        for name in (name for name, value in scores.items() if not is_storable(value)):
            raise ConfigError(
                f"evaluate() must return tensors, numbers, text or lists of those, but '{name}' is "
                f"{scores[name]!r:.60}."
            )
        return count, scores

    def _preview(self, planned: MicroBatch, batch: Any) -> None:
        files = self._run(self._workload.task.preview, planned, batch)
        if not isinstance(files, Mapping):
            raise ConfigError(f"preview() must return a dict of files by name, not a {type(files).__name__}.")
        for name, data in files.items():
            if not isinstance(data, bytes | bytearray | memoryview | str):
                raise ConfigError(
                    f"preview() must give '{name}' as bytes or text, not as a {type(data).__name__}."
                )
            content = data if isinstance(data, str) else bytes(data)
            self.validated.previews[qualified(planned.source, str(name))] = content
        self._metrics.reset()

    def _run(self, method: Callable[[Any, str], Any], planned: MicroBatch, batch: Any) -> Any:
        workload = self._workload
        with workload.layout.turn(), computing(workload, planned):
            return workload.layout.run(method, workload.runtime.move(batch), planned.source)


@contextlib.contextmanager
def computing(workload: Workload, planned: MicroBatch) -> Iterator[None]:
    seeds.seed_globals(seed := seeds.derive(planned.seed, "forward"), workload.runtime.device)
    with workload.generators.borrowed(seed), workload.runtime.autocast():
        yield


def batch_size_of(workload: Workload, name: str) -> int:
    config, source = workload.config, workload.val_sources[name]
    size = source.micro_batch_size or source.batch_size or config.validation.batch_size
    return size or config.train.micro_batch_size or config.train.batch_size


def _batches_of(workload: Workload, name: str) -> list[MicroBatch]:
    config, length = workload.config, len(workload.val_sources[name].dataset)
    size = batch_size_of(workload, name)
    return validation_batches(name, length, size, config.validation.max_samples, config.train.seed)


@contextlib.contextmanager
def evaluating(task: Task) -> Iterator[None]:
    modes = {layer: layer.training for module in modules_of(task) for layer in module.modules()}
    for module in modules_of(task):
        module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        set_modes(modes)
