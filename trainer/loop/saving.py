"""The loop's side of a save: whether one is due, checking the state for it, and going back to it."""

import contextlib
import time
from typing import Any

from trainer.checkpoint import policy
from trainer.checkpoint.policy import Action
from trainer.checkpoint.saver import Saver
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

    def save_if_due(self, votes: Votes, *, required: bool) -> None:
        saver, step, settings = self._saver, self._state.step, self._workload.config.checkpoint
        best_steps = self._state.board.best_steps().values()
        upload = saver.in_flight[0] if saver.in_flight else None
        action = policy.decide(
            policy.Situation(
                saved=saver.has(self._state.version),
                required=required or self._is_permanent() or step in best_steps,
                due=bool(saver.owed or votes.save_timer_rang)
                or self._workload.plan.is_due(step, settings.every),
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
            self._snapshot(self._synchronizer.verified_state(self._voter.group))

    def save_now(self) -> None:
        self.save_if_due(self._voter.poll(), required=True)
        self.await_commit()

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

    def _snapshot(self, saved: dict[str, Any]) -> None:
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
        draft = draft.replace(probes=self._synchronizer.nodes.record(group), unaudited=self.awaits_audit)
        self._saver.save(group, saved, draft, state.version)
        self._meter.charge("checkpoint")

    def _is_permanent(self) -> bool:
        return self._workload.plan.is_due(self._state.step, self._workload.config.checkpoint.permanent_every)
