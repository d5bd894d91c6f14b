"""A worker's training batches on their way to the device, each copied while the one before is computed."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainer.devices.runtime import Runtime
from trainer.tensors.batches import map_leaves


class Feed:
    def __init__(self, batches: Iterator[Any], runtime: Runtime) -> None:
        self._batches, self._runtime = batches, runtime
        self._loaded: deque[Any] = deque()
        self._copied: list[Any] = []
        """The first loaded batch, if its copy has been started."""
        self._error: Exception | None = None

    def peek(self, count: int) -> list[Any]:
        """The next batches, still on the host."""
        while len(self._loaded) < count:
            if self._error:
                raise self._error
            self._loaded.append(next(self._batches))
        return list(itertools.islice(self._loaded, count))

    def take(self) -> Any:
        """The next batch, on the device."""
        self.peek(1)
        batch, runtime = self._loaded.popleft(), self._runtime
        if self._copied:
            runtime.current_stream().wait_stream(runtime.copy_stream)
            batch = map_leaves(self._copied.pop(), self._claim)
        return runtime.move(batch)

    def copy_of(self, position: int) -> Any:
        """A later batch on the device, for a pass before its last. A task may write into what it is given."""
        return self._runtime.move(copy.deepcopy(self.peek(position + 1)[position]))

    def copy_ahead(self) -> None:
        """Call it once the device has work. A batch's error is kept until that batch is asked for."""
        try:
            (batch,) = self.peek(1)
        except Exception as error:
            self._error = error
            return
        with torch.get_device_module(self._runtime.device).stream(self._runtime.copy_stream):
            # Objects with a `to` of their own wait for `take`, since their tensors cannot be marked there.
            move = self._runtime.move
            self._copied = [map_leaves(batch, lambda leaf: move(leaf) if isinstance(leaf, Tensor) else leaf)]

    def _claim(self, leaf: Any) -> Any:
        """Keeps a tensor's memory from going to a later copy while kernels still read it."""
        if isinstance(leaf, Tensor) and leaf.is_cuda:
            leaf.record_stream(self._runtime.current_stream())
        return leaf
