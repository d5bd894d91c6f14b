"""The training loop. It outlives its groups: after `GroupBroken`, call `train` again with the next one."""

import contextlib
import enum
import socket
import time
from typing import NoReturn, Protocol

from trainer.checkpoint.saver import Saver
from trainer.checkpoint.upload import Destination
from trainer.copying.handover import HandOver
from trainer.data.plan import StepPlan
from trainer.distributed.group import Group
from trainer.distributed.tally import Votes
from trainer.errors import (
    CheckpointError,
    DisagreementError,
    FatalError,
    GroupBroken,
    NodeFault,
    NonFiniteError,
    Outvoted,
    StateDiscarded,
)
from trainer.layouts.commits import Change
from trainer.layouts.holdings import Holding
from trainer.loop.balancer import Balancer
from trainer.loop.halving import Halver
from trainer.loop.saving import Saving
from trainer.loop.sync import Synchronizer
from trainer.loop.voting import Voter
from trainer.process.failures import describe_failure
from trainer.process.status import Stop, WorkerStatus
from trainer.reporting.flops import count_flops_per_sample
from trainer.reporting.reporter import Reporter
from trainer.run.catalog import Catalog
from trainer.run.folder import Submission
from trainer.run.journal import EventLog
from trainer.run.records import Claim, State
from trainer.storage.publisher import Publisher
from trainer.training.passes.audit import is_audited
from trainer.training.state import TrainState
from trainer.training.step import Stepper, Update
from trainer.training.validation import Validated, validate
from trainer.training.workload import Workload

FIRST_CHECKS = (1, 3, 10)
"""The steps after which replicas are compared, so that a task that parts them does not run until a save."""


class Exit(enum.Enum):
    """Why `train` returned. It is the same on every worker, but for the last two."""

    SUCCEEDED = enum.auto()
    CANCELLED = enum.auto()
    PREEMPTED = enum.auto()
    NEWCOMERS = enum.auto()
    """Others are waiting to join."""
    LEAVING = enum.auto()
    """This worker was asked to go or has failed, and the others carry on."""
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
        node: str | None = None,
    ) -> None:
        run, config = submission.run, workload.config
        self.workload, self._status, self._observer = workload, status, observer
        self._submission = submission
        self.events = EventLog(publisher)
        self.state = TrainState(workload)
        destination = Destination(
            run, Catalog(run.storage), self.events, config.checkpoint.keep, status.counters
        )
        # History first, so that a resume from the checkpoint leaves no gap in it.
        self._saver = Saver(destination, config.checkpoint, before_commit=lambda: publisher.flush("history"))
        self.reporter = Reporter(
            submission, workload, self.state, self._saver, publisher, self.events, status.counters
        )
        self._meter = self.reporter.meter
        self._stepper = Stepper(workload, self.state, status)
        self._synchronizer = Synchronizer(
            submission,
            workload,
            self.state,
            self._saver,
            self.reporter,
            status,
            node or socket.gethostname(),
            self._stepper.prepare,
        )
        self._commits = self._synchronizer.commits
        train = config.train
        balances = train.bitwise and train.shards == 1 if train.balance is None else train.balance
        streamed = any(shape.layout for shape in workload.plan.sources.values())
        self._balancer = Balancer(self.events, enabled=balances, streamed=streamed)
        holds = observer.holds if observer else lambda _: False
        self.voter = Voter(submission, self.state, status, self._saver, self.reporter, self._balancer, holds)
        self._saving = Saving(
            workload,
            self.state,
            status,
            self._saver,
            self._synchronizer,
            self.voter,
            self.reporter,
            destination.catalog,
        )
        self._halver = Halver(submission, workload, status, self.events)
        self._group = Group()
        self._hand_over: HandOver | None = None
        """One that the next step finishes."""
        self._sources_in_group: set[str] = set()
        """Those of which this group has done a step."""
        self._short_of_nodes_since: float | None = None

    @property
    def has_state(self) -> bool:
        return self._status.has_state and self.state.is_sound

    @property
    def holding(self) -> Holding | None:
        return self._commits.holding if self.has_state and self.workload.layout.shards > 1 else None

    def warm_up(self, step: int) -> None:
        """Does what makes a first step slow, such as compiling, on samples of the steps up to that one.

        It spoils the state, so it is for a worker that is about to get another's.
        """
        try:
            self._stepper.warm_up(step)
            size, device = self.workload.config.resources.most_workers, self.state.device
            self._saving.reserve_memory(Group(rank=size - 1, size=size, device=device, local_rank=size - 1))
        except Exception as error:  # If it matters, a real step will meet it too.
            cause = describe_failure(error, WorkerStatus()).message
            self.events.record(
                "no-warm-up", f"A new worker joins without warming up, as that failed: {cause}"
            )

    def train(self, group: Group) -> Exit:
        self._status.generation, self._status.rank = group.generation, group.rank
        try:
            self._enter(group)
            if not (self._hand_over and self._hand_over.is_receiver):
                self._take_part(group)
            self._stepper.attach(group)
            return self._loop_or_save(group)
        except Outvoted as outvoted:
            self._obey(outvoted)
        except GroupBroken:
            self._refuse_to_go_back()
            raise
        finally:
            self._saver.abandon()
            self.reporter.detach()

    def withdraw(self, error: Exception) -> bool:
        """After an error. Returns whether this worker has steps that may exist nowhere else.

        Then it trains no more. Its next group only makes sure that others have them, or saves them.
        """
        is_hopeless = isinstance(error, CheckpointError | NodeFault | StateDiscarded)
        if is_hopeless or not self.has_state or self._saver.committed[0] >= self.state.step:
            return False
        self.voter.has_failed = True
        self.voter.has_failed_for_good = describe_failure(error, self._status).kind != "exception"
        return True

    def save_alone(self, after: int, *, stopping: bool = False) -> Exit | None:
        """For those who will get no group after that generation, or not in time. The first one saves.

        When `stopping` as it was told to, it also records how the run has ended, and returns that.
        """
        claim = Claim(submission=self._submission.number)
        if (
            not self.has_state
            or self._group.shards > 1
            or not self._submission.run.claim_generation(after + 1, claim)
        ):
            return None
        try:
            self._enter(Group(generation=after + 1, device=self._group.device))
            if stopping:
                return self._end("cancelled" if self._status.stop == Stop.CANCEL else "preempted")
            self._saving.save_now()
            return None
        finally:
            self.reporter.detach()

    def _enter(self, group: Group) -> None:
        self._group = self.voter.group = group
        self._hand_over, may_step = None, group.enough and self._may_step_at_once()
        self._hand_over = self._synchronizer.sync(
            group, may_step=may_step, deadly_steps=self.voter.deadly_steps
        )
        self._balancer.attach(group)
        self._saving.attach(awaits_audit=self._is_unaudited(self.state.step))
        self._sources_in_group = set()

    def _may_step_at_once(self) -> bool:
        """Whether a newcomer could sit the next step out, and be checked once, before the update."""
        is_simple = not (self.state.phases[1:] or self.workload.config.recovery.audit_every)
        if not (self.state.is_large and is_simple and self._group.shards == 1):
            return False
        votes = self.voter.cast(self.state.step)
        if votes.leaving or votes.cancelled or votes.save_first:
            return False
        is_busy = votes.held or self._over() or self._validation_due() or self._saving.is_kept()
        return not (self._synchronizer.lineage and is_busy)

    def _take_part(self, group: Group) -> None:
        self._synchronizer.lineage, self._status.has_state = group.generation, True
        if self._observer:
            self._observer.joined(group, self.state.step)

    def _loop_or_save(self, group: Group) -> Exit:
        try:
            return self._loop(group)
        except (NonFiniteError, DisagreementError):
            # Every worker is here. The check before a save may yet show that one of them is to blame.
            with contextlib.suppress(GroupBroken):
                self._saving.await_commit()
                if self.state.is_sound:
                    self._saving.save_now()
            raise
        except Exception as error:
            # A spoiled state cannot be saved afterwards, but the snapshot from before it is sound.
            if not self.state.is_sound and not isinstance(error, GroupBroken | Outvoted):
                self._status.wait_for_others()
                self._saver.finish_share(self.workload.config.recovery.grace_period)
            raise

    def _loop(self, group: Group) -> Exit:
        if self._hand_over:  # A poll would wait for the pieces that are on their way.
            self._saving.pass_over()
        votes = self._step(group) if self._hand_over else self.voter.poll()
        while True:
            if votes.leaving and group.shards > 1 and self._saver.committed != self.state.version:
                self._saving.save_now()  # Who leaves may take the last copy of a shard along.
                votes = self.voter.poll()
            if votes.failed:
                if votes.save_first or votes.leaving == group.size:
                    self._saving.save_now()
                return self._part()
            if self._validation_due() and not (votes.leaving or votes.cancelled):
                if self._over() and self.state.board.validated_step < 0:
                    self._saving.save_now()  # Validation has never run, and must not cost the run.
                with self._meter.validating():
                    self._validate()
                votes = self.voter.poll()
                continue
            if self._finished():
                return self._end("succeeded")
            if votes.cancelled:
                return self._end("cancelled")
            if votes.leaving == group.size or (votes.leaving and not group.elastic):
                return self._end("preempted")
            if votes.leaving:
                return self._part()
            if votes.newcomers and not votes.saving:
                return Exit.NEWCOMERS
            if votes.save_first:
                self._saving.save_now()
            self._saving.save_if_due(votes, required=not group.enough, before_a_step=not votes.held)
            if not group.enough:
                votes = self._wait_for_nodes()
                continue
            self._short_of_nodes_since = None
            votes = self._idle() if votes.held else self._step(group)

    def _step(self, group: Group) -> Votes:
        step = self.state.step + 1
        audited = is_audited(self.workload, step, before_a_save=self._saving.is_next)
        self.reporter.profiler.stepping(step)
        try:
            update = self._stepper.step(lambda: self.voter.cast(step), self._before_update, audited=audited)
        except Exception as error:
            if (
                self._stepper.has_failed_its_audit
                and group.shards > 1
                and isinstance(error, Outvoted | DisagreementError)
            ):
                self._synchronizer.verified_state(group)  # One spoiled shard makes its whole replica err.
            if self._stepper.has_failed_its_audit and self._saving.awaits_audit:
                self._saving.roll_back(f"The audit of step {step} has failed.", past_unaudited=True)
                if isinstance(error, GroupBroken):
                    raise StateDiscarded("An audit failed, and a worker was lost meanwhile.") from None
            raise
        finally:
            self._saving.after_step()
        result, version = update.result, (step, self.state.board.validated_step)
        self._commits.commit(
            group, Change(version, lambda: self._apply(update, group, audited), update.discard)
        )
        if self.reporter.profiler.stepped():
            self._status.expect(self.workload.config.recovery.slow_timeout)
            self.reporter.profiler.finish()
        if result.plan.source not in self._sources_in_group:
            self._count_flops(result.plan)
            if not self._sources_in_group:
                self._saving.reserve_memory(group)
            self._sources_in_group.add(result.plan.source)
        # The group may break in any of these, and the step is done.
        self.voter.follow(result.votes)
        if step in FIRST_CHECKS and group.size > 1:
            self._synchronizer.verified_state(group)
        if result.votes.paces_due:
            self._status.wait_for_others()
            if self._balancer.review():
                self._stepper.release_loader()
        return result.votes

    def _apply(self, update: Update, group: Group, audited: bool) -> None:
        update.apply()
        result, step = update.result, self.state.step
        if hand_over := self._hand_over:
            self._hand_over, group.paces = None, ()
            self._stepper.release_loader()
            if hand_over.is_receiver:
                self._take_part(group)
        self._saving.awaits_audit = self._is_unaudited(step) and not audited
        if self._observer:
            self._observer.stepped(group, step)
        self.reporter.observe(int(result.votes.unwritten_rows))
        self.reporter.stepped(result)
        self._balancer.stepped(result)

    def _before_update(self) -> None:
        """Finishes what was copying the state while the step only read it."""
        if self._hand_over:
            self._hand_over.finish()
        self._saving.before_update()

    def _is_unaudited(self, step: int) -> bool:
        return bool(
            self.workload.config.recovery.audit_every and step and not is_audited(self.workload, step)
        )

    def _part(self) -> Exit:
        # Who goes with a spoiled replica would take the evidence along.
        self._synchronizer.verified_state(self._group)
        return Exit.LEAVING if self.voter.voted_to_leave else Exit.OTHERS_LEAVING

    def _obey(self, outvoted: Outvoted) -> NoReturn:
        rank, reason = self._group.rank, str(next(iter(outvoted.faults.values())))
        if outvoted.taints_state:
            self._saving.roll_back(reason)
        if rank in outvoted.faults:
            raise outvoted.faults[rank] from None
        self._refuse_to_go_back()
        raise GroupBroken if self.state.is_sound else StateDiscarded(reason) from None

    def _refuse_to_go_back(self) -> None:
        """The next group's state may be older, and loading it would not undo all that this one's has set."""
        if self._hand_over and self._hand_over.is_receiver:
            raise StateDiscarded("The group broke before this worker's new state was checked.") from None

    def _count_flops(self, step: StepPlan) -> None:
        with self.workload.layout.together():
            if not self.reporter.progress.needs_flops_of(step.source):
                return
            self._status.expect(self.workload.config.recovery.slow_timeout)
            self._stepper.release_loader()
            flops = None
            try:
                flops = count_flops_per_sample(self.workload, step, [one.name for one in self.state.phases])
            except GroupBroken:
                raise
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
        step = self.state.step
        self._status.step = step
        self._stepper.release_loader()
        self.workload.enter(step)
        with self.state.scoring():
            validated = validate(self.workload, self.state, self._group, self._status)
        if validated:
            # An audit would catch a spoiled replica at the next step, and keep the scores that it gave.
            if self.workload.config.recovery.audit_every and self._group.size > 1:
                self._synchronizer.verified_state(self._group)
            # Before the scores enter the state, since the group may break here.
            is_halved = self._halver.stops(self._group, step, validated.scores)
            self._commits.commit(self._group, Change((step, step), lambda: self._score(validated, is_halved)))

    def _score(self, validated: Validated, is_halved: bool) -> None:
        step, board, settings = self.state.step, self.state.board, self.workload.config.validation
        board.add_scores(step, validated.scores, settings.best)
        if settings.early_stop and self.workload.earliest_stop <= step < self.workload.total_steps:
            board.stopped_early = board.validations_without_gain >= settings.early_stop.patience
        board.stopped_early |= is_halved
        self._status.expect(self.workload.config.recovery.slow_timeout)
        self.state.after_validation(validated.scores)
        self.reporter.validated(validated)

    def _end(self, state: State) -> Exit:
        self.reporter.progress.activity = "stopping"
        self._saving.save_now()
        self.reporter.conclude(state)
        # Nobody goes before the end is recorded, so a survivor can still do it if rank 0 dies.
        self.voter.poll()
        return Exit[state.upper()]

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
        return self.voter.poll()
