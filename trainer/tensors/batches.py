"""Reaches the tensors in a batch of any shape, and moves them to a device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def to_device(batch: Any, device: torch.device, channels_last: bool) -> Any:
    if device.type == "cpu" and not channels_last:
        return batch

    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            layout = torch.channels_last if channels_last and value.ndim == 4 else torch.preserve_format
            return value.to(device, non_blocking=True, memory_format=layout)
        return value.to(device) if hasattr(value, "to") else value

    return map_leaves(batch, move)


def map_leaves(batch: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of the batch's dicts, lists, tuples and dataclasses, with `function` applied to all else."""
    if isinstance(batch, Mapping):
        mapping = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        mapping.update({key: map_leaves(item, function) for key, item in batch.items()})
        return mapping
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))([map_leaves(item, function) for item in batch])
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)  # Not built anew, which would run its __post_init__ again.
        for name in (field.name for field in dataclasses.fields(batch) if hasattr(batch, field.name)):
            object.__setattr__(record, name, map_leaves(getattr(batch, name), function))
        return record
    return function(batch)
