"""Sums a step's gradients for the rows that a worker holds.

Within a replica, the rows of each micro-batch's gradient go to the worker that holds them. That one adds
them in the order of the micro-batches, and then sums with the holders of the same rows in other replicas.
"""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from trainer.distributed.bitwise import Tree, nodes_held
from trainer.distributed.gradients import FlatGradients, FlatLayout
from trainer.distributed.group import Group
from trainer.errors import ConfigError
from trainer.layouts.fsdp.engine import Engine


class _Bucket:
    """The trained parameters of one unit."""

    def __init__(self, name: str, parameters: Sequence[Tensor], across: Group, *, bitwise: bool) -> None:
        self.parameters, self._name, self._across = parameters, name, across
        self.rows = [one.detach() for one in parameters]
        """They carry gradients, while the parameters themselves are lent."""
        self.widths = [one.numel() for one in self.rows]
        self._tree = Tree(FlatLayout(self.rows, across.size), across) if bitwise else None
        self._flat = None if bitwise else FlatLayout(self.rows).allocate()

    @property
    def result(self) -> FlatGradients:
        return self._flat or self._tree.result  # type: ignore[union-attr]

    def begin_step(self, micro_batches: int) -> None:
        self._root, self._share = (0, micro_batches), self._across.share(micro_batches)
        self._next, self._is_empty = self._share.start, True
        if self._tree:
            self._tree.clear()

    def add(self, micro_batch: int, gradients: Tensor) -> None:
        if self._tree and micro_batch < self._next:
            raise ConfigError(
                f"The gradient of {self._name} arrives in several pieces, so its bits would depend on "
                "train.shards. Pass use_reentrant=False to activation checkpointing, or name a block in "
                "train.blocks that a pass runs once."
            )
        self._skip_to(micro_batch)
        for rows, gradient in zip(self.rows, gradients.split(self.widths), strict=True):
            rows.grad = gradient.view_as(rows)
        self._take()

    def start_exchange(self) -> None:
        self._skip_to(self._share.stop)
        if self._tree:
            return self._tree.start_exchange(nodes_held(self._across, self._root[1]))
        if self._is_empty:
            self._take()
        return self._across.start_sum(self.result.flat)

    def start_gather(self) -> None:
        if self._tree:
            self._tree.start_gather(self._root)

    def _skip_to(self, micro_batch: int) -> None:
        while self._tree and self._next < micro_batch:
            self._take()

    def _take(self) -> None:
        if self._tree:
            self._tree.add(self._root, self._next, set())
        else:
            self.result.take(set(), adding=not self._is_empty)
        self._next, self._is_empty = self._next + 1, False


class ShardedSum:
    def __init__(self, engine: Engine, parameters: Sequence[Tensor], group: Group, *, bitwise: bool) -> None:
        self._engine, self._parameters, self._bitwise = engine, parameters, bitwise
        self.attach(group)

    def attach(self, group: Group) -> None:
        self._buckets: dict[int, _Bucket] = {}
        engine, trained = self._engine, set(self._parameters)
        members = [(unit.name, unit.parameters) for unit in engine.units]
        # Parameters that are not cut go the same way, as if each worker's rows were all of them.
        for kind in dict.fromkeys(one.dtype for one in engine.whole):
            members.append(("", [one for one in engine.whole if one.dtype == kind]))
        for index, (name, some) in enumerate(members):
            if some := [one for one in some if one in trained]:
                self._buckets[index] = _Bucket(name, some, group.across, bitwise=self._bitwise)
        self._across = group.across

    def begin_step(self, micro_batches: int) -> None:
        self._used: set[Tensor] = set()
        self._engine.replica.reduce = self._reduce
        for bucket in self._buckets.values():
            bucket.begin_step(micro_batches)

    def backward(self, index: int, loss: Tensor | None, *, last: bool) -> None:
        if loss is None:
            return
        engine = self._engine
        engine.sink = functools.partial(self._send, index)
        try:
            loss.backward()
        finally:
            engine.sink = None
        for unit, bucket in self._buckets.items():
            if unit >= len(engine.units):
                found = {one: one.grad for one in bucket.parameters if one.grad is not None}
                shape = (engine.replica.group.size, -1)
                self._send(
                    index, unit, None, {one: grad.reshape(1, -1).expand(shape) for one, grad in found.items()}
                )
                for parameter in found:
                    parameter.grad = None

    def start_exchange(self) -> list[bool]:
        """It also waits for it."""
        for bucket in self._buckets.values():
            bucket.start_exchange()
        for bucket in self._buckets.values():
            bucket.start_gather()
        self._across.seal()
        return [parameter in self._used for parameter in self._parameters]

    def sums(self) -> list[Tensor]:
        """Those of uncut parameters only on the first shard, so that a norm counts them once."""
        is_first, cut = self._engine.replica.group.rank == 0, len(self._engine.units)
        buckets = [one for unit, one in self._buckets.items() if is_first or unit < cut]
        return [view for bucket in buckets for view in bucket.result.views]

    def install(self, used: Sequence[float]) -> None:
        anywhere = {parameter for parameter, users in zip(self._parameters, used, strict=True) if users}
        for bucket in self._buckets.values():
            for parameter, view in zip(bucket.parameters, bucket.result.views, strict=True):
                parameter.grad = view if parameter in anywhere else None

    def close(self) -> None:
        self._buckets = {}

    def _send(self, index: int, unit: int, packed: Tensor | None, columns: Mapping[Tensor, Tensor]) -> None:
        bucket = self._buckets.get(unit)
        self._engine.leave_unsummed(columns.keys() - set(bucket.parameters if bucket else ()))
        if bucket is None:
            return
        self._used.update(columns)
        if packed is None or list(map(id, columns)) != list(map(id, bucket.parameters)):
            shards = self._engine.replica.group.size
            pairs = zip(bucket.parameters, bucket.rows, strict=True)
            packed = torch.cat(
                [
                    columns[one] if one in columns else rows.new_zeros(shards, rows.numel())
                    for one, rows in pairs
                ],
                1,
            )
        self._engine.replica.send_gradients(unit, index, packed)

    def _reduce(self, unit: int, senders: Mapping[int, int], own: Tensor | None) -> None:
        group, bucket = self._engine.replica.group, self._buckets[unit]
        width = sum(bucket.widths)
        arrived = self._engine.scratch.take(len(senders) * width, bucket.rows[0].dtype).view(-1, width)
        receive = [width * (rank in senders) for rank in range(group.size)]
        outgoing = arrived.new_empty(0) if own is None else own.view(-1)
        group.start_exchange(arrived.view(-1), outgoing, receive, [receive[group.rank]] * group.size)
        group.follow()
        for micro_batch, gradients in zip(senders.values(), arrived, strict=True):
            bucket.add(micro_batch, gradients)
