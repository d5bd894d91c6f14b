"""What a worker and whoever supervises it tell each other, in memory that two processes can share."""

import contextlib
import ctypes
import enum
import math
from collections.abc import Iterator

from trainer.process.counters import SharedCounters


class Stop(enum.IntEnum):
    NO = 0
    LEAVE = 1
    """This worker goes at the next step boundary."""
    CANCEL = 2
    """The whole run saves and ends."""


class WorkerStatus(ctypes.Structure):
    _fields_ = (
        ("beat", ctypes.c_uint64),
        ("allowance", ctypes.c_double),
        ("generation", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("step", ctypes.c_int64),
        ("stop", ctypes.c_int64),
        ("out_of_time", ctypes.c_bool),
        ("has_state", ctypes.c_bool),
        ("returned", ctypes.c_bool),
        ("counters", SharedCounters),
    )
    beat: int
    allowance: float
    """Seconds that may pass before `beat` moves again. Beyond that the worker counts as hung."""
    generation: int
    """0 until the worker has been in a group."""
    rank: int
    step: int
    """The step in flight."""
    stop: int
    out_of_time: bool
    """Whether, told to stop, it has given up the step in flight in order to save."""
    has_state: bool
    returned: bool
    """Whether its exit code is the worker's own, and not one that the task has exited with."""
    counters: SharedCounters

    def expect(self, seconds: float) -> None:
        self.allowance = seconds
        self.beat += 1

    def wait_for_others(self) -> None:
        """Waiting for a peer or the storage is never this worker's hang."""
        self.expect(math.inf)

    @contextlib.contextmanager
    def working(self, seconds: float) -> Iterator[None]:
        """Between two waits for others."""
        self.expect(seconds)
        yield
        self.wait_for_others()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """In the middle of this worker's own work."""
        allowance = self.allowance
        self.wait_for_others()
        yield
        self.expect(allowance)

    def ask_to_stop(self, how: Stop) -> None:
        self.stop = max(self.stop, how)
