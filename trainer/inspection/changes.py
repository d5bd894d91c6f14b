"""Notices what a stretch of a task's code changes in the objects that it holds, and can undo that."""

import argparse
import functools
import operator
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainer.inspection.code import is_users_class
from trainer.inspection.objects import attributes_of, reachable

_Undo = Callable[[], object]
_Check = Callable[[], list[tuple[_Undo, Any]]]
Scope = tuple[dict[str, Any], Collection[str] | None]
"""Variables, and which of them count. None is all, new ones included."""

_ABSENT = object()
_LARGEST_COPY = 2**28
_HOLDERS = (dict, list, tuple, deque, nn.Module, types.CellType, types.SimpleNamespace, argparse.Namespace)
_SIGNS_OF_DATA = ("compute", "aggregate", "reset", "update", "state_dict", "__dataclass_fields__")


class Change(NamedTuple):
    name: str
    """Of the variable that leads to it."""
    undo: _Undo
    value: Any
    """What stands in the changed place now."""


def holds_data(value: Any) -> bool:
    """Unlike a logger, a file or a client, whose changes must never be undone."""
    kind = type(value)
    return (
        isinstance(value, _HOLDERS) or any(hasattr(kind, n) for n in _SIGNS_OF_DATA) or is_users_class(kind)
    )


class Watch:
    def __init__(
        self,
        scopes: Iterable[Scope],
        *,
        skips: Callable[[Any], bool] = lambda _: False,
        enters: Callable[[Any], bool] = holds_data,
        numbers: bool = True,
    ) -> None:
        """Without `numbers`, writing into a tensor goes unnoticed, and none is copied or read."""
        self.objects: dict[int, Any] = {}
        self._scopes = [(scope, names, dict(scope)) for scope, names in scopes]
        self._checks: list[tuple[str, _Check]] = []

        def is_new(value: Any) -> bool:
            return not (id(value) in self.objects or skips(value))

        for scope, names, _ in self._scopes:
            for name in [name for name in scope if names is None or name in names]:
                found = list(
                    filter(is_new, reachable([scope[name]], lambda one: is_new(one) and enters(one)))
                )
                self.objects |= {id(one): one for one in found}
                self._checks += [(name, check) for one in found for check in _checks(one, enters, numbers)]

    def changes(self) -> list[Change]:
        rebound = [
            Change(name, functools.partial(_put_back, scope, name, before), scope.get(name))
            for scope, names, before in self._scopes
            for name in _rebound(before, scope)
            if names is None or name in names
        ]
        return rebound + [Change(name, *found) for name, check in self._checks for found in check()]


def _checks(value: Any, enters: Callable[[Any], bool], numbers: bool) -> Iterator[_Check]:
    if isinstance(value, Tensor | np.ndarray):
        if numbers and not isinstance(value, nn.Parameter) and _is_comparable(value):
            yield _of_numbers(value.detach() if isinstance(value, Tensor) else value)
    elif isinstance(value, dict):
        before = dict(value)
        yield lambda: [
            (functools.partial(_put_back, value, key, before), value.get(key))
            for key in _rebound(before, value)
        ]
    elif isinstance(value, list | deque | set):
        yield _of_items(value)
    elif isinstance(value, types.CellType):
        held = value.cell_contents
        undo = functools.partial(setattr, value, "cell_contents", held)
        yield lambda: [] if value.cell_contents is held else [(undo, value.cell_contents)]
    elif enters(value):
        yield _of_attributes(value)


def _rebound(before: Mapping[Any, Any], now: Mapping[Any, Any]) -> list[Any]:
    return [key for key in {**before, **now} if now.get(key, _ABSENT) is not before.get(key, _ABSENT)]


def _put_back(scope: dict[Any, Any], key: Any, before: Mapping[Any, Any]) -> None:
    if key in before:
        scope[key] = before[key]
    else:
        scope.pop(key, None)


def _of_attributes(holder: Any) -> _Check:
    before = attributes_of(holder)

    def put_back(name: str) -> None:
        if name in before:
            object.__setattr__(holder, name, before[name])
        elif name in attributes_of(holder):
            object.__delattr__(holder, name)

    def check() -> list[tuple[_Undo, Any]]:
        now = attributes_of(holder)
        return [(functools.partial(put_back, name), now.get(name)) for name in _rebound(before, now)]

    return check


def _of_items(collection: Any) -> _Check:
    before = list(collection)

    def put_back() -> None:
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(before)

    def is_as_before() -> bool:
        return len(collection) == len(before) and all(map(operator.is_, collection, before))

    return lambda: [] if is_as_before() else [(put_back, collection)]


def _of_numbers(live: Any) -> _Check:
    before = live.clone() if isinstance(live, Tensor) else live.copy()

    def is_as_before() -> bool:
        # A resized one has been rebound or is a buffer, and is noticed as that.
        return live.shape != before.shape or bool(
            ((live == before) | ((live != live) & (before != before))).all()
        )

    return lambda: [] if is_as_before() else [(functools.partial(operator.setitem, live, ..., before), live)]


def _is_comparable(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_dense = value.layout == torch.strided and not (
            value.is_meta or value.is_quantized or value.is_nested
        )
        return is_dense and value.nbytes <= _LARGEST_COPY
    return bool(value.dtype.kind in "biuf" and value.nbytes <= _LARGEST_COPY)
