"""The training loop. It outlives its groups: after `GroupBroken`, call `train` again with the next one."""

import contextlib
import enum
import time
from typing import Protocol

from trainer.checkpoint import policy
from trainer.checkpoint.policy import Action
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.upload import Destination
from trainer.data.plan import StepPlan
from trainer.distributed.group import Group
from trainer.distributed.tally import Votes
from trainer.errors import FatalError, GroupBroken, NonFiniteError
from trainer.loop.sync import Synchronizer
from trainer.process.failures import describe_failure
from trainer.process.status import Stop, WorkerStatus
from trainer.reporting.flops import count_flops_per_sample
from trainer.reporting.reporter import Reporter
from trainer.run.catalog import Catalog, Manifest
from trainer.run.folder import Submission
from trainer.run.journal import EventLog, finite_or_none
from trainer.run.records import State
from trainer.storage.publisher import Publisher
from trainer.training.state import TrainState
from trainer.training.step import Stepper
from trainer.training.validation import validate
from trainer.training.workload import Workload


class Exit(enum.Enum):
    """Why `train` returned. It is the same on every worker, but for the last two."""

    SUCCEEDED = enum.auto()
    CANCELLED = enum.auto()
    PREEMPTED = enum.auto()
    NEWCOMERS = enum.auto()
    """Others are waiting to join."""
    LEAVING = enum.auto()
    """This worker was asked to go, and the others carry on."""
    OTHERS_LEAVING = enum.auto()


class Observer(Protocol):
    """Watches the loop from outside the task, and may pause it. The drill is one."""

    def joined(self, group: Group, step: int) -> None:
        """This worker has the state of its new group."""

    def stepped(self, group: Group, step: int) -> None: ...

    def holds(self, step: int) -> bool:
        """Whether to stand still after that step, while regrouping and saving go on."""


class Trainer:
    def __init__(
        self,
        submission: Submission,
        workload: Workload,
        status: WorkerStatus,
        publisher: Publisher,
        observer: Observer | None = None,
    ) -> None:
        run, config = submission.run, workload.config
        self.workload, self._status, self._observer = workload, status, observer
        self.events = EventLog(publisher)
        self.state = TrainState(workload)
        destination = Destination(
            run, Catalog(run.storage), self.events, config.checkpoint.keep, status.counters
        )
        # History first, so that a resume from the checkpoint leaves no gap in it.
        self._saver = Saver(destination, config.checkpoint, before_commit=publisher.flush)
        self.reporter = Reporter(
            submission, workload, self.state, self._saver, publisher, self.events, status.counters
        )
        self._meter = self.reporter.meter
        self._stepper = Stepper(workload, self.state, status)
        self._synchronizer = Synchronizer(run, workload, self.state, self._saver, self.reporter, status)
        self._group = Group()
        self._short_of_nodes_since: float | None = None
        self._voted_to_leave = False

    @property
    def has_state(self) -> bool:
        return self._status.has_state

    def train(self, group: Group) -> Exit:
        self._group = group
        self._status.generation, self._status.rank = group.generation, group.rank
        try:
            self._synchronizer.sync(group)
            self._status.has_state = True
            self._stepper.attach(group)
            if self._observer:
                self._observer.joined(group, self.state.step)
            return self._loop(group)
        except NonFiniteError:
            # Every worker is here, and the snapshot in flight is the last good state.
            with contextlib.suppress(GroupBroken):
                self._await_commit()
            raise
        finally:
            self._saver.abandon()
            self.reporter.detach()

    def save_alone(self, generation: int) -> None:
        """For a survivor whose engine will not give it another group."""
        self._group = Group(generation=generation, device=self._group.device)
        self._synchronizer.sync(self._group)
        self._save_now()

    def _loop(self, group: Group) -> Exit:
        votes = self._poll()
        while True:
            if self._validation_due() and not (votes.leaving or votes.cancelled):
                if self._over() and self.state.board.validated_step < 0:
                    self._save_now()  # Validation has never run, and a mistake in it must not cost the run.
                with self._meter.validating():
                    self._validate()
                votes = self._poll()
                continue
            if self._finished():
                return self._end("succeeded", Exit.SUCCEEDED)
            if votes.cancelled:
                return self._end("cancelled", Exit.CANCELLED)
            if votes.leaving == group.size or (votes.leaving and not group.elastic):
                return self._end("preempted", Exit.PREEMPTED)
            if votes.leaving:
                return Exit.LEAVING if self._voted_to_leave else Exit.OTHERS_LEAVING
            if votes.newcomers and not votes.saving:
                return Exit.NEWCOMERS
            self._save_if_due(votes, required=not group.enough)
            if not group.enough:
                votes = self._wait_for_nodes()
                continue
            self._short_of_nodes_since = None
            if votes.held:
                votes = self._idle()
                continue
            result = self._stepper.step(lambda: self._votes(self.state.step + 1))
            votes = result.votes
            if self._observer:
                self._observer.stepped(group, self.state.step)
            self.reporter.observe(int(votes.unwritten_rows))
            self.reporter.stepped(result)
            if self.reporter.progress.needs_flops_of(result.plan.source):
                self._count_flops(result.plan)
            self._follow_save(votes)  # Last, since the group may break in it, and the step is done.

    def _count_flops(self, step: StepPlan) -> None:
        self._status.expect(self.workload.config.recovery.slow_timeout)
        self._stepper.release_loader()
        flops = None
        try:
            flops = count_flops_per_sample(self.workload, step, [one.name for one in self.state.phases])
        except Exception as error:  # A figure is not worth a run.
            cause = describe_failure(error, WorkerStatus()).message
            self.events.record(
                "no-mfu", f"No MFU without metrics.flops_per_sample, as counting failed: {cause}"
            )
        self.reporter.progress.flops_per_sample[step.source] = flops

    def _over(self) -> bool:
        return self.state.step >= self.workload.total_steps or self.state.board.stopped_early

    def _finished(self) -> bool:
        return self._over() and not self._validation_due()

    def _validation_due(self) -> bool:
        step, settings = self.state.step, self.workload.config.validation
        if not self.workload.val_sources or self.state.board.validated_step == step:
            return False
        return (
            self._over()
            or self.workload.plan.is_due(step, settings.every)
            or (step == 0 and settings.at_start)
        )

    def _validate(self) -> None:
        step, board, settings = self.state.step, self.state.board, self.workload.config.validation
        self._status.step = step
        self._stepper.release_loader()
        self.workload.enter(step)
        with self.state.scoring():
            validated = validate(self.workload, self._group, self._status)
        if validated:
            board.add_scores(step, validated.scores, settings.best)
            if settings.early_stop and self.workload.earliest_stop <= step < self.workload.total_steps:
                board.stopped_early = board.validations_without_gain >= settings.early_stop.patience
            self._status.expect(self.workload.config.recovery.slow_timeout)
            self.state.after_validation(validated.scores)
            self.reporter.validated(validated)

    def _save_if_due(self, votes: Votes, *, required: bool) -> None:
        saver, step, settings = self._saver, self.state.step, self.workload.config.checkpoint
        best_steps = self.state.board.best_steps().values()
        upload = saver.in_flight[0] if saver.in_flight else None
        action = policy.decide(
            policy.Situation(
                saved=saver.has(self.state.version),
                required=required or self._is_permanent() or step in best_steps,
                due=bool(saver.owed or votes.save_timer_rang)
                or self.workload.plan.is_due(step, settings.every),
                uploading=upload is not None,
                upload_is_kept=upload is not None and (upload.permanent or upload.step in best_steps),
                upload_is_overdue=bool(votes.save_overdue),
            )
        )
        saver.follow(action)
        if action is Action.WAIT_THEN_SAVE:
            self._await_commit()
        if action in (Action.SAVE, Action.WAIT_THEN_SAVE):
            self._snapshot()

    def _snapshot(self) -> None:
        state = self.state
        draft = Manifest(
            generation=self._group.generation,
            step=state.step,
            serial=0,
            time=time.time(),
            permanent=self._is_permanent(),
            best=state.board.best_steps(),
            validation=finite_or_none(state.board.scores) if state.board.validated_step == state.step else {},
            identity=self.workload.identity(),
            objects=(),
        ).with_ledger(self._meter.ledger())
        self._status.expect(self.workload.config.recovery.slow_timeout)
        self._saver.save(self._group, state.state_dict(), draft, state.version)
        self._meter.charge("checkpoint")

    def _is_permanent(self) -> bool:
        return self.workload.plan.is_due(self.state.step, self.workload.config.checkpoint.permanent_every)

    def _save_now(self) -> None:
        self._save_if_due(self._poll(), required=True)
        self._await_commit()

    def _await_commit(self) -> None:
        pause = 0.002
        while self._poll().saving:
            time.sleep(pause := min(1.5 * pause, 0.1))
        self._meter.charge("checkpoint")

    def _end(self, state: State, exit: Exit) -> Exit:
        self.reporter.progress.activity = "stopping"
        self._save_now()
        self.reporter.conclude(state)
        # Nobody goes before the end is recorded, so a survivor can still do it if rank 0 dies.
        self._poll()
        return exit

    def _wait_for_nodes(self) -> Votes:
        now, patience = time.monotonic(), self.workload.config.recovery.min_nodes_timeout
        self._short_of_nodes_since = self._short_of_nodes_since or now
        if now - self._short_of_nodes_since > patience and not self._saver.in_flight:
            raise FatalError(
                f"Fewer than the minimum of {self.workload.config.resources.nodes.min} nodes were left for "
                f"{patience:.0f} s (recovery.min_nodes_timeout). The run is saved; submit it again to resume."
            )
        return self._idle()

    def _idle(self) -> Votes:
        time.sleep(0.02)
        self._meter.charge("recovery")
        return self._poll()

    def _votes(self, step: int) -> Votes:
        stop, saver = self._status.stop, self._saver
        self._voted_to_leave = stop == Stop.LEAVE
        return Votes(
            leaving=self._voted_to_leave,
            cancelled=stop == Stop.CANCEL,
            newcomers=self._group.newcomers.is_set(),
            save_timer_rang=saver.timer.rang,
            saving=saver.busy,
            save_overdue=saver.timer.overdue,
            save_error_changed=saver.error_changed,
            unwritten_rows=self.reporter.history.unwritten_count,
            held=bool(self._observer and self._observer.holds(step)),
        )

    def _poll(self) -> Votes:
        self._status.wait_for_others()
        votes = Votes(*self._group.sum(self._votes(self.state.step)))
        self.reporter.observe(int(votes.unwritten_rows))
        self._follow_save(votes)
        return votes

    def _follow_save(self, votes: Votes) -> None:
        if votes.save_error_changed:
            self._status.wait_for_others()
            self._saver.share_errors(self._group)
        self._saver.observe(bool(votes.saving))
