"""The workers that train together, and collectives among them that can be walked away from.

Every collective is started asynchronously and waited for in short slices. A worker that is no neighbour of
a dead peer gets no error from the backend, so between slices it looks at `broken`.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work

from trainer.checkpoint import shards

_SLICE = timedelta(milliseconds=20)


class GroupBroken(Exception):
    """A peer is lost. The step in flight has left no trace, and can be redone in another group."""


@dataclass
class Group:
    rank: int = 0
    size: int = 1
    generation: int = 0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    backend: Any = None
    """A gloo or NCCL backend of `torch.distributed`. A group of one needs none."""
    elastic: bool = False
    """Whether the others can go on when one leaves."""
    enough: bool = True
    """Whether it has the run's minimum of nodes."""
    cause: str | None = None
    """Why the group before this one ended, if this worker knows."""
    broken: threading.Event = field(default_factory=threading.Event)
    newcomers: threading.Event = field(default_factory=threading.Event)
    pending: list[Work] = field(default_factory=list)
    _sums: int = field(default=0, init=False)

    def start_sum(self, tensor: Tensor) -> None:
        self._start(lambda: self.backend.allreduce([tensor]))

    def start_broadcast(self, tensor: Tensor, root: int) -> None:
        self._start(lambda: self.backend.broadcast(tensor, root))

    def start_gather(self, output: Tensor, own: Tensor) -> None:
        self._start(lambda: self.backend._allgather_base(output, own))

    def start_exchange(self, output: Tensor, own: Tensor, receive: list[int], send: list[int]) -> None:
        self._start(lambda: self.backend.alltoall_base(output, own, receive, send))

    def wait(self) -> None:
        """Until everything that was started is done."""
        try:
            while self.pending:
                if self._is_done(self.pending[0]):
                    del self.pending[0]
                elif self.broken.is_set():
                    raise GroupBroken
        except RuntimeError as error:
            raise GroupBroken(str(error).partition("\n")[0]) from error
        # An aborted NCCL kernel completes with garbage. `broken` is always set before the abort.
        if self.device.type == "cuda" and self.broken.is_set():
            raise GroupBroken

    def sum(self, values: Sequence[float]) -> list[float]:
        """Sums numbers over the workers, and waits for all that was started before."""
        if self.size == 1:
            if self.broken.is_set():
                raise GroupBroken
            return list(values)
        # When a peer aborts its NCCL kernel, ours can complete with garbage before `broken` is set here.
        self._sums += 1
        tensor = torch.tensor([*values, self._sums], dtype=torch.float64, device=self.device)
        self.start_sum(tensor)
        self.wait()
        *totals, seal = tensor.tolist()
        if seal != self._sums * self.size:
            raise GroupBroken("a sum came back without every worker's part")
        return totals

    def gather(self, value: Any) -> list[Any]:
        """Every worker's value, by rank. A value is anything that a checkpoint can hold."""
        own = shards.pack(value)
        if self.size == 1:
            return [shards.join([own])]
        sizes = self.sum([len(own) * (rank == self.rank) for rank in range(self.size)])
        padded = torch.zeros(64 * (int(max(sizes)) // 64 + 1), dtype=torch.uint8, device=self.device)
        padded[: len(own)] = own
        everyone = padded.new_empty(self.size * len(padded))
        self.start_gather(everyone, padded)
        self.wait()
        return [shards.join([row]) for row in everyone.cpu().view(self.size, -1)]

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
            self.start_broadcast(buffer, root)
            self.wait()
        return buffer.cpu() if own is None else own

    def _start(self, collective: Callable[[], Work]) -> None:
        if self.size > 1:
            try:
                self.pending.append(collective())
            except RuntimeError as error:
                raise GroupBroken(str(error).partition("\n")[0]) from error

    def _is_done(self, work: Work) -> bool:
        if self.device.type == "cuda":
            # NCCL's wait(timeout) aborts the communicator when the time is up, so it is polled instead.
            if not work.is_completed():
                time.sleep(5e-5)
                return False
        else:
            try:
                return bool(work.wait(_SLICE))
            except RuntimeError:
                if not work.is_completed():
                    return False
        return bool(work.wait())
