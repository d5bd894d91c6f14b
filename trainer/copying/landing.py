"""Where a state's large tensors go as they arrive, so that loading it takes no second copy."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.tensors.codec import flatten
from trainer.tensors.rooms import Room
from trainer.training.state import TrainState

LARGE_BYTES = 2**16
_BESIDE_PARAMETERS = ("optimizer/", "other_optimizers/", "averaged/")


class Landing(Room):
    def __init__(self, state: TrainState, replaced: Mapping[str, Any] | None) -> None:
        """`replaced` is the worker's own `state_dict`, whose tensors are overwritten.

        A worker that has steps to lose passes None, since the sender may die halfway. All then goes to new
        host memory.
        """
        super().__init__(state.layout.rows_to_keep)
        self._state, self._device = state, state.device if replaced else torch.device("cpu")
        steady = state.steady_memory()
        # No attribute: the state that wins in the end may lack it, and then it must be as it was built.
        self._live = {
            name: tensor
            for name, tensor in flatten(replaced)[1].items()
            if tensor.data_ptr() in steady and name.startswith(("model/", *_BESIDE_PARAMETERS))
        }

    def room_for(self, name: str, like: Tensor) -> Tensor:
        """With the very layout of `like`."""
        live = self._live.get(name)
        if live is not None and layout_of(live) == layout_of(like):
            self._state.is_as_built = False
            return live
        device = self._device if name.startswith(_BESIDE_PARAMETERS) else torch.device("cpu")
        return torch.empty_like(like, device=device)

    def allocate(self, name: str, like: Tensor) -> Tensor:
        return self.room_for(name, like) if is_large(like) else super().allocate(name, like)


def is_large(tensor: Tensor) -> bool:
    return tensor.nbytes >= LARGE_BYTES


def layout_of(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype
