"""Memory for collectives. On a CPU it is reused, since glibc's heap grows with each new one."""

import torch
from torch import Tensor

from trainer import torch_private


class Scratch:
    def __init__(self, device: torch.device) -> None:
        self._device, self._buffers = device, list[Tensor]()

    def take(self, length: int, dtype: torch.dtype) -> Tensor:
        """It is free again once nothing refers to it, not even a broken group's collective."""
        if self._device.type != "cpu":
            return torch.empty(length, dtype=dtype, device=self._device)
        size = length * dtype.itemsize
        free = sorted((one for one in self._buffers if not torch_private.has_views(one)), key=len)
        if (buffer := next((one for one in free if len(one) >= size), None)) is None:
            self._buffers = [one for one in self._buffers if not free or one is not free[-1]]
            self._buffers.append(buffer := torch.empty(size, dtype=torch.uint8))
        return buffer[:size].view(dtype)
