"""One update, from top to bottom. It happens whole, or leaves the state as it was.

The host reads from the device once in each phase, just before its update. Until then it only queues work.
"""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer import torch_private
from trainer.data.plan import StepPlan
from trainer.distributed.engine_group import default_group_hidden
from trainer.distributed.gradients import GradientSum
from trainer.distributed.group import Group
from trainer.distributed.tally import Tally, Totals, Votes
from trainer.errors import NonFiniteError
from trainer.process.status import WorkerStatus
from trainer.training.buffers import Buffers
from trainer.training.passes.audit import Audit
from trainer.training.passes.backward import Passes
from trainer.training.passes.batches import Batches
from trainer.training.passes.result import StepResult
from trainer.training.passes.warm_up import warm_up_passes
from trainer.training.saved.unsaved import loss_watched
from trainer.training.saved.values import owned
from trainer.training.scoreboard import qualified
from trainer.training.state import TrainState
from trainer.training.update.settings_watch import SettingsWatch
from trainer.training.update.updater import Phase
from trainer.training.workload import Workload

TermSums = dict[str, tuple[float, float]]
"""Each term's weighted sum and weight."""


class Update(NamedTuple):
    """A step whose passes and sums are done. It is to be applied or discarded, and neither needs a peer."""

    result: StepResult
    apply: Callable[[], None]
    discard: Callable[[], None]


class Stepper:
    def __init__(self, workload: Workload, state: TrainState, status: WorkerStatus) -> None:
        self._workload, self._state, self._status = workload, state, status
        task = workload.task
        prepared: Any = torch.compile if workload.config.train.compile else lambda method: method
        self._loss = prepared(task.loss)
        self._encode: Any = prepared(task.encode) if workload.joint_sources else None
        self._batches = Batches(workload, status)
        self._sums: dict[str | None, tuple[list[Tensor], GradientSum]] = {}
        self._group, self._summed = Group(), list[Tensor]()
        self._is_shared = self._is_settled = False
        """Whether the sums are for several workers, and whether no collective can still write to them."""
        self._tried: set[str] = set()
        """The sources of which this worker has done a step."""
        self._audit: Audit | None = None

    @property
    def has_failed_its_audit(self) -> bool:
        """Whether the last step that was tried has shown a difference, however it ended."""
        return self._audit is not None and self._audit.has_failed

    def attach(self, group: Group) -> None:
        """After a step that broke, memory is made anew, since its collectives may yet write into the old."""
        self._group, self._tally = group, Tally(group)
        if self._is_settled and self._is_shared == (group.size > 1):
            for _, gradients in self._sums.values():
                gradients.attach(group)
        else:
            self._make_sums(shared=group.size > 1)
        self._state.averaging.follow(self._state.parameters)
        self._buffers = Buffers(nn.ModuleList(self._state.attributes.modules().values()), group)
        self.release_loader()

    def warm_up(self, step: int) -> None:
        """It also makes the memory that steps in a group will need."""
        state, phases = self._state, [phase.name for phase in self._state.phases]
        state.is_as_built = False
        warm_up_passes(self._workload, self._status, step, phases, self._loss, self._encode)
        # A task's own optimizer may keep things from its first step that no hand-over replaces.
        for updater in (one for one in state.updaters if one.follows_spec):
            for parameter in state.parameters:
                parameter.grad = torch.zeros_like(parameter)
            updater.step(1.0, skipped=False)
            self._drop_gradients()
        self._make_sums(shared=True)

    def release_loader(self) -> None:
        self._batches.release_loader()

    def prepare(self) -> None:
        """Runs the next step's `before_step` ahead of it, as others have."""
        with contextlib.ExitStack() as undo:
            self._workload.enter(step := self._state.step + 1)
            self._prepare(step, undo)

    def step(
        self, cast_votes: Callable[[], Votes], before_update: Callable[[], None], *, audited: bool = False
    ) -> Update:
        """`before_update` is called once, while the first gradients are being summed."""
        started = time.perf_counter()
        workload, state = self._workload, self._state
        result = StepResult(workload.plan.step(step := state.step + 1))
        self._status.step, self._audit = step, None
        workload.enter(step)
        is_first = result.plan.source not in self._tried
        terms: TermSums = {}
        with contextlib.ExitStack() as unless_done:
            self._prepare(step, unless_done)
            if self._summed is not state.parameters:
                self._make_sums(shared=self._is_shared)
                state.averaging.follow(state.parameters)
            self._is_settled = False
            self._batches.begin_step(result, self._group)
            self._audit = Audit(workload, self._group, self._batches) if audited else None
            if state.phases[1:]:
                self._keep_copies(unless_done)
            with loss_watched(workload, state.attributes.current()) if is_first else contextlib.nullcontext():
                for phase in state.phases:
                    is_last = phase is state.phases[-1]
                    before = before_update if phase is state.phases[0] else None
                    totals = self._run(phase, result, cast_votes if is_last else Votes, before)
                    terms |= {} if is_last else self._apply(phase, result, totals)
            unless_done.callback(self._drop_gradients)
            undo = unless_done.pop_all()
        self._is_settled = True

        def apply() -> None:
            with undo:
                terms.update(self._apply(state.phases[-1], result, totals))
                undo.pop_all()
            self._finish(result, terms)
            result.seconds = time.perf_counter() - started

        return Update(result, apply, undo.close)

    def _finish(self, result: StepResult, terms: TermSums) -> None:
        workload, state, step = self._workload, self._state, result.plan.step
        is_first = result.plan.source not in self._tried
        state.step, state.prepared = step, 0
        state.scaler.update(overflowed=result.skipped)
        state.board.skipped_updates += result.skipped
        for name, (total, weight) in terms.items():
            result.terms[name] = total / weight
            state.board.add_term(qualified(result.plan.source, name), result.terms[name], weight)
        for updater in state.updaters:
            updater.after_step()
        if workload.has_after_step:
            with state.watching("after_step") if is_first else contextlib.nullcontext():
                state.run_hook("after_step", workload.task.after_step, step)
        state.averaging.update()
        state.is_sound = True
        if is_first:
            self._check_first_step(result.plan)

    def _run(
        self,
        phase: Phase,
        result: StepResult,
        cast_votes: Callable[[], Votes],
        before_update: Callable[[], None] | None,
    ) -> Totals:
        workload, state, plan = self._workload, self._state, result.plan
        parameters, gradients = self._sums[phase.name]
        if phase.name is not None:
            workload.enter(plan.step, phase.name)
        self._buffers.begin_step()
        gradients.begin_step(plan.micro_batches)
        passes = Passes(
            workload,
            self._group,
            self._status,
            self._batches,
            self._buffers,
            gradients,
            result,
            terms=self._tally.new_terms(),
            phase=phase.name,
            is_last_phase=phase is state.phases[-1],
            loss_scale=state.scaler.factor,
        )
        try:
            if self._audit:
                passes = self._audit.begin(passes, parameters, self._compute, self._drop_gradients)
            busy, waited = workload.runtime.stopwatch(), result.communication_seconds
            self._compute(passes)
            busy.stop()
            result.busy_seconds += waited - result.communication_seconds
            state.refuse_stray_gradients()
            totals = self._exchange(passes, cast_votes, before_update)
            result.busy_seconds += busy.seconds()
            if self._audit:
                self._audit.judge()
        except Exception:
            self._buffers.rewind()
            self._drop_gradients()
            raise
        return totals

    def _apply(self, phase: Phase, result: StepResult, totals: Totals) -> TermSums:
        """Updates the phase's parameters."""
        workload, state, plan = self._workload, self._state, result.plan
        parameters, gradients = self._sums[phase.name]
        result.votes, used, terms, norms = totals
        self._status.expect(self._batches.allowance)
        if "loss" in terms:
            total, result.count = terms["loss"]
            if not math.isfinite(total):
                raise NonFiniteError(f"The training loss became {total}")
        if workload.customises_update:
            workload.seed_globals("update", plan.step)
        gradients.install(used)
        # Sorted, so that its last bit does not depend on how the gradients are laid out.
        self._update(phase, parameters, math.hypot(*sorted(norms)) / state.scaler.factor, result)
        self._drop_gradients()
        self._buffers.commit()
        if phase.name is None:
            return terms
        workload.enter(plan.step)
        return {f"{phase.name}/{name}": sums for name, sums in terms.items()}

    def _compute(self, passes: Passes) -> None:
        source = passes.result.plan.source
        with default_group_hidden():
            if source in self._workload.joint_sources:
                passes.jointly(self._encode, verify=source not in self._tried)
            else:
                passes.separately(self._loss)

    def _exchange(
        self, passes: Passes, cast_votes: Callable[[], Votes], before_update: Callable[[], None] | None
    ) -> Totals:
        if self._group.size > 1:  # Alone, a device that never answers is this worker's hang.
            self._status.wait_for_others()
        stopwatch = self._workload.runtime.stopwatch()
        used = passes.gradients.start_exchange()
        norms_of_sums = self._workload.layout.norms(passes.gradients)
        self._buffers.start_exchange()
        if before_update:
            before_update()

        def norms() -> list[Tensor]:
            stopwatch.stop()
            return norms_of_sums()

        totals = self._tally.count(cast_votes(), [*used, self._buffers.resized], passes.terms, norms)
        self._buffers.finish_exchange(resized=bool(totals.used[-1]))
        if self._group.size > 1:
            passes.result.communication_seconds += stopwatch.seconds()
        return totals._replace(used=totals.used[:-1])

    def _update(self, phase: Phase, parameters: list[Tensor], norm: float, result: StepResult) -> None:
        scaler, limit = self._state.scaler, self._workload.config.train.clip_grad_norm
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        overflowed = not math.isfinite(norm)
        if overflowed and not scaler.can_back_off:
            raise NonFiniteError(f"The gradient norm became {norm}, although the loss is finite")
        self._state.is_sound = phase is not self._state.phases[-1]  # Only the earlier ones can be undone.
        clipping = limit / (norm + 1e-6) if limit and norm > limit else 1.0
        if gradients and not overflowed and (correction := clipping / scaler.factor) != 1:
            torch_private.foreach_mul_(gradients, correction)
        factor = self._workload.rate_factor(result.plan.step)
        for updater in phase.updaters:
            updater.step(factor, skipped=overflowed or not gradients)
        result.grad_norm = math.hypot(result.grad_norm, norm)
        result.skipped |= overflowed

    def _prepare(self, step: int, unless_done: contextlib.ExitStack) -> None:
        if not (before_step := self._workload.hooks.before_step):
            return
        self._status.expect(self._workload.config.recovery.slow_timeout)
        self._workload.seed_globals("before", step)
        watch = SettingsWatch(self._workload, self._state.updaters, self._state.attributes.current().values())
        self._state.prepared = 1
        self._state.run_hook("before_step", before_step, step)
        self._state.prepared = 2
        for change in watch.changes():
            unless_done.callback(change.undo)

    def _keep_copies(self, unless_done: contextlib.ExitStack) -> None:
        """A group may break between two phases. So what all but the last one change is copied first."""
        unless_done.callback(self._buffers.assign, self._buffers.copies())
        for phase in self._state.phases[:-1]:
            for parameter in self._sums[phase.name][0]:
                unless_done.callback(parameter.detach().copy_, parameter.detach().clone())
            for updater in phase.updaters:
                unless_done.callback(updater.load_state_dict, owned(updater.state_dict()))

    def _check_first_step(self, plan: StepPlan) -> None:
        self._tried.add(plan.source)
        self._state.refuse_what_needs_pickle()  # An optimizer makes its state in its first update.
        is_joint = plan.source in self._workload.joint_sources
        if plan.micro_batches > 1 and not is_joint and (changed := self._buffers.changed()):
            self._workload.warn(
                f"loss() changes buffers such as {changed[0]}, and keeps only what the first of a step's "
                "micro-batches does to them. joint_loss() sees a whole step."
            )

    def _make_sums(self, *, shared: bool) -> None:
        for _, gradients in self._sums.values():
            gradients.close()
        self._summed, self._is_shared, self._is_settled = self._state.parameters, shared, True
        for phase in self._state.phases:
            own = phase.parameters()
            parameters = [parameter for parameter in self._summed if parameter in own]
            gradients = self._workload.layout.gradient_sum(parameters, self._group, shared=shared)
            self._sums[phase.name] = (parameters, gradients)

    def _drop_gradients(self) -> None:
        for parameter in self._state.parameters:
            parameter.grad = None
