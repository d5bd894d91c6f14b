"""Frees a block's 16-bit copies of its weights between its forward and its backward pass.

Autograd keeps the copies that autocast makes, which adds up to the whole model on every worker. FSDP's own
mixed precision avoids that, but also rounds what autocast leaves alone, and so gives other results.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer import torch_private

_ALWAYS_CAST = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_OF_TRANSFORMERS = "transformers.pytorch_utils.Conv1D"
Copy = tuple[weakref.ref[torch.UntypedStorage], torch.dtype, Tensor]
"""Its memory, which goes when autograd is done with it, its type, and the weight that it is of."""


class Casts:
    def __init__(self, block: nn.Module, device: torch.device, is_forward: Callable[[], bool]) -> None:
        """Call it after `fully_shard`, whose hooks must gather the weights first."""
        self._device, self._is_forward, self._copies = device.type, is_forward, list[Copy]()
        for layer in block.modules():
            kind = next(one for one in type(layer).__mro__ if not one.__name__.startswith("FSDP"))
            if kind in _ALWAYS_CAST or f"{kind.__module__}.{kind.__name__}" == _OF_TRANSFORMERS:
                layer.register_forward_pre_hook(self._cast)
                layer.register_forward_hook(self._uncast, prepend=True, always_call=True)
        block.register_forward_hook(self._free)

    def _cast(self, layer: Any, _: Any) -> None:
        weight = layer.weight
        if (
            torch.is_autocast_enabled(self._device)
            and type(weight) is nn.Parameter
            and weight.dtype == torch.float32
        ):
            vars(layer)["weight"] = copy = weight.to(torch.get_autocast_dtype(self._device))
            layer.has_cast_weight = True
            if self._is_forward():  # What activation checkpointing computes again is used at once.
                self._copies.append((weakref.ref(copy.untyped_storage()), copy.dtype, weight))

    def _uncast(self, layer: nn.Module, *_: Any) -> None:
        if vars(layer).pop("has_cast_weight", False):
            del vars(layer)["weight"]

    def _free(self, _: nn.Module, __: Any, output: Any) -> None:
        copies, self._copies = self._copies, []
        ends = [
            one for one in torch_private.tree_leaves(output) if isinstance(one, Tensor) and one.requires_grad
        ]
        if not (copies and ends):
            return

        def refill(_: Tensor) -> None:
            while copies:
                memory, dtype, weight = copies.pop()
                if (storage := memory()) is not None:
                    storage.resize_(weight.numel() * dtype.itemsize)
                    weight.new_empty(0, dtype=dtype).set_(storage).view(weight.shape).copy_(weight.detach())

        for memory, _dtype, _weight in copies:
            if (storage := memory()) is not None:
                storage.resize_(0)
        for end in ends:
            end.register_hook(refill)
