"""A gradient sum whose every bit is the same at any number of workers.

Floating-point addition depends on its order, so the order is fixed: a binary tree over the step's
micro-batches. Each worker sums the subtrees that it holds. Workers then exchange slices of those sums, each
finishes the tree for its slice, and all gather the result.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from trainer.distributed.gradients import FlatGradients, FlatLayout, in_buckets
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


def finish_tree(span: Span, sums: Mapping[Span, Tensor]) -> Tensor:
    if span in sums:
        return sums[span]
    left, right = children(span)
    return finish_tree(left, sums).add_(finish_tree(right, sums))


class TreeSum:
    def __init__(self, parameters: Sequence[Tensor], group: Group) -> None:
        self._parameters, self._group = parameters, group
        self._layouts = [FlatLayout(same, group.size) for same in in_buckets(parameters, math.inf)]
        self._root: Span = (0, 0)
        self._used: set[Tensor] = set()
        self._held: list[tuple[Span, list[FlatGradients]]] = []
        self._spare: list[list[FlatGradients]] = []

    def begin_step(self, micro_batches: int) -> None:
        self._spare += [sums for _, sums in self._held]
        self._root, self._used, self._held = (0, micro_batches), set(), []

    def backward(self, index: int, loss: Tensor | None, *, last: bool) -> None:
        if loss is not None:
            loss.backward()
        sums = self._fresh()
        for part in sums:
            part.take(self._used)
        start = index
        while self._held and len(subtrees(self._root, self._held[-1][0][0], index + 1)) == 1:
            (start, _), left = self._held.pop()
            for total, part in zip(left, sums, strict=True):
                total.flat.add_(part.flat)
            self._spare.append(sums)
            sums = left
        self._held.append(((start, index + 1), sums))

    def start_exchange(self) -> list[bool]:
        group = self._group
        shares = (group.share(self._root[1], rank) for rank in range(group.size))
        nodes = [subtrees(self._root, share.start, share.stop) for share in shares]
        own = [sums for _, sums in self._held]
        if not own:
            self._held.append((self._root, self._fresh()))
        for position, result in enumerate(self._held[0][1]):
            if [len(held) for held in nodes] == [1, 1]:
                group.start_sum(result.flat)  # One addition has no order.
            elif group.size > 1:
                self._exchange([sums[position].flat for sums in own], nodes, result.flat)
        return [parameter in self._used for parameter in self._parameters]

    def sums(self) -> list[Tensor]:
        return [view for part in self._held[0][1] for view in part.views]

    def install(self, used: Sequence[float]) -> None:
        anywhere = {parameter for parameter, users in zip(self._parameters, used, strict=True) if users}
        for part in self._held[0][1]:
            part.give(anywhere)

    def close(self) -> None:
        pass

    def _exchange(self, own: list[Tensor], nodes: list[tuple[Span, ...]], result: Tensor) -> None:
        group = self._group
        width = len(result) // group.size
        by_receiver = [flat.view(group.size, width) for flat in own]
        outgoing = torch.cat(by_receiver, dim=1).view(-1) if own else result.new_empty(0)
        spans = [span for held in nodes for span in held]
        incoming = result.new_empty(len(spans), width)
        receive = [len(held) * width for held in nodes]
        group.start_exchange(incoming.view(-1), outgoing, receive, [len(own) * width] * group.size)
        group.follow()
        group.start_gather(result, finish_tree(self._root, dict(zip(spans, incoming, strict=True))))

    def _fresh(self) -> list[FlatGradients]:
        return self._spare.pop() if self._spare else [layout.allocate() for layout in self._layouts]
