"""Moves a state from workers that hold it to those that lack it, and to no one else.

Large tensors travel piece by piece, straight from the holders' memory. The rest goes first, in one.
"""

import collections
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.copying.landing import Landing, is_large, layout_of
from trainer.distributed.group import Group
from trainer.errors import GroupBroken
from trainer.tensors import digests, shards
from trainer.tensors.codec import flatten, unflatten

PIECE_BYTES = 16 * 2**20
PIECES_IN_FLIGHT = 3


class _Piece(NamedTuple):
    name: str
    span: slice
    """Of the tensor's bytes."""
    senders: Sequence[int]
    receivers: Sequence[int]


class Transfer:
    """All workers make one. Then the receivers `receive`, and the others `send`."""

    def __init__(
        self,
        group: Group,
        saved: Mapping[str, Any],
        *,
        holders: Sequence[int],
        receivers: Sequence[int],
        steady: Collection[int],
    ) -> None:
        """`saved` is this worker's own state, and the first holder's is the one that counts.

        The other holders help with the tensors that are in `steady` memory. A receiver is not sent the
        frozen pieces that its own state lists.
        """
        self._group, self._source, self._receivers = group, holders[0], receivers
        self._broadcasts = 1 < len(receivers) == group.size - 1
        skeleton, self._own = flatten(saved)
        large = {
            name: (*layout_of(tensor), tensor.data_ptr() in steady and tensor.device == group.device)
            for name, tensor in self._own.items()
            if is_large(tensor) and _in_memory_order(tensor).is_contiguous()
        }
        self._rest = torch.empty(0, dtype=torch.uint8)
        if group.rank == self._source:
            small = {name: tensor for name, tensor in self._own.items() if name not in large}
            self._rest = shards.pack([json.dumps(skeleton), small])
        offer = (large, saved["frozen"], len(self._rest)) if group.rank == self._source else None
        members = group.gather((offer, digests.hashed(large), list(saved["frozen"])))
        (self._large, frozen, self._rest_bytes), alike, _ = members[self._source]
        self._helpers = [rank for rank in holders if members[rank][1] == alike]
        self._has = {
            rank: {name for known in members[rank][2] for name in frozen.get(known, ())} for rank in receivers
        }

    def send(self) -> None:
        """Returns while the tensors in steady memory are on their way. Those must not change yet."""
        group = self._group
        self._pass_the_rest()
        for piece in self._pieces():
            own = (
                _bytes_of(self._own[piece.name])[piece.span]
                if group.rank in piece.senders
                else self._nothing()
            )
            # The next step may change an unsteady one, and a broadcast may write at its root too.
            is_copied = self._broadcasts or not self._large[piece.name][-1]
            if is_copied:
                group.wait(group.started - PIECES_IN_FLIGHT)
            self._start(piece, own.to(group.device, copy=is_copied))

    def receive(self, landing: Landing) -> Any:
        """The state. Its large tensors are unchecked."""
        group = self._group
        skeleton, tensors = shards.join([self._pass_the_rest()])
        for name, (shape, strides, dtype, _) in self._large.items():
            like = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            tensors[name] = self._own[name] if name in self._has[group.rank] else landing.room_for(name, like)
        # Never straight into a tensor: a broken group's collective may yet write, when that is in use again.
        free = [self._nothing()] * PIECES_IN_FLIGHT
        arriving = collections.deque[tuple[int, _Piece, Tensor]]()

        def land() -> None:
            started, piece, buffer = arriving.popleft()
            group.wait(started)
            if group.rank in piece.receivers:
                target = _bytes_of(tensors[piece.name])[piece.span]
                target.copy_(buffer[: len(target)])
            free.append(buffer)

        for piece in self._pieces():
            if not free:
                land()
            buffer, length = free.pop(), piece.span.stop - piece.span.start
            buffer = buffer if len(buffer) >= length else buffer.new_empty(length)
            self._start(piece, buffer[:length])
            arriving.append((group.started, piece, buffer))
        while arriving:
            land()
        self._own = tensors
        return unflatten(json.loads(skeleton), tensors)

    def confirm(self) -> None:
        """Waits until the receivers have exactly what the first holder has."""
        is_an_end = self._group.rank in (self._source, *self._receivers)
        self._confirm([self._own[name] for name in self._large if is_an_end])

    def bytes_sent(self) -> int:
        large = sum((one.span.stop - one.span.start) * len(one.receivers) for one in self._pieces())
        return large + int(self._rest_bytes) * len(self._receivers)

    def _pass_the_rest(self) -> Tensor:
        group = self._group
        if not self._broadcasts:
            group.connect_all_pairs()
        rest = self._rest.new_empty(self._rest_bytes) if group.rank in self._receivers else self._rest
        sent = rest.to(group.device, copy=group.rank == self._source)
        self._start(_Piece("", slice(None), [self._source], self._receivers), sent)
        group.wait()
        self._confirm([rest if group.rank == self._source else sent])
        return sent.cpu()

    def _pieces(self) -> Iterator[_Piece]:
        turn = 0
        # The steady ones last, so that a holder can leave all those to travel by themselves.
        for name, (shape, _, dtype, is_steady) in sorted(self._large.items(), key=lambda item: item[1][-1]):
            size = torch.Size(shape).numel() * dtype.itemsize
            receivers = [rank for rank in self._receivers if name not in self._has[rank]]
            for start in range(0, size if receivers else 0, PIECE_BYTES):
                turn = (turn + 1) % len(self._helpers)
                senders = [*self._helpers[turn:], *self._helpers[:turn]] if is_steady else [self._source]
                yield _Piece(name, slice(start, min(start + PIECE_BYTES, size)), senders, receivers)

    def _start(self, piece: _Piece, own: Tensor) -> None:
        group, senders = self._group, piece.senders
        if self._broadcasts:
            return group.start_broadcast(own, self._source)
        for first in range(0, len(piece.receivers), len(senders)):
            group.start_sends(dict(zip(senders, piece.receivers[first:], strict=False)), own)
        return None

    def _confirm(self, tensors: Sequence[Tensor]) -> None:
        hashes = self._group.hashes(digests.read_all(list(map(digests.checksum, tensors))))
        if any(hashes[rank] != hashes[self._source] for rank in self._receivers):
            raise GroupBroken("the state did not arrive whole")

    def _nothing(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._group.device)


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True))


def _bytes_of(tensor: Tensor) -> Tensor:
    return _in_memory_order(tensor).view(-1).view(torch.uint8)
