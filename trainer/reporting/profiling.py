"""Answers `launcher profile`: rank 0 traces a few steps, and leaves the trace in the run's folder."""

import contextlib
import tempfile
import time
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from trainer import torch_private
from trainer.run.folder import Submission, profile_keys
from trainer.run.records import Operator, Profile, ProfileRequest
from trainer.storage import StorageError
from trainer.storage.publisher import Publisher

MOST_OPERATORS = 100


class Profiler:
    def __init__(self, submission: Submission, publisher: Publisher, device: torch.device) -> None:
        self._submission, self._publisher, self._device = submission, publisher, device
        self._wanted: ProfileRequest | None = None
        self._taken: set[str] = set()
        self._tracing: tuple[ProfileRequest, profile, float] | None = None
        self._first_step = self._steps = 0

    def look_for_request(self) -> None:
        """From another thread than the one that trains, since the store may be slow."""
        with contextlib.suppress(StorageError):
            request = self._submission.profile_request()
            self._wanted = request if request and request.id not in self._taken else None

    def stepping(self, step: int) -> None:
        """A worker's first step is passed over, since it may compile and allocate."""
        if (request := self._wanted) is None or self._tracing or request.id in self._taken or not self._steps:
            return
        self._taken.add(request.id)
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (self._device.type == "cuda")]
        try:
            if torch_private.is_profiling():
                raise RuntimeError("the task runs a profiler of its own")
            (tracer := profile(activities=activities, acc_events=True)).start()
        except Exception as error:  # A trace is not worth a run.
            self._answer(request, Profile(error=str(error)))
            return
        self._tracing, self._first_step, self._steps = (request, tracer, time.monotonic()), step, 0

    def stepped(self) -> bool:
        """Whether it is time to `finish`."""
        self._steps += 1
        return self._tracing is not None and self._steps >= self._tracing[0].steps

    def finish(self) -> None:
        """Also with fewer steps than were asked for, as when the group ends."""
        if self._tracing is None:
            return
        (request, tracer, started), self._tracing = self._tracing, None
        seconds = time.monotonic() - started
        try:
            tracer.stop()
            with tempfile.TemporaryDirectory() as scratch:
                tracer.export_chrome_trace(str(file := Path(scratch, "trace.json.gz")))
                trace = file.read_bytes()
            operators = _operators(tracer)
        except Exception as error:
            self._answer(request, Profile(error=str(error)))
            return
        self._publisher.publish(profile_keys(request).trace, lambda: trace)
        self._answer(
            request,
            Profile(first_step=self._first_step, steps=self._steps, seconds=seconds, operators=operators),
        )

    def _answer(self, request: ProfileRequest, summary: Profile) -> None:
        self._publisher.publish(profile_keys(request).summary, summary.encode)


def _operators(tracer: profile) -> tuple[Operator, ...]:
    """A kernel's time is that of the operator that launched it, so kernels get no rows of their own."""
    found = [
        Operator(
            name=event.key,
            calls=event.count,
            cpu_seconds=event.self_cpu_time_total / 1e6,
            device_seconds=event.self_device_time_total / 1e6,
        )
        for event in tracer.key_averages()
        if event.device_type.name == "CPU"
    ]
    found.sort(key=lambda one: (one.device_seconds, one.cpu_seconds), reverse=True)
    return tuple(found[:MOST_OPERATORS])
