"""Gives the state to workers that lack it: while all wait, or while the holders compute the next step."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from trainer.checks.replicas import Checksums, ReplicaCheck, checksums
from trainer.copying.landing import Landing
from trainer.copying.transfer import Transfer
from trainer.devices.background import Background
from trainer.distributed.group import Group
from trainer.process.status import WorkerStatus
from trainer.training.state import TrainState
from trainer.training.workload import Workload


class HandOver:
    def __init__(
        self,
        workload: Workload,
        state: TrainState,
        status: WorkerStatus,
        replicas: ReplicaCheck,
        group: Group,
        *,
        holders: Sequence[int],
        in_place: bool,
    ) -> None:
        """Of the `holders` of a shard, the first counts if they differ. `in_place` is as for a `Landing`."""
        self._workload, self._state, self._status, self._replicas = workload, state, status, replicas
        self._group, self._in_place, self._has_several = group, in_place, len(holders) > 1
        self._holders = [rank // group.shards for rank in holders if rank % group.shards == group.shard]
        """Like the receivers, those of this worker's shard, by their ranks among them."""
        self._receivers = [rank for rank in range(group.across.size) if rank not in self._holders]
        self.is_receiver = group.across.rank in self._receivers
        self.is_source = bool(self._receivers) and group.across.rank == self._holders[0]
        self.bytes_sent = 0
        self._early: Background[Checksums] | None = None

    def run(self) -> None:
        """Copies of a spoiled replica could outvote the sound ones, so the holders are compared first."""
        saved, holders = self._own_state(), self._holders
        if self._has_several and self._replicas.compare(self._group, None if self.is_receiver else saved):
            holders = holders[:1]  # Pieces from several would make a state that none of them has.
        if not self._receivers:
            return
        if self.is_receiver or self.is_source:
            saved["frozen"] = self._state.still_frozen(saved)
        transfer, arrived = self._transfer(saved, holders)
        transfer.confirm()
        if self.is_receiver:
            self._load(arrived)

    def begin(self) -> None:
        """The receivers get no micro-batches, and load the state unchecked. The step must call `finish`."""
        group = self._group
        group.paces = tuple(math.inf if rank in self._receivers else 1.0 for rank in range(group.size))
        _, arrived = self._transfer(saved := self._own_state(), self._holders)
        if self.is_receiver:
            return self._load(arrived)
        untouched = self._state.steady_memory() - self._state.exposed_memory()
        self._early = Background(group.device, functools.partial(checksums, saved, untouched))
        return None

    def finish(self) -> None:
        """Before the update. Whatever the cause of a difference, `run` deals with it.

        A piece may be torn, a holder spoiled, or the task may have changed its weights in the forward pass.
        """
        saved, known = self._own_state(), self._early.result() if self._early else None
        own = (self._replicas.hashes(saved, known), *self._state.still_frozen(saved))
        if len(set(self._group.hashes(own))) > 1:
            self.run()
            self._workload.enter(self._state.step + 1)  # Loading goes a step back.

    def _transfer(self, saved: dict[str, Any], holders: Sequence[int]) -> tuple[Transfer, Any]:
        state, group = self._state, self._group.across
        transfer = Transfer(
            group, saved, holders=holders, receivers=self._receivers, steady=state.steady_memory()
        )
        self.bytes_sent += transfer.bytes_sent()
        if self.is_receiver:
            return transfer, transfer.receive(Landing(state, saved if self._in_place else None))
        transfer.send()
        return transfer, None

    def _own_state(self) -> dict[str, Any]:
        with self._status.working(self._workload.config.recovery.slow_timeout):
            return self._state.state_dict()

    def _load(self, saved: Any) -> None:
        with self._status.working(self._workload.config.recovery.slow_timeout):
            self._state.load_state_dict(saved)
