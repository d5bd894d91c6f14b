"""How many of a step's micro-batches each worker takes."""

import heapq
import itertools
from collections.abc import Sequence
from functools import lru_cache

from trainer.data.plan import share_of


@lru_cache(maxsize=256)
def shares_of(items: int, workers: int, paces: tuple[float, ...] = ()) -> tuple[range, ...]:
    """By rank: even without `paces`. Rank 0 always has the first item, whose buffers all take over."""
    if not paces:
        return tuple(share_of(items, rank, workers) for rank in range(workers))
    ends = itertools.accumulate(quickest_counts(items, paces, least_for_first=min(items, 1)), initial=0)
    return tuple(itertools.starmap(range, itertools.pairwise(ends)))


def quickest_counts(items: int, paces: Sequence[float], least_for_first: int = 0) -> list[int]:
    """Each item goes to the worker that would be done with it first."""
    counts = [least_for_first, *[0] * (len(paces) - 1)]
    queue = sorted(((counts[rank] + 1) * pace, rank) for rank, pace in enumerate(paces))
    for _ in range(items - least_for_first):
        done, rank = queue[0]
        counts[rank] += 1
        heapq.heapreplace(queue, (done + paces[rank], rank))
    return counts
