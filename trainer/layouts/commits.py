"""A sharded state changes on all of its workers or on none.

A worker that is left behind cannot copy a peer's state, since that peer may hold another shard. So each
first gets all that it needs to make the change alone, and only then joins one last sum. If that returns
anywhere, everyone is ready. Those for whom it does not return keep the change until their next group.
"""

from collections.abc import Callable
from typing import NamedTuple

from trainer.checkpoint.saver import Version
from trainer.distributed.group import Group
from trainer.layouts.holdings import Holding, StateId, holders_of, newest_whole


class Change(NamedTuple):
    version: Version
    """What the state's becomes."""
    apply: Callable[[], object]
    """It needs no peer."""
    discard: Callable[[], object] = lambda: None


class Settled(NamedTuple):
    state: StateId | None
    """The newest of which the group has every shard."""
    is_held: bool
    """Whether this worker has its shard of that."""
    lacking: tuple[int, list[int]] | None
    """The furthest step that any member has reached, and its shards that none has, if there are such."""


class Commits:
    def __init__(self, version: Callable[[], Version]) -> None:
        self._version = version
        self._shard = self._origin = 0
        self._pending: tuple[StateId, Change] | None = None

    @property
    def holding(self) -> Holding:
        pending = [self._pending[0]] if self._pending else []
        return Holding(shard=self._shard, states=((*self._version(), self._origin), *pending))

    def took_state(self, shard: int, origin: int) -> None:
        """From a peer, a checkpoint or the task. `origin` is the generation that made it."""
        self._shard, self._origin = shard, origin

    def commit(self, group: Group, change: Change) -> None:
        if group.shards > 1:
            self._pending = ((*change.version, group.generation), change)
            group.sum([0])
            self._pending = None
        self._apply(change, group.generation)

    def settle(self, group: Group, *, has_state: bool) -> Settled:
        """Applies or discards what is pending, whichever leads to the newest whole state."""
        own = self.holding.encode() if has_state else None
        everyone = [one and Holding.model_validate_json(one) for one in group.gather(own)]
        seated = [
            one if one and one.shard == rank % group.shards else None for rank, one in enumerate(everyone)
        ]
        newest, holding = newest_whole(seated, group.shards), seated[group.rank]
        pending, self._pending = self._pending, None
        if pending and holding and pending[0] == newest:
            self._apply(pending[1], newest[-1])
        elif pending:
            pending[1].discard()
        lacking = None
        if furthest := max((one.states[0] for one in everyone if one), default=None):
            absent = sorted(set(range(group.shards)) - holders_of(everyone)[furthest])
            lacking = (furthest[0], absent) if absent else None
        return Settled(newest, bool(holding and newest in holding.states), lacking)

    def _apply(self, change: Change, generation: int) -> None:
        try:
            change.apply()
        finally:
            if self._version() == change.version:
                self._origin = generation
