"""A NCCL backend that can be aborted from another thread without anyone taking its leftovers for a result.

Unlike gloo's, a NCCL collective is a kernel in a queue. It gives no error when a peer dies, and only an abort
ends it. It then skips its copies but still signals its peers, whose own collectives complete with garbage.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work

from trainer.errors import GroupBroken


def backend_name(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


class Nccl:
    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend, self._device = backend, device
        self._lock = threading.Lock()
        """NCCL forbids any call on a communicator during its abort."""
        self._aborted = False
        self._pledge = torch.zeros(1, dtype=torch.float64, pin_memory=device.type == "cuda")
        self._pledge_on_host = self._pledge.numpy()

    def start(self, collective: Callable[[Any], Work]) -> Work:
        with self._calling():
            return collective(self._backend)

    def follow(self, work: Work) -> None:
        """Queues this worker's later kernels behind the collective. The host does not wait."""
        with self._calling():
            work.wait()

    def is_done(self, work: Work) -> bool:
        """Polled, since a wait with a timeout would abort the communicator when the time is up."""
        with self._calling():
            if not work.is_completed():
                return False
            self._pledge_on_host[0] = 0  # If it ended in an error, `wait` aborts.
            return bool(work.wait())

    def pledge(self, serial: int) -> Tensor:
        """This worker's part of a seal: `serial`, or 0 if it aborts before the device gets this far.

        A kernel notices an abort only while it waits, so a seal that is queued behind a torn collective may
        well go through. Hence the device fetches the number from host memory when its turn comes.
        """
        with self._calling():
            self._pledge_on_host[0] = serial
        return self._pledge.to(self._device, non_blocking=True, copy=True)

    def get_error(self) -> Any:
        with self._lock:
            return None if self._aborted else self._backend.get_error()

    def abort(self) -> None:
        """Returns once the abort is complete, whichever thread began it."""
        with self._lock:
            if not self._aborted:
                self._aborted, self._pledge_on_host[0] = True, 0
                self._backend.abort()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        with self._lock:
            if self._aborted:
                raise GroupBroken
            yield
