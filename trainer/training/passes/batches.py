"""A worker's share of each step's micro-batches, and how long it may take over one."""

import contextlib
import copy
import functools
import time
from collections.abc import Callable, Iterator, Set
from typing import Any

from trainer.data.feed import Feed
from trainer.data.plan import MicroBatch
from trainer.distributed.group import Group
from trainer.errors import GroupBroken
from trainer.process.status import WorkerStatus
from trainer.training.passes.result import StepResult
from trainer.training.workload import Workload


class Batches:
    def __init__(self, workload: Workload, status: WorkerStatus) -> None:
        self._workload, self._status = workload, status
        self._warm_sources: set[str] = set()
        self._feed: Feed | None = None
        self._reads_ahead = workload.loader.reads_ahead

    def release_loader(self) -> None:
        self._feed = None

    def begin_step(self, result: StepResult, group: Group) -> None:
        self._result, self._group, self._first_step = result, group, result.plan.step
        self._carried: dict[int, dict[str, Any]] = {}
        if self._reads_ahead != self._workload.loader.reads_ahead:
            self._reads_ahead, self._feed = False, None
        self.share = group.share(result.plan.micro_batches)
        self.allowance = self._allowance_for({result.plan.source})
        result.own_micro_batches = len(self.share)
        if not self.share:
            self._load(Feed.take)

    def of_rank(self, rank: int) -> "Batches":
        """That worker's in this step. They are read at once, since the loader serves one reader."""
        other, plan = copy.copy(self), self._result.plan
        other.share, other._carried = self._group.share(plan.micro_batches, rank), {}
        self._status.expect(self.allowance * max(1, len(other.share)))
        loaded = self._workload.loader.load([self._workload.plan.micro_batch(plan, i) for i in other.share])
        other._feed, self._feed = Feed(iter(list(loaded)), self._workload.runtime), None
        self._first_step = plan.step + (not self.share)
        return other

    def counts(self) -> list[float]:
        """Of each micro-batch. Where the task counts, those of other workers are 0."""
        plan = self._result.plan
        samples = [end - start for start, end in zip(plan.cuts, plan.cuts[1:], strict=False)]
        if not self._workload.counts_itself:
            return list(samples)
        counts = [0.0] * plan.micro_batches
        for loaded, index in enumerate(self.share, start=1):
            batch = self._load(functools.partial(Feed.peek, count=loaded))[-1]
            counts[index] = self._workload.count(batch, plan.source, samples[index])
        return counts

    def get(self, index: int, *, last_use: bool) -> Any:
        if self._group.broken.is_set():  # The step cannot count, and the rest of it may take long.
            raise GroupBroken
        batch = self._load(Feed.take if last_use else lambda feed: feed.copy_of(self.share.index(index)))
        self._status.expect(self.allowance)
        return batch

    @contextlib.contextmanager
    def carrying(self, index: int) -> Iterator[None]:
        """What one phase sets on the task (`self.fake`, say), the next finds for the same micro-batch."""
        attributes, carried = vars(self._workload.task), self._carried.setdefault(index, {})
        attributes.update(carried)
        before = dict(attributes)
        yield
        new = {name: value for name, value in attributes.items() if value is not before.get(name)}
        # Not a number, which may be a count of all of them.
        carried |= {name: value for name, value in new.items() if not isinstance(value, int | float)}

    def computed(self) -> None:
        self._warm_sources.add(self._result.plan.source)

    def copy_ahead(self) -> None:
        if self._workload.loader.reads_ahead:
            self._load(Feed.copy_ahead, self._allowance_for(self._workload.plan.sources.keys()))

    def _load(self, action: Callable[[Feed], Any], allowance: float | None = None) -> Any:
        started = time.perf_counter()
        self._status.expect(allowance or self.allowance)
        if self._feed is None:
            batches = self._workload.loader.load(self._own_micro_batches(self._first_step))
            self._feed = Feed(batches, self._workload.runtime)
        loaded = action(self._feed)
        self._result.data_seconds += time.perf_counter() - started
        return loaded

    def _allowance_for(self, sources: Set[str]) -> float:
        """A source's first step may compile, or fill a cache."""
        recovery = self._workload.config.recovery
        warm = sources <= self._warm_sources
        return recovery.hang_timeout if warm else max(recovery.hang_timeout, recovery.slow_timeout)

    def _own_micro_batches(self, first_step: int) -> Iterator[MicroBatch | None]:
        """None stands for a step without one, or an idle worker's prefetch would scan the whole run."""
        plan = self._workload.plan
        for step in map(plan.step, range(first_step, self._workload.total_steps + 1)):
            share = self._group.share(step.micro_batches)
            yield from (plan.micro_batch(step, index) for index in share) if share else [None]
