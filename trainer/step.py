"""One update, from top to bottom. It happens whole, or leaves the state as it was."""

import math
import numbers
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer import seeds
from trainer.bitwise import TreeSum
from trainer.buffers import Buffers
from trainer.errors import ConfigError, NonFiniteError
from trainer.gradients import AllReduceSum, GradientSum, LocalSum
from trainer.group import Group, GroupBroken
from trainer.job import Job
from trainer.plan import MicroBatch, StepPlan, share_of
from trainer.scoreboard import qualified
from trainer.state import TrainState
from trainer.tally import Tally, Terms, Votes
from trainer.vitals import Vitals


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
    def __init__(self, job: Job, state: TrainState, vitals: Vitals) -> None:
        self._job, self._state, self._vitals = job, state, vitals
        self._loss = torch.compile(job.task.loss) if job.config.train.compile else job.task.loss
        self._warm_sources: set[str] = set()
        self._batches: Iterator[Any] | None = None
        self._gradients: GradientSum = LocalSum(state.parameters)

    def attach(self, group: Group) -> None:
        """Buffers are made anew, since a broken group's collectives may yet write into the old ones."""
        self._gradients.close()
        self._group, self._tally = group, Tally(group)
        self._gradients = LocalSum(self._state.parameters)
        if self._job.config.train.bitwise:
            self._gradients = TreeSum(self._state.parameters, group)
        elif group.size > 1:
            self._gradients = AllReduceSum(self._state.parameters, group)
        self._buffers = Buffers(self._job.task.model, group)
        self.release_loader()

    def release_loader(self) -> None:
        self._batches = None

    def step(self, cast_votes: Callable[[], Votes]) -> StepResult:
        started = time.perf_counter()
        state, recovery = self._state, self._job.config.recovery
        result = StepResult(self._job.plan.step(state.step + 1))
        self._vitals.step = result.plan.step
        warm = result.plan.source in self._warm_sources
        self._allowance = recovery.hang_timeout if warm else max(recovery.hang_timeout, recovery.slow_timeout)

        self._buffers.begin_step()
        self._gradients.begin_step(result.plan.micro_batches)
        try:
            own_terms = self._accumulate(result).totals()
            state.refuse_stray_gradients()
            waiting_since = self._start_waiting()
            own_used = self._gradients.start_exchange()
            self._buffers.start_exchange()
            result.votes, used, terms = self._tally.count(cast_votes(), own_used, own_terms)
            result.communication_seconds += time.perf_counter() - waiting_since
        except GroupBroken:
            self._buffers.rewind()
            self._drop_gradients()
            raise

        # From here on no peer is needed, and every worker computes the same.
        self._vitals.expect(self._allowance)
        result.terms = {name: total / weight for name, (total, weight) in terms.items()}
        if not math.isfinite(loss := result.terms.get("loss", 0.0)):
            raise NonFiniteError(f"The training loss became {loss}")
        if self._job.customises_update:
            seeds.seed_globals(self._seed("update", result.plan.step), self._group.device)
        self._gradients.install(used)
        self._update(result)
        self._drop_gradients()
        self._buffers.commit()
        state.step += 1
        state.board.skipped_updates += result.skipped
        for name, (_, weight) in terms.items():
            state.board.add_term(qualified(result.plan.source, name), result.terms[name], weight)
        self._job.task.after_step(state.step)
        result.seconds = time.perf_counter() - started
        return result

    def _accumulate(self, result: StepResult) -> Terms:
        """Backward passes of this worker's micro-batches, for the objective Σ nᵢ·lossᵢ / Σ nᵢ."""
        job, plan, group = self._job, result.plan, self._group
        share = share_of(plan.micro_batches, group.rank, group.size)
        result.own_micro_batches = len(share)
        counts: list[float] = [end - start for start, end in zip(plan.cuts, plan.cuts[1:], strict=False)]
        batches = (self._next_batch(result) for _ in share)
        if not share:
            self._next_batch(result)
        if job.counts_itself:
            loaded, own = list(batches), [0.0] * plan.micro_batches
            for index, batch in zip(share, loaded, strict=True):
                own[index] = job.count(batch, plan.source, int(counts[index]))
            waiting_since = self._start_waiting()
            counts, batches = group.sum(own), (batch for batch in loaded)
            result.communication_seconds += time.perf_counter() - waiting_since
        result.count = sum(counts)

        terms = Terms()
        for index, batch in zip(share, batches, strict=True):
            self._vitals.expect(self._allowance)
            loss = None
            if counts[index]:
                seeds.seed_globals(self._seed("forward", plan.step, index), group.device)
                with job.runtime.autocast():
                    named = named_terms(self._loss(job.runtime.move(batch), plan.source))
                for name, mean in named.items():
                    terms.add(str(name), mean, counts[index])
                # Weighted before the backward pass, since a sum over tokens would overflow fp16.
                weight = counts[index] / result.count
                loss = self._state.scaler.scale(named["loss"] if weight == 1 else named["loss"] * weight)
                self._warm_sources.add(plan.source)
            self._gradients.backward(index, loss, last=index == share[-1])
            self._buffers.after_micro_batch(index)
        return terms

    def _update(self, result: StepResult) -> None:
        state, train = self._state, self._job.config.train
        factor = self._job.rate_factor(result.plan.step)
        for group, peak in zip(state.optimizer.param_groups, state.peak_rates, strict=True):
            group["lr"] = peak * factor
        gradients = [parameter.grad for parameter in state.parameters if parameter.grad is not None]
        if not gradients:
            return
        if scaled := state.scaler.is_enabled():
            state.scaler.scale(gradients[0].new_zeros(()))  # Initialises it on a worker that ran nothing.
            state.scaler.unscale_(state.optimizer)
        result.grad_norm = _norm(gradients)
        if math.isfinite(result.grad_norm):
            if train.clip_grad_norm and result.grad_norm > train.clip_grad_norm:
                torch._foreach_mul_(gradients, train.clip_grad_norm / (result.grad_norm + 1e-6))
            state.step_optimizer()
        elif scaled:
            result.skipped = True
        else:
            raise NonFiniteError(f"The gradient norm became {result.grad_norm}, although the loss is finite")
        state.scaler.update()

    def _next_batch(self, result: StepResult) -> Any:
        started = time.perf_counter()
        self._vitals.expect(self._allowance)
        if self._batches is None:
            self._batches = self._job.loader.load(self._own_micro_batches(result.plan.step))
        batch = next(self._batches)
        result.data_seconds += time.perf_counter() - started
        return batch

    def _own_micro_batches(self, first_step: int) -> Iterator[MicroBatch | None]:
        """None stands for a step without one, or an idle worker's prefetch would scan the whole run."""
        plan, rank, size = self._job.plan, self._group.rank, self._group.size
        for step in map(plan.step, range(first_step, self._job.total_steps + 1)):
            share = share_of(step.micro_batches, rank, size)
            yield from (plan.micro_batch(step, index) for index in share) if share else [None]

    def _start_waiting(self) -> float:
        self._vitals.wait_for_others()
        return time.perf_counter()

    def _drop_gradients(self) -> None:
        for parameter in self._state.parameters:
            parameter.grad = None

    def _seed(self, *purpose: int | str) -> int:
        return seeds.derive(self._job.config.train.seed, *purpose)


def _norm(gradients: list[Tensor]) -> float:
    norms = torch._foreach_norm(gradients)
    # Stacked, a GPU's norms take one wait. On a CPU that would only be one more operation.
    return math.hypot(*(torch.stack(norms).tolist() if norms[0].is_cuda else map(Tensor.item, norms)))


def named_terms(returned: Any) -> Mapping[str, Any]:
    named = returned if isinstance(returned, Mapping) else {"loss": returned}
    if not isinstance(named.get("loss"), Tensor):
        raise ConfigError('loss() must return a tensor, or a dict with a tensor under "loss".')
    for name, value in named.items():
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)):
            found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is {value!r:.40}"
            raise ConfigError(f"loss() must return means, but '{name}' {found}.")
    return named
