"""A worker's numbers, in memory that its node's endpoint shares. So they outlast a worker that is killed."""

import ctypes
import zlib
from typing import Any

from pydantic import Field

from trainer.run.records import Progress, Record

WORKER_PHASES = ("data", "compute", "communication", "checkpoint", "validation")
PHASES = (*WORKER_PHASES, "recovery")
_READING_BYTES = 256 * 1024


class Reading(Record):
    """What is too slow to keep up at every step. A thread of the worker renews it."""

    progress: Progress
    terms: tuple[tuple[str, str, float | None], ...] = ()
    """Source, name and moving average."""
    rates: dict[str, float] = Field(default_factory=dict)
    grad_norm: float | None = None
    loss_scale: float | None = None
    checkpoint_interval: float | None = None


class SharedCounters(ctypes.Structure):
    _fields_ = (
        ("node_started", ctypes.c_double),
        ("in_group", ctypes.c_bool),
        ("validating", ctypes.c_bool),
        ("own_steps", ctypes.c_double),
        ("own_micro_batches", ctypes.c_double),
        ("seconds", ctypes.c_double * len(PHASES)),
        ("steps", ctypes.c_double),
        ("samples", ctypes.c_double),
        ("units", ctypes.c_double),
        ("skipped_updates", ctypes.c_double),
        ("checkpoints", ctypes.c_double),
        ("checkpoint_failures", ctypes.c_double),
        ("checkpoint_bytes", ctypes.c_double),
        ("checkpoint_seconds", ctypes.c_double),
        ("_checksum", ctypes.c_uint32),
        ("_reading", ctypes.c_char * _READING_BYTES),
    )
    node_started: float
    in_group: bool
    validating: bool
    own_steps: float
    own_micro_batches: float
    seconds: Any
    """By position in `PHASES`."""
    steps: float
    """Counted only while this worker is rank 0, like the next three, so that a sum has each step once."""
    samples: float
    units: float
    skipped_updates: float
    checkpoints: float
    checkpoint_failures: float
    checkpoint_bytes: float
    checkpoint_seconds: float
    _checksum: int
    _reading: bytes

    def show(self, reading: Reading) -> None:
        if len(data := reading.encode()) < _READING_BYTES:
            self._reading, self._checksum = data, zlib.crc32(data)

    def reading(self) -> Reading | None:
        """None before the first and in the middle of a write. A lock could die with its holder."""
        data = self._reading
        return Reading.model_validate_json(data) if data and zlib.crc32(data) == self._checksum else None
