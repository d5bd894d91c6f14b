"""The faults of a sick machine, which `launcher drill` can only bring about from inside a worker."""

import errno
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from components.worker.drill_notes import DrillNotes
from trainer.training.workload import Workload

SLOW_SECONDS = 0.5
"""For each micro-batch."""


def expose(workload: Workload, notes: DrillNotes, node: str) -> None:
    """A flip happens once, and removes its file to show that it has."""
    load, enter = workload.loader.load, workload.enter
    trained = [parameter for parameter in workload.task.model.parameters() if parameter.requires_grad]

    def strikes_once(name: str) -> bool:
        if found := (path := notes.ailment(node, name)).exists():
            path.unlink()
        return found

    def ailing_load(jobs: Iterable[Any]) -> Iterator[Any]:
        for batch in load(jobs):
            if notes.ailment(node, "bad-node").exists():
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            if batch is not None and notes.ailment(node, "slow-node").exists():
                time.sleep(SLOW_SECONDS)
            yield batch

    def ailing_enter(step: int, phase: str | None = None) -> None:
        if trained and strikes_once("flip-bit"):
            _flip(trained[0].detach())
        enter(step, phase)

    def ailing_gradient(gradient: Tensor) -> Tensor | None:
        is_dense = gradient.layout == torch.strided
        return _flip(gradient.clone()) if is_dense and strikes_once("flip-gradient") else None

    workload.loader.load, workload.enter = ailing_load, ailing_enter  # type: ignore[method-assign]
    for parameter in trained:
        parameter.register_hook(ailing_gradient)


def _flip(tensor: Tensor) -> Tensor:
    """A middling bit of the largest number. The change is no rounding, and makes no NaN."""
    largest = tensor[tuple(map(int, np.unravel_index(int(tensor.abs().argmax()), tensor.shape)))]
    largest.view(1).view(torch.uint8)[-2] ^= 0x40
    return tensor
