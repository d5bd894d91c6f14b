"""One update, from top to bottom. It happens whole, or leaves the state as it was.

The host reads from the device once, just before the update. Until then it only queues work.
"""

import functools
import math
import numbers
import time
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer import torch_private
from trainer.data.feed import Feed
from trainer.data.plan import MicroBatch, StepPlan, share_of
from trainer.distributed.bitwise import TreeSum
from trainer.distributed.gradients import AllReduceSum, GradientSum, LocalSum
from trainer.distributed.group import Group
from trainer.distributed.tally import Tally, Terms, Totals, Votes
from trainer.errors import ConfigError, GroupBroken, NonFiniteError
from trainer.process import seeds
from trainer.process.status import WorkerStatus
from trainer.training.buffers import Buffers
from trainer.training.scoreboard import qualified
from trainer.training.state import TrainState
from trainer.training.workload import Workload


@dataclass
class StepResult:
    plan: StepPlan
    votes: Votes = field(default_factory=Votes)
    terms: dict[str, float] = field(default_factory=dict)
    """Means over the whole step, on all workers."""
    count: float = 0.0
    grad_norm: float = 0.0
    skipped: bool = False
    own_micro_batches: int = 0
    data_seconds: float = 0.0
    """This worker's own, like the other times."""
    communication_seconds: float = 0.0
    seconds: float = 0.0


class Stepper:
    def __init__(self, workload: Workload, state: TrainState, status: WorkerStatus) -> None:
        self._workload, self._state, self._status = workload, state, status
        self._loss = (
            torch.compile(workload.task.loss) if workload.config.train.compile else workload.task.loss
        )
        self._warm_sources: set[str] = set()
        self._feed: Feed | None = None
        self._gradients: GradientSum = LocalSum(state.parameters)

    def attach(self, group: Group) -> None:
        """Buffers are made anew, since a broken group's collectives may yet write into the old ones."""
        self._gradients.close()
        self._group, self._tally = group, Tally(group)
        self._gradients = LocalSum(self._state.parameters)
        if self._workload.config.train.bitwise:
            self._gradients = TreeSum(self._state.parameters, group)
        elif group.size > 1:
            self._gradients = AllReduceSum(self._state.parameters, group)
        self._buffers = Buffers(self._workload.task.model, group)
        self.release_loader()

    def release_loader(self) -> None:
        self._feed = None

    def step(self, cast_votes: Callable[[], Votes]) -> StepResult:
        started = time.perf_counter()
        state = self._state
        result = StepResult(self._workload.plan.step(state.step + 1))
        self._status.step = result.plan.step
        self._allowance = self._allowance_for({result.plan.source})

        self._buffers.begin_step()
        self._gradients.begin_step(result.plan.micro_batches)
        try:
            own_terms = self._accumulate(result)
            state.refuse_stray_gradients()
            result.votes, used, terms, norms = self._exchange(result, own_terms, cast_votes)
        except GroupBroken:
            self._buffers.rewind()
            self._drop_gradients()
            raise

        # From here on no peer is needed, and every worker computes the same.
        self._status.expect(self._allowance)
        result.terms = {name: total / weight for name, (total, weight) in terms.items()}
        result.count = terms["loss"][1] if terms else 0.0
        # Sorted, so that its last bit does not depend on how the gradients are laid out.
        result.grad_norm = math.hypot(*sorted(norms)) / state.scaler.factor
        if not math.isfinite(loss := result.terms.get("loss", 0.0)):
            raise NonFiniteError(f"The training loss became {loss}")
        if self._workload.customises_update:
            seeds.seed_globals(self._seed("update", result.plan.step), self._group.device)
        self._gradients.install(used)
        self._update(result)
        self._drop_gradients()
        self._buffers.commit()
        state.step += 1
        state.board.skipped_updates += result.skipped
        for name, (_, weight) in terms.items():
            state.board.add_term(qualified(result.plan.source, name), result.terms[name], weight)
        self._workload.task.after_step(state.step)
        result.seconds = time.perf_counter() - started
        return result

    def _accumulate(self, result: StepResult) -> Terms:
        """Backward passes of this worker's micro-batches, for the objective Σ nᵢ·lossᵢ / Σ nᵢ."""
        workload, plan, group = self._workload, result.plan, self._group
        share = share_of(plan.micro_batches, group.rank, group.size)
        result.own_micro_batches = len(share)
        if not share:
            self._load(result, Feed.take)
        counts: list[float] = [end - start for start, end in zip(plan.cuts, plan.cuts[1:], strict=False)]
        if workload.counts_itself:
            samples, counts = counts, [0.0] * plan.micro_batches
            for loaded, index in enumerate(share, start=1):
                batch = self._load(result, functools.partial(Feed.peek, count=loaded))[-1]
                counts[index] = workload.count(batch, plan.source, int(samples[index]))
            group.start_sum(all_counts := group.to_device(counts))

        terms = self._tally.new_terms()
        for index in share:
            batch, loss = self._load(result, Feed.take), None
            self._status.expect(self._allowance)
            if counts[index]:
                seeds.seed_globals(self._seed("forward", plan.step, index), group.device)
                with workload.runtime.autocast():
                    named = named_terms(self._loss(batch, plan.source))
                for name, mean in named.items():
                    terms.add(str(name), mean, counts[index])
                # Weighted before the backward pass, since a sum over tokens would overflow fp16.
                weight: Tensor | float = counts[index] / plan.samples
                if workload.counts_itself:
                    self._await_counts(result)
                    weight = all_counts[index] / all_counts.sum()
                weight *= self._state.scaler.factor
                loss = named["loss"] * weight if workload.counts_itself or weight != 1 else named["loss"]
                self._warm_sources.add(plan.source)
            self._gradients.backward(index, loss, last=index == share[-1])
            self._buffers.after_micro_batch(index)
            if workload.loader.reads_ahead:
                self._load(result, Feed.copy_ahead, self._allowance_for(workload.plan.sources.keys()))
        return terms

    def _await_counts(self, result: StepResult) -> None:
        """The device has a forward pass to work on meanwhile, and the counts stay there."""
        if self._group.pending:
            started = time.perf_counter()
            self._status.wait_for_others()
            self._group.wait()
            self._status.expect(self._allowance)
            result.communication_seconds += time.perf_counter() - started

    def _exchange(self, result: StepResult, terms: Terms, cast_votes: Callable[[], Votes]) -> Totals:
        if self._group.size > 1:  # Alone, a device that never answers is this worker's hang.
            self._status.wait_for_others()
        stopwatch = self._workload.runtime.stopwatch()
        used = self._gradients.start_exchange()
        self._buffers.start_exchange()

        def norms() -> list[Tensor]:
            stopwatch.stop()
            gradients = self._gradients.sums()
            return [torch.stack(torch_private.foreach_norm(gradients)).double()] if gradients else []

        totals = self._tally.count(cast_votes(), used, terms, norms)
        if self._group.size > 1:
            result.communication_seconds += stopwatch.seconds()
        return totals

    def _update(self, result: StepResult) -> None:
        state, limit = self._state, self._workload.config.train.clip_grad_norm
        factor = self._workload.rate_factor(result.plan.step)
        for group, peak in zip(state.optimizer.param_groups, state.peak_rates, strict=True):
            group["lr"] = peak * factor
        gradients = [parameter.grad for parameter in state.parameters if parameter.grad is not None]
        if not gradients:
            return
        if math.isfinite(result.grad_norm):
            clipping = limit / (result.grad_norm + 1e-6) if limit and result.grad_norm > limit else 1.0
            if (correction := clipping / state.scaler.factor) != 1:
                torch_private.foreach_mul_(gradients, correction)
            state.step_optimizer()
        elif state.scaler.can_back_off:
            result.skipped = True
        else:
            raise NonFiniteError(f"The gradient norm became {result.grad_norm}, although the loss is finite")
        state.scaler.update(overflowed=result.skipped)

    def _load(self, result: StepResult, action: Callable[[Feed], Any], allowance: float | None = None) -> Any:
        started = time.perf_counter()
        self._status.expect(allowance or self._allowance)
        if self._feed is None:
            batches = self._workload.loader.load(self._own_micro_batches(result.plan.step))
            self._feed = Feed(batches, self._workload.runtime)
        loaded = action(self._feed)
        result.data_seconds += time.perf_counter() - started
        return loaded

    def _allowance_for(self, sources: Set[str]) -> float:
        """A source's first step may compile, or fill a cache."""
        recovery = self._workload.config.recovery
        warm = sources <= self._warm_sources
        return recovery.hang_timeout if warm else max(recovery.hang_timeout, recovery.slow_timeout)

    def _own_micro_batches(self, first_step: int) -> Iterator[MicroBatch | None]:
        """None stands for a step without one, or an idle worker's prefetch would scan the whole run."""
        plan, rank, size = self._workload.plan, self._group.rank, self._group.size
        for step in map(plan.step, range(first_step, self._workload.total_steps + 1)):
            share = share_of(step.micro_batches, rank, size)
            yield from (plan.micro_batch(step, index) for index in share) if share else [None]

    def _drop_gradients(self) -> None:
        for parameter in self._state.parameters:
            parameter.grad = None

    def _seed(self, *purpose: int | str) -> int:
        return seeds.derive(self._workload.config.train.seed, *purpose)


def named_terms(returned: Any) -> Mapping[str, Any]:
    named = returned if isinstance(returned, Mapping) else {"loss": returned}
    if not isinstance(named.get("loss"), Tensor):
        raise ConfigError('loss() must return a tensor, or a dict with a tensor under "loss".')
    for name, value in named.items():
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)):
            found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is {value!r:.40}"
            raise ConfigError(f"loss() must return means, but '{name}' {found}.")
    return named
