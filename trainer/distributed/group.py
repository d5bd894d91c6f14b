"""The workers that train together, and collectives among them that can be walked away from.

Every collective is started asynchronously and waited for in short slices. A worker that is no neighbour of
a dead peer gets no error from the backend, so between slices it looks at `broken`.

A collective can also complete with garbage, when a peer aborts it. So no result counts until a `sum` that was
started after it has returned: each ends with a seal, to which every worker adds the sum's serial number.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import Work

from trainer import torch_private
from trainer.data.shares import shares_of
from trainer.distributed.nccl import Nccl
from trainer.errors import GroupBroken
from trainer.tensors import digests, shards

_SLICE = timedelta(milliseconds=20)
_POLL_SECONDS = 5e-5
LEAST_BROADCAST = 2**20
"""From this many bytes a worker, gloo's all-gather is slower than a broadcast from each, since it copies."""
_LEAST_COLLECTED = 2**21
"""Fewer bytes are gathered by all, which spares NCCL the connections between all pairs."""


class Parts(NamedTuple):
    """The smaller groups that a worker of a sharded run is in."""

    replica: "Group"
    """The workers that hold one copy of the model between them, by shard."""
    hosts: "Group"
    """The same ones, for what their hosts tell each other without waiting for a device."""
    across: "Group"
    """The holders of this worker's shard, by replica."""


@dataclass
class Group:
    rank: int = 0
    size: int = 1
    generation: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    backend: Any = None
    """A gloo backend of `torch.distributed`, or an `Nccl`. A group of one needs none."""
    elastic: bool = False
    """Whether the others can go on when one leaves."""
    enough: bool = True
    """Whether it has the run's minimum of nodes."""
    can_spare_a_node: bool = False
    nodes: Sequence[str] = ()
    """The name of each rank's node."""
    paces: tuple[float, ...] = ()
    """Each rank's seconds for a micro-batch, if they are to have unequal shares."""
    cause: str | None = None
    """Why the group before this one ended, if this worker knows."""
    broken: threading.Event = field(default_factory=threading.Event)
    newcomers: threading.Event = field(default_factory=threading.Event)
    pending: list[Work] = field(default_factory=list)
    local_rank: int = 0
    """Its place among the members on its node."""
    closed: threading.Event = field(default_factory=threading.Event)
    """Set when an engine's group, which outlives the training, needs no more watching."""
    shards: int = 1
    """Each run of that many ranks is a replica."""
    parts: Parts | None = None
    waiting_since: float | None = field(default=None, init=False)
    """None unless this worker is waiting for a collective."""
    started: int = field(default=0, init=False)
    """How many collectives it has started."""
    _sums: int = field(default=0, init=False)
    _has_all_pairs: bool = field(default=False, init=False)

    @property
    def shard(self) -> int:
        return self.rank % self.shards

    @property
    def across(self) -> "Group":
        """The workers that hold the same state as this one."""
        return self.parts.across if self.parts else self

    @property
    def family(self) -> list["Group"]:
        """Itself and its parts."""
        return list({id(one): one for one in (self, *(self.parts or ()))}.values())

    @property
    def held_up_since(self) -> float | None:
        """`waiting_since`, in whichever of its `family` this worker waits."""
        return max(filter(None, (one.waiting_since for one in self.family)), default=None)

    def split(self, shards: int, connect: Callable[["Group", str, range, bool], None]) -> None:
        """`connect` gives a part its backend. It gets a name, the ranks, and whether it is for the hosts."""

        def part(name: str, ranks: range, *, for_hosts: bool = False) -> Group:
            device = torch.device("cpu") if for_hosts else self.device
            group = Group(ranks.index(self.rank), len(ranks), self.generation, device, broken=self.broken)
            if group.size > 1:
                connect(group, f"{name}-{ranks.start}", ranks, for_hosts)
            return group

        self.shards = shards
        replica = part("replica", ranks := self.replica_of(self.rank))
        hosts = part("hosts", ranks, for_hosts=True) if isinstance(replica.backend, Nccl) else replica
        self.parts = Parts(replica, hosts, part("across", range(self.shard, self.size, shards)))

    def replica_of(self, rank: int) -> range:
        """The ranks that hold one copy of the model together with that one."""
        return range(first := rank - rank % self.shards, first + self.shards)

    def share(self, items: int, rank: int | None = None) -> range:
        """This worker's items, or another rank's. A replica's are consecutive, and are dealt out in turn."""
        replica, shard = divmod(self.rank if rank is None else rank, self.shards)
        return shares_of(items, self.size // self.shards, self.paces)[replica][shard :: self.shards]

    def name_of(self, rank: int) -> str:
        """Its node's, unless that has several workers."""
        node = self.nodes[rank]
        return node if self.nodes.count(node) == 1 else f"rank {rank} on {node}"

    def start_sum(self, tensor: Tensor) -> None:
        self._start(lambda backend: backend.allreduce([tensor]))

    def start_broadcast(self, tensor: Tensor, root: int) -> None:
        self._start(lambda backend: backend.broadcast(tensor, root))

    def start_gather(self, output: Tensor, own: Tensor) -> None:
        if isinstance(self.backend, Nccl) or own.nbytes < LEAST_BROADCAST:
            return self._start(lambda backend: torch_private.all_gather(backend, output, own))
        parts = output.view(self.size, -1)
        parts[self.rank].copy_(own)
        for rank, part in enumerate(parts):
            self.start_broadcast(part, rank)
        return None

    def start_exchange(self, output: Tensor, own: Tensor, receive: list[int], send: list[int]) -> None:
        self._start(lambda backend: backend.alltoall_base(output, own, receive, send))

    def start_sends(self, routes: Mapping[int, int], own: Tensor) -> None:
        """`routes` are receivers by their senders, each rank once at most. Others leave `own` alone."""
        receive, send = [0] * self.size, [0] * self.size
        for sender, receiver in routes.items():
            receive[sender], send[receiver] = (len(own) * (self.rank == end) for end in (receiver, sender))
        # Not a plain send: gloo closes the connection if a wait for one of those times out.
        nothing = own.new_empty(0)
        self.start_exchange(own if any(receive) else nothing, own if any(send) else nothing, receive, send)

    def wait(self, started: int | None = None) -> None:
        """Until everything is done that was started, or that was when `self.started` had that value."""
        with as_group_broken():
            while self._is_pending(started):
                self.waiting_since = self.waiting_since or time.monotonic()
                if self._is_done(self.pending[0]):
                    del self.pending[0]
                    self.waiting_since = None
                elif self.broken.is_set():
                    raise GroupBroken

    def follow(self, started: int | None = None) -> None:
        """Like `wait`, for what this worker computes next. With NCCL, only the device waits."""
        if not isinstance(self.backend, Nccl):
            return self.wait(started)
        with as_group_broken():
            while self._is_pending(started):
                self.waiting_since = self.waiting_since or time.monotonic()
                self.backend.follow(self.pending.pop(0))
        return None

    def to_device(self, values: Sequence[float]) -> Tensor:
        """Through pinned memory, since any other copy waits for the device."""
        on_host = torch.tensor(values, dtype=torch.float64, pin_memory=self.device.type == "cuda")
        return on_host.to(self.device, non_blocking=True)

    def sum(
        self,
        values: Sequence[float],
        on_device: Sequence[Tensor] = (),
        afterwards: Callable[[], Sequence[Tensor]] = tuple,
    ) -> list[float]:
        """Sums numbers over the workers and seals all that was started before, with one read of the device.

        It returns the sums of `values`, those of `on_device`, and then this worker's own numbers from
        `afterwards`, which may use the results of earlier collectives. Tensors are float64 vectors.
        """
        if self.broken.is_set():  # Its collectives may all still work, but it can commit nothing.
            raise GroupBroken
        if self.size == 1:
            tensors = [*on_device, *afterwards()]
            return [*values, *(torch.cat(tensors).tolist() if tensors else ())]
        message = torch.cat([self.to_device(values), *on_device])
        self.start_sum(message)
        self._sums += 1
        if isinstance(self.backend, Nccl):
            self.follow()
            self.start_sum(seal := self.backend.pledge(self._sums))
            own = afterwards()
            self.wait()
        else:
            self.start_sum(seal := self.to_device([self._sums]))
            self.wait()
            own = afterwards()
        *numbers, pledged = torch.cat([message, *own, seal]).tolist()
        if pledged != self._sums * self.size:
            raise GroupBroken("a sum came back without every worker's part")
        return numbers

    def gather(self, value: Any) -> list[Any]:
        """Every worker's value, by rank. A value is anything that a checkpoint can hold."""
        return self._gather(own := shards.pack(value), self._sizes_of(own))

    def hashes(self, value: Any) -> list[float]:
        """Stands in for `gather` where the values are only compared, and takes a single sum."""
        own = int(digests.hashed(value), 16) % 2**52  # Exact in a float64.
        return self.sum([own * (rank == self.rank) for rank in range(self.size)])

    def collect(self, value: Any) -> list[Any]:
        """Like `gather`, but only rank 0 gets the values, and needs the memory."""
        sizes = self._sizes_of(own := shards.pack(value))
        if sum(sizes) < _LEAST_COLLECTED:
            everyones = self._gather(own, sizes)
            return everyones if self.rank == 0 else []
        receive = [int(size) * (self.rank == 0) for size in sizes]
        own, everyone = own.to(self.device), torch.empty(sum(receive), dtype=torch.uint8, device=self.device)
        self.connect_all_pairs()
        self.start_exchange(everyone, own, receive, [len(own), *[0] * (self.size - 1)])
        self.follow()
        if self.sum([], [_checksums(own) - sum(map(_checksums, everyone.split(receive)))])[0]:
            raise GroupBroken("a message did not arrive whole")
        return [shards.join([one]) for one in everyone.cpu().split(receive)] if self.rank == 0 else []

    def decide(self, choose: Callable[[], Any]) -> Any:
        """Runs `choose` on rank 0 alone, and gives everyone the result."""
        own = shards.pack(choose()) if self.rank == 0 else None
        size = self.sum([0 if own is None else len(own)])[0]
        return shards.join([self.broadcast_bytes(own, int(size), root=0)])

    def broadcast_bytes(self, own: Tensor | None, size: int, root: int) -> Tensor:
        """The root's buffer, in host memory. The others pass None."""
        buffer = torch.empty(size, dtype=torch.uint8, device=self.device) if own is None else own
        if self.size > 1:
            buffer = buffer.to(self.device)
            sent = self.to_device([0]) if own is None else _checksums(buffer)
            self.start_broadcast(buffer, root)
            self._confirm(sent, buffer)
        return buffer.cpu() if own is None else own

    def warm_up(self, *, all_to_all: bool) -> None:
        """Makes NCCL connect while all members are at hand. No abort can reach a call that is connecting."""
        self.sum([0])
        if all_to_all:
            self.connect_all_pairs()

    def connect_all_pairs(self) -> None:
        """NCCL's all-to-all has connections of its own, whatever NCCL_RUNTIME_CONNECT says."""
        if isinstance(self.backend, Nccl) and not self._has_all_pairs:
            ones, each = self.to_device([1] * self.size), [1] * self.size
            self.start_exchange(torch.empty_like(ones), ones, each, each)
            self.wait()
            self._has_all_pairs = True

    def abort(self) -> None:
        """Frees the device of a broken group's collectives. If it cannot, this hangs."""
        for one in (on_device := [one for one in self.family if isinstance(one.backend, Nccl)]):
            one.backend.abort()
        if on_device:
            torch.get_device_module(self.device).synchronize(self.device)

    def seal(self) -> None:
        """Waits for all that was started, and makes sure that no peer has aborted any of it."""
        self.sum([0]) if isinstance(self.backend, Nccl) else self.wait()

    def _sizes_of(self, own: Tensor) -> list[float]:
        sizes = [len(own) * (rank == self.rank) for rank in range(self.size)]
        return self.sum(sizes) if self.size > 1 else []

    def _gather(self, own: Tensor, sizes: Sequence[float]) -> list[Any]:
        if self.size == 1:
            return [shards.join([own])]
        padded = torch.zeros(int(max(sizes)), dtype=torch.uint8, device=self.device)
        padded[: len(own)] = own
        everyone = padded.new_empty(self.size * len(padded))
        sent = _checksums(padded) * self.to_device([rank == self.rank for rank in range(self.size)])
        self.start_gather(everyone, padded)
        self._confirm(sent, everyone.view(self.size, -1))
        return [shards.join([row]) for row in everyone.cpu().view(self.size, -1)]

    def _confirm(self, sent: Tensor, received: Tensor) -> None:
        """Bytes may become someone's state, so beyond the seal they must match their senders' checksums."""
        numbers = self.sum([], [sent], lambda: [_checksums(received)])
        if numbers[: len(sent)] != numbers[len(sent) :]:
            raise GroupBroken("a message did not arrive whole")

    def _start(self, collective: Callable[[Any], Work]) -> None:
        if self.size > 1:
            with as_group_broken():
                backend = self.backend
                self.pending.append(
                    backend.start(collective) if isinstance(backend, Nccl) else collective(backend)
                )
            self.started += 1

    def _is_pending(self, started: int | None) -> bool:
        return len(self.pending) > (0 if started is None else self.started - started)

    def _is_done(self, work: Work) -> bool:
        if isinstance(self.backend, Nccl):
            if not (done := self.backend.is_done(work)):
                time.sleep(_POLL_SECONDS)
            return done
        try:
            return bool(work.wait(_SLICE))
        except RuntimeError:
            return work.is_completed() and bool(work.wait())


def _checksums(messages: Tensor) -> Tensor:
    """Of a message of bytes, or of each row. It is computed on their device, and exact in a float64."""
    edge = messages.shape[-1] // 8 * 8
    total = messages[..., :edge].view(torch.int64).sum(-1) + messages[..., edge:].sum(-1)
    return (total % (2**31 - 1)).double().view(-1)


@contextlib.contextmanager
def as_group_broken() -> Iterator[None]:
    """For a backend's errors. NCCL gives its cause on later lines, and torch may add a C++ stack."""
    try:
        yield
    except RuntimeError as error:
        raise GroupBroken(" ".join(str(error).partition("\nException raised from")[0].split())) from error
