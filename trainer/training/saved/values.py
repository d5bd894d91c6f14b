"""Copies and compares the nested values that state is made of."""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def owned(value: Any, device: torch.device | None = None) -> Any:
    """A copy, which for one thing does not keep a whole downloaded shard alive."""
    return placed_like(value, None, device)


def placed_like(saved: Any, current: Any, device: torch.device | None) -> Any:
    """A copy, with each tensor on the device and each dict of the type that its counterpart has."""
    if isinstance(saved, Tensor):
        return saved.detach().to(current.device if isinstance(current, Tensor) else device, copy=True)
    if isinstance(saved, dict):
        placed = copy.copy(current) if isinstance(current, dict) else {}
        items = {key: placed_like(item, placed.get(key), device) for key, item in saved.items()}
        placed.clear()
        placed.update(items)
        return placed
    if isinstance(saved, list | tuple | deque):
        fits = isinstance(current, list | tuple) and len(saved) == len(current)
        parts = [placed_like(item, current[i] if fits else None, device) for i, item in enumerate(saved)]
        if isinstance(saved, deque):
            return deque(parts, saved.maxlen)
        return getattr(current if fits else saved, "_make", type(saved))(parts)
    return copy.copy(saved) if isinstance(saved, np.ndarray | set) else saved


def laid_out_like(parameter: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value` itself if it fits and has its memory to itself, which saves a copy of a large state."""
    like = torch.empty_like(parameter, device="meta")
    fits = (value.device, value.dtype, value.stride()) == (parameter.device, dtype, like.stride())
    if fits and value.untyped_storage().nbytes() == value.nbytes:
        return value.detach()
    return torch.empty_like(parameter, dtype=dtype).copy_(value.detach())


def evolved(now: Mapping[str, Any], as_built: Mapping[str, Any]) -> dict[str, Any]:
    """What has changed while running. The rest are settings, which are the next submit's to choose."""
    return {key: value for key, value in now.items() if key not in as_built or differs(value, as_built[key])}


def differs(value: Any, built: Any) -> bool:
    """A tensor always does, since looking would be a wait for its device."""
    if isinstance(value, Tensor | np.ndarray) or isinstance(built, Tensor | np.ndarray):
        return True
    if isinstance(value, dict) and isinstance(built, dict):
        return value.keys() != built.keys() or any(differs(value[key], built[key]) for key in value)
    if isinstance(value, list | tuple) and isinstance(built, list | tuple):
        return len(value) != len(built) or any(map(differs, value, built))
    return value is not built and bool(value != built)
