"""The loop's side of a save: whether one is due, checking the state for it, and going back to it."""

import contextlib
import time
from typing import Any

from trainer.checkpoint import policy
from trainer.checkpoint.policy import Action
from trainer.checkpoint.saver import Saver
from trainer.copying.background_save import BackgroundSave
from trainer.distributed.group import Group
from trainer.distributed.tally import Votes
from trainer.errors import GroupBroken
from trainer.loop.sync import Synchronizer
from trainer.loop.voting import Voter
from trainer.process.status import WorkerStatus
from trainer.reporting.reporter import Reporter
from trainer.run.catalog import Catalog, Manifest
from trainer.run.journal import finite_or_none
from trainer.storage.retry import retry_for
from trainer.training.state import TrainState
from trainer.training.workload import Workload


class Saving:
    def __init__(
        self,
        workload: Workload,
        state: TrainState,
        status: WorkerStatus,
        saver: Saver,
        synchronizer: Synchronizer,
        voter: Voter,
        reporter: Reporter,
        catalog: Catalog,
    ) -> None:
        self._workload, self._state, self._status, self._saver = workload, state, status, saver
        self._synchronizer, self._voter, self._meter = synchronizer, voter, reporter.meter
        self._events, self._catalog = reporter.events, catalog
        self.awaits_audit = False
        """The run audits, and has not audited the last step."""
        self._background: BackgroundSave | None = None
        self._was_in_doubt = False
        """The last snapshot in the background did not count, so training waits for the next."""

    @property
    def is_next(self) -> bool:
        """Whether a save will follow the coming step."""
        return self._saver.owed and not self._saver.in_flight and not self._background

    def attach(self, *, awaits_audit: bool) -> None:
        """To a new group, whose members must all go about a save in the same way."""
        self.awaits_audit, self._was_in_doubt = awaits_audit, False

    def save_if_due(self, votes: Votes, *, required: bool, before_a_step: bool = False) -> None:
        saver, step, settings = self._saver, self._state.step, self._workload.config.checkpoint
        required = required or self.is_kept()
        due = bool(saver.owed or votes.save_timer_rang) or self._workload.plan.is_due(step, settings.every)
        if not (required or due):
            return
        best_steps = self._state.board.best_steps().values()
        upload = saver.in_flight[0] if saver.in_flight else None
        action = policy.decide(
            policy.Situation(
                saved=saver.has(self._state.version),
                required=required,
                due=due,
                awaits_audit=self.awaits_audit,
                uploading=upload is not None,
                upload_is_kept=upload is not None and (upload.permanent or upload.step in best_steps),
                upload_is_overdue=bool(votes.save_overdue),
            )
        )
        saver.follow(action)
        if action is Action.WAIT_THEN_SAVE:
            self.await_commit()
        if action in (Action.SAVE, Action.WAIT_THEN_SAVE):
            # Only a routine save, since one that is found torn can be made up for a step later.
            if before_a_step and not required and not self._was_in_doubt and self._state.is_large:
                self._begin_in_background()
            else:
                self._snapshot(self._synchronizer.verified_state(self._voter.group))
            if self._voter.group.shards > 1 and self.is_kept():  # No survivor could finish it.
                self.await_commit()
            self._meter.charge("checkpoint")

    def pass_over(self) -> None:
        """In place of `save_if_due`, at a step that is not kept."""
        if self._workload.plan.is_due(self._state.step, self._workload.config.checkpoint.every):
            self._saver.owed |= not self._saver.has(self._state.version)

    def save_now(self) -> None:
        self.save_if_due(self._voter.poll(), required=True)
        self.await_commit()
        if not self._saver.has(self._state.version):  # It was void.
            self.save_now()

    def before_update(self) -> None:
        if background := self._background:
            self._status.expect(self._workload.config.recovery.slow_timeout)
            with self._meter.saving_within_a_step():
                background.wait()
            if self._voter.group.size > 1:
                self._status.wait_for_others()
            self._was_in_doubt = not background.commit()
            self._background = None

    def after_step(self) -> None:
        """However it has ended. A snapshot that was not committed stays owed."""
        if self._background:
            self._background.wait()
            self._background = None

    def reserve_memory(self, group: Group) -> None:
        """Once the optimizer has made its state."""
        config = self._workload.config
        if self._state.is_large:
            kept = bool(config.validation.best or config.checkpoint.permanent_every)
            self._saver.memory.reserve(
                group, self._saver.plan(group, self._synchronizer.own_state(), kept=kept)
            )

    def await_commit(self) -> None:
        pause = 0.002
        while self._voter.poll().saving:
            time.sleep(pause := min(1.5 * pause, 0.1))
        self._meter.charge("checkpoint")

    def roll_back(self, reason: str, *, past_unaudited: bool = False) -> None:
        """Gives up the state, so that the next group starts from a checkpoint."""
        group, self._state.is_sound = self._voter.group, False
        with contextlib.suppress(GroupBroken):
            self.await_commit()
        step = self._saver.committed[0]
        if past_unaudited:  # Every worker does it, since any may die first.
            patience = self._workload.config.checkpoint.max_age
            step = retry_for(lambda: self._catalog.discard_unaudited(group.generation), patience)
        if group.rank == 0:
            message = f"The run goes back to step {step}, since later ones may be spoiled. {reason}"
            self._events.record("rolled-back", message, step=step)

    def _begin_in_background(self) -> None:
        group, synchronizer = self._voter.group, self._synchronizer
        self._saver.owed = True
        self._background = BackgroundSave(
            self._state, synchronizer.own_state(), self._draft(), group, self._saver, synchronizer.replicas
        )

    def _snapshot(self, saved: dict[str, Any]) -> None:
        state, workload = self._state, self._workload
        is_over = state.step >= workload.total_steps or state.board.stopped_early
        is_scored = not workload.val_sources or state.board.validated_step == state.step
        self._saver.verifies_frozen = is_over and is_scored
        self._saver.save(self._voter.group, saved, self._draft(), self._state.version)
        self._was_in_doubt = False

    def _draft(self) -> Manifest:
        state, group = self._state, self._voter.group
        draft = Manifest(
            generation=group.generation,
            step=state.step,
            serial=0,
            time=time.time(),
            permanent=self._is_permanent(),
            best=state.board.best_steps(),
            validation=finite_or_none(state.board.scores) if state.board.validated_step == state.step else {},
            identity=self._workload.identity(),
            objects=(),
        ).with_ledger(self._meter.ledger())
        self._status.expect(self._workload.config.recovery.slow_timeout)
        return draft.replace(probes=self._synchronizer.nodes.record(group), unaudited=self.awaits_audit)

    def is_kept(self) -> bool:
        """Whether the last step is a permanent or a best one."""
        return self._is_permanent() or self._state.step in self._state.board.best_steps().values()

    def _is_permanent(self) -> bool:
        return self._workload.plan.is_due(self._state.step, self._workload.config.checkpoint.permanent_every)
