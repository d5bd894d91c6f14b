"""Walks the objects that others hold."""

import contextlib
import functools
import itertools
import numbers
import os
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_ATOMS = (str, bytes, numbers.Number, os.PathLike, types.NoneType, types.ModuleType, type)
_MOST_RECORDS, _MOST_OBJECTS = 100, 10_000
"""Of one collection. Plain records are data, while each of many objects may be a dataset with a transform."""


def reachable(roots: Iterable[Any], enters: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    """Each object once, nearest first. The walk ends at those for which `enters` is false."""
    waiting, seen = deque(roots), dict[int, Any]()
    while waiting:
        found = waiting.popleft()
        if id(found) not in seen and not isinstance(found, _ATOMS):
            seen[id(found)] = found
            yield found
            if not isinstance(found, Tensor | np.ndarray) and enters(found):
                waiting.extend(_held_by(found))


def is_metric(value: Any) -> bool:
    """One of torchmetrics', which only the task imports."""
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric | library.MetricCollection)


def is_constant(value: Any) -> bool:
    """A frozen module that could not be written to, such as a quantized teacher."""
    if not isinstance(value, nn.Module) or any(
        one.requires_grad and not one.is_inference() for one in value.parameters()
    ):
        return False
    entries = (
        one for entry in value.state_dict().values() for one in (entry if type(entry) is tuple else [entry])
    )
    return any(isinstance(one, Tensor) and not is_writable(one) for one in entries)


def is_writable(tensor: Tensor) -> bool:
    """Any other can only be a constant."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_inference():
        return False
    return not any(
        stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True)
    )


def attributes_of(holder: Any) -> dict[str, Any]:
    """An instance's own, slots included. None of its code is run."""
    found = {}
    for kind in type(holder).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(holder)
    with contextlib.suppress(AttributeError):
        found |= object.__getattribute__(holder, "__dict__")
    return found


def filled_cells(function: types.FunctionType) -> dict[str, types.CellType]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            _ = cell.cell_contents
            cells[name] = cell
    return cells


def _held_by(holder: Any) -> Iterator[Any]:
    match holder:
        case dict():
            yield from _sampled(dict.values(holder), dict.__len__(holder))
        case list():
            yield from _sampled(list.__iter__(holder), list.__len__(holder))
        case tuple() | deque():
            yield from _sampled(holder, len(holder))
        case types.MethodType() | types.BuiltinMethodType():
            yield holder.__self__
        case functools.partial():
            yield from (holder.func, holder.args, holder.keywords)
        case types.FunctionType():
            yield from (*filled_cells(holder).values(), holder.__defaults__, holder.__kwdefaults__)
        case types.CellType():
            yield holder.cell_contents
    yield from attributes_of(holder).values()


def _sampled(items: Iterable[Any], length: int) -> list[Any]:
    sample = list(itertools.islice(items, _MOST_OBJECTS))
    is_data = length > _MOST_RECORDS and isinstance(
        sample[0], (str, bytes, numbers.Number, dict, list, tuple)
    )
    return sample[:_MOST_RECORDS] if is_data else sample
