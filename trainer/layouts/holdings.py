"""Which shard of which state each worker has, and so where a group can go on from. It needs no torch."""

import collections
from collections.abc import Iterable

from trainer.run.records import Record

StateId = tuple[int, int, int]
"""The step, the last step that was validated, and the generation that made this state."""


class Holding(Record):
    shard: int
    states: tuple[StateId, ...]
    """The one that the worker has, and the next if it has all that it needs to get there alone."""


def holders_of(holdings: Iterable[Holding | None]) -> dict[StateId, set[int]]:
    """The shards that there are of each state."""
    found = collections.defaultdict[StateId, set[int]](set)
    for holding in filter(None, holdings):
        for state in holding.states:
            found[state].add(holding.shard)
    return found


def newest_whole(holdings: Iterable[Holding | None], shards: int) -> StateId | None:
    return max((state for state, held in holders_of(holdings).items() if len(held) == shards), default=None)
