"""Measures how fast each worker is, gives the slow ones less work, and drops a node that is of no use."""

import statistics
import time
from collections.abc import Sequence

from trainer.data.plan import StepPlan
from trainer.data.shares import quickest_counts, shares_of
from trainer.distributed.group import Group
from trainer.errors import NodeFault, Outvoted
from trainer.run.journal import EventLog
from trainer.training.passes.result import StepResult

SECONDS_PER_REVIEW, STEPS_PER_REVIEW = 2.0, 5
"""At least, so that a review costs nothing and a hiccup counts for nothing."""
SECONDS_PER_STREAMED_REVIEW = 60.0
"""New shares move a stream's lanes to other nodes, which then fetch the open blocks again."""
LEAST_GAIN, LEAST_GAIN_SECONDS = 0.1, 0.002
"""In a step's time. New shares throw away what the loader has read ahead."""
REVIEWS_PER_TRIAL = 10
"""A worker without work is not measured, so it gets another chance this often."""
REVIEWS_BEFORE_DROP, SLOWDOWN_FOR_DROP = 30, 2.0


class Balancer:
    def __init__(self, events: EventLog, *, enabled: bool, streamed: bool = False) -> None:
        self._events, self._enabled = events, enabled
        self._seconds = SECONDS_PER_STREAMED_REVIEW if streamed else SECONDS_PER_REVIEW
        self.attach(Group())

    def attach(self, group: Group) -> None:
        self._group, self._reviews = group, 0
        self._steps: dict[str, list[StepResult]] = {}
        self._known: dict[int, float] = {}
        self._useless_since: dict[int, int] = {}
        self._began = time.monotonic()

    @property
    def is_due(self) -> bool:
        is_time = time.monotonic() - self._began >= self._seconds
        return is_time and any(len(some) >= STEPS_PER_REVIEW for some in self._steps.values())

    def stepped(self, result: StepResult) -> None:
        if self._enabled and self._group.size > 1:
            self._steps.setdefault(result.plan.source, []).append(result)

    def review(self) -> bool:
        """Returns whether the shares have changed. One source counts, since another may take longer."""
        group, steps = self._group, max(self._steps.values(), key=len)
        plan = max((one.plan for one in reversed(steps)), key=lambda one: one.micro_batches)
        own = [one.busy_seconds / one.own_micro_batches for one in steps if one.own_micro_batches]
        gathered = group.gather(statistics.median(own or [0]))
        self._began, self._steps = time.monotonic(), {}
        self._reviews += 1
        # As multiples of the usual, which hold for every source.
        usual = statistics.median_low([pace for pace in gathered if pace > 0] or [1.0])
        measured = {rank: pace / usual for rank, pace in enumerate(gathered) if pace > 0}
        self._known = (self._known if self._reviews % REVIEWS_PER_TRIAL else {}) | measured
        paces = tuple(usual * self._known.get(rank, 1.0) for rank in range(group.size))
        self._drop_a_useless_node(measured, useless_among(paces, plan.micro_batches, usual))
        before, group.paces = group.paces, better_paces(group.paces, paces, plan.micro_batches)
        if group.paces != before and group.rank == 0:
            self._announce(plan, max(self._known, key=self._known.__getitem__))
        return group.paces != before

    def _drop_a_useless_node(self, measured: dict[int, float], useless: set[int]) -> None:
        group, since = self._group, self._useless_since
        for rank in measured:
            if rank in useless:
                since.setdefault(rank, self._reviews)
            else:
                since.pop(rank, None)
        for rank in sorted(useless & measured.keys()) if group.can_spare_a_node else ():
            ranks = [other for other, node in enumerate(group.nodes) if node == group.nodes[rank]]
            if all(self._reviews - since.get(other, self._reviews) >= REVIEWS_BEFORE_DROP for other in ranks):
                words = f"takes {measured[rank]:.1f} times as long as the others, who are faster without it."
                raise Outvoted(dict.fromkeys(ranks, NodeFault("slow", f"{group.nodes[rank]} {words}")))

    def _announce(self, plan: StepPlan, slowest: int) -> None:
        group = self._group
        counts = [len(group.share(plan.micro_batches, rank)) for rank in range(group.size)]
        message = "The workers have even shares again"
        if group.paces:
            message = (
                f"{group.name_of(slowest)} takes {self._known[slowest]:.1f} times as long as usual, and gets "
                f"{counts[slowest]} of {plan.micro_batches} micro-batches"
            )
        node = group.nodes[slowest] if group.paces else None
        self._events.record("balanced", message, step=plan.step, shares=counts, node=node)


def better_paces(current: tuple[float, ...], measured: tuple[float, ...], items: int) -> tuple[float, ...]:
    """Those to share by from now on. None stand for even shares."""

    def seconds(paces: tuple[float, ...]) -> float:
        shares = shares_of(items, len(measured), paces)
        return max(len(share) * pace for share, pace in zip(shares, measured, strict=True))

    best = seconds(measured)
    enough = max(best / (1 - LEAST_GAIN), best + LEAST_GAIN_SECONDS)
    if seconds(()) <= min(enough, seconds(current)):
        return ()
    return current if seconds(current) <= enough else measured


def useless_among(paces: Sequence[float], items: int, usual: float) -> set[int]:
    """The ranks that are much slower than usual, and would delay a step with even one micro-batch."""
    least = max(SLOWDOWN_FOR_DROP * usual, usual + LEAST_GAIN_SECONDS)
    return {
        rank for rank, count in enumerate(quickest_counts(items, paces)) if not count and paces[rank] >= least
    }
