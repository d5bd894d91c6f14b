"""Nested state as JSON plus named tensors, for checkpoints and for messages between workers. No pickle."""

import base64
import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.errors import ConfigError


def flatten(state: Any) -> tuple[Any, dict[str, Tensor]]:
    """A JSON-safe skeleton, and the tensors that it refers to by path. Tied tensors appear once."""
    tensors: dict[str, Tensor] = {}
    names: dict[tuple[Any, ...], str] = {}

    def refer(tensor: Tensor, path: str) -> str:
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if view not in names:
            names[view] = path if path not in tensors else f"{path}#{len(tensors)}"
            tensors[names[view]] = tensor.detach()
        return names[view]

    def visit(value: Any, path: str) -> Any:
        match value:
            case Tensor() if value.layout == torch.strided:
                return {"$tensor": refer(value, path)}
            case np.generic():
                return visit(value.item(), path)
            case float() if not math.isfinite(value):
                return {"$float": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case np.ndarray() if value.dtype.kind in "biuf":
                return {"$array": refer(torch.from_numpy(value.copy()), path)}
            case bytes():
                return {"$bytes": base64.b64encode(value).decode()}
            case list():
                return [visit(item, f"{path}/{index}") for index, item in enumerate(value)]
            case tuple():
                return {"$tuple": visit(list(value), path)}
            case set() | frozenset():
                return {"$set": visit(sorted(value, key=repr), path)}
            case deque():
                return {"$deque": [visit(list(value), path), value.maxlen]}
            case torch.dtype():
                return {"$dtype": str(value).removeprefix("torch.")}
            case Mapping():
                pairs = [(key, visit(item, f"{path}/{key}".lstrip("/"))) for key, item in value.items()]
                if all(isinstance(key, str) and not key.startswith("$") for key in value):
                    return dict(pairs)
                return {"$dict": [[visit(key, path), item] for key, item in pairs]}
        raise ConfigError(
            f"'{path}' is a {type(value).__name__}, which cannot be stored without pickle. "
            "Use dense tensors, arrays, numbers, text, bytes, lists, tuples, sets and dicts."
        )

    return visit(state, ""), tensors


def leaves(state: Any, separator: str, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no dict, list or tuple, with its path. Unlike in `flatten`, tied tensors repeat."""
    if isinstance(state, Mapping | list | tuple):
        for key, item in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from leaves(item, separator, f"{path}{separator}{key}" if path else str(key))
    else:
        yield path, state


def references(skeleton: Any) -> Iterator[tuple[str, str]]:
    """Each path at which it has a tensor, with that tensor's name."""
    found = ((path, name) for path, name in leaves(skeleton, "/") if path.endswith("/$tensor"))
    return ((path.removesuffix("/$tensor"), name) for path, name in found)


def is_storable(state: Any) -> bool:
    try:
        flatten(state)
    except ConfigError:
        return False
    return True


def unflatten(skeleton: Any, tensors: Mapping[str, Tensor]) -> Any:
    match skeleton:
        case {"$tensor": name}:
            return tensors[name]
        case {"$array": name}:
            return tensors[name].numpy(force=True).copy()
        case {"$float": text}:
            return float(text)
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$tuple": items}:
            return tuple(unflatten(items, tensors))
        case {"$set": items}:
            return set(unflatten(items, tensors))
        case {"$deque": [items, longest]}:
            return deque(unflatten(items, tensors), longest)
        case {"$dtype": name} if isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        case {"$dict": pairs}:
            return dict(unflatten(pairs, tensors))
        case dict():
            return {key: unflatten(item, tensors) for key, item in skeleton.items()}
        case list():
            return [unflatten(item, tensors) for item in skeleton]
    return skeleton
