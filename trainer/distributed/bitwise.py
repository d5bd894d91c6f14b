"""A gradient sum whose every bit is the same at any number of workers.

Floating-point addition depends on its order, so the order is fixed: a binary tree over the step's
micro-batches. Each worker sums the subtrees that it holds. Workers then exchange slices of those sums, each
finishes the tree for its slice, and all gather the result. All that happens bucket by bucket.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from torch import Tensor

from trainer.distributed.gradients import BucketedSum, FlatGradients, FlatLayout
from trainer.distributed.group import Group

Span = tuple[int, int]
"""A node of the tree: the micro-batches from the first index up to the second."""


def children(span: Span) -> tuple[Span, Span]:
    middle = (span[0] + span[1] + 1) // 2
    return (span[0], middle), (middle, span[1])


@lru_cache(maxsize=4096)
def subtrees(span: Span, start: int, stop: int) -> tuple[Span, ...]:
    """The largest nodes below `span` that lie within start..stop, from left to right."""
    if stop <= span[0] or span[1] <= start or start == stop:
        return ()
    if start <= span[0] and span[1] <= stop:
        return (span,)
    return tuple(node for child in children(span) for node in subtrees(child, start, stop))


def nodes_held(group: Group, micro_batches: int) -> list[tuple[Span, ...]]:
    """By rank."""
    shares = (group.share(micro_batches, rank) for rank in range(group.size))
    return [subtrees((0, micro_batches), share.start, share.stop) for share in shares]


def finish_tree(span: Span, sums: Mapping[Span, Tensor]) -> Tensor:
    if span in sums:
        return sums[span]
    left, right = children(span)
    return finish_tree(left, sums).add_(finish_tree(right, sums))


class TreeSum(BucketedSum):
    def __init__(self, parameters: Sequence[Tensor], group: Group) -> None:
        super().__init__(parameters, group)
        self.attach(group)

    def attach(self, group: Group) -> None:
        self._group = group
        self._trees = [Tree(FlatLayout(bucket, group.size), group) for bucket in self._buckets]

    def begin_step(self, micro_batches: int) -> None:
        super().begin_step(micro_batches)
        self._root: Span = (0, micro_batches)
        self._nodes = nodes_held(self._group, micro_batches)
        for tree in self._trees:
            tree.clear()

    def backward(self, index: int, loss: Tensor | None, *, last: bool) -> None:
        self._index = index
        super().backward(index, loss, last=last)
        for tree in self._trees if not last else ():
            tree.add(self._root, index, self._used)

    def start_exchange(self) -> list[bool]:
        used = super().start_exchange()
        for tree in self._trees:
            tree.start_gather(self._root)
        return used

    def _send(self, bucket: int) -> None:
        if self._nodes[self._group.rank]:
            self._trees[bucket].add(self._root, self._index, self._used)
        self._trees[bucket].start_exchange(self._nodes)

    def _results(self) -> list[FlatGradients]:
        return [tree.result for tree in self._trees]


class Tree:
    """Of one bucket."""

    def __init__(self, layout: FlatLayout, group: Group) -> None:
        self._layout, self._group = layout, group
        self._held: list[tuple[Span, FlatGradients]] = []
        self._spare: list[FlatGradients] = []
        self._slices: dict[Span, Tensor] = {}
        """This worker's slice of each worker's sums."""
        self._inbox: list[Tensor] = []
        self._exchanged = 0

    @property
    def result(self) -> FlatGradients:
        return self._held[0][1]

    def clear(self) -> None:
        self._spare += [sums for _, sums in self._held]
        self._held, self._slices = [], {}

    def add(self, root: Span, index: int, used: set[Tensor]) -> None:
        """Takes that micro-batch's gradients, and sums each subtree that they complete."""

        def completes_a_subtree() -> bool:
            return bool(self._held) and len(subtrees(root, self._held[-1][0][0], index + 1)) == 1

        adding = completes_a_subtree()
        (start, _), sums = self._held.pop() if adding else ((index, index), self._fresh())
        sums.take(used, adding=adding)
        while completes_a_subtree():
            (start, _), left = self._held.pop()
            left.flat.add_(sums.flat)
            self._spare.append(sums)
            sums = left
        self._held.append(((start, index + 1), sums))

    def start_exchange(self, nodes: Sequence[Sequence[Span]]) -> None:
        """`nodes` are those that each worker holds."""
        group, own = self._group, [sums.flat for _, sums in self._held]
        if not own:
            self._held.append(((0, 0), self._fresh()))
        if group.size == 1 or list(map(len, nodes)) == [1, 1]:
            return group.start_sum(self.result.flat)  # One addition has no order.
        flat, width = self.result.flat, self._layout.length // group.size
        # Each worker's first sum, then its second, and so on, since a collective sends from one tensor.
        for turn in range(max(map(len, nodes))):
            spans = [held[turn] for held in nodes if held[turn:]]
            if turn == len(self._inbox) or len(self._inbox[turn]) < len(spans):
                self._inbox[turn : turn + 1] = [flat.new_empty(len(spans), width)]
            incoming, outgoing = self._inbox[turn][: len(spans)], own[turn] if own[turn:] else flat[:0]
            receive = [width * bool(held[turn:]) for held in nodes]
            group.start_exchange(incoming.view(-1), outgoing, receive, [receive[group.rank]] * group.size)
            self._slices |= zip(spans, incoming, strict=True)
        self._exchanged = group.started
        return None

    def start_gather(self, root: Span) -> None:
        if self._slices:
            self._group.follow(self._exchanged)
            self._group.start_gather(self.result.flat, finish_tree(root, self._slices))

    def _fresh(self) -> FlatGradients:
        return self._spare.pop() if self._spare else self._layout.allocate()
