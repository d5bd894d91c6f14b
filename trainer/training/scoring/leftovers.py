"""State that `evaluate` leaves for `summarize`: in an attribute, a meter, a global or a closure.

It would hold one worker's share. So it is noticed, and one worker then scores the whole set. It is also taken
out again, so that no later validation depends on who did this one, or on whether it was interrupted.
"""

import argparse
import functools
import operator
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.inspection.code import is_users_class, mentions
from trainer.inspection.objects import reachable
from trainer.task import Task

Undo = Callable[[], object]
_ABSENT = object()
_LARGEST_COPY = 2**28
_ENTERED = (dict, list, tuple, deque, nn.Module, types.CellType, types.SimpleNamespace, argparse.Namespace)


class Readable:
    """What `summarize` can read, going by the names in its code."""

    def __init__(self, task: Task, datasets: Collection[Any]) -> None:
        self._task, self._mentions = task, mentions(task, ["summarize"])
        self._opaque = {id(one) for one in (task, *datasets)}

    def objects(self, apart_from: Iterable[Any] = ()) -> Iterator[Any]:
        opaque = self._opaque | set(map(id, apart_from))
        roots = [scope[name] for scope, names in self._scopes() for name in names if name in scope]
        found = reachable(
            [*roots, *self._mentions.cells], lambda one: id(one) not in opaque and _may_keep_scores(one)
        )
        return (one for one in found if id(one) not in opaque)

    def watch(self, apart_from: Iterable[Any]) -> Callable[[], list[Undo]]:
        """Returns a function that tells how to undo each change since now."""
        checks = [_watch_names(scope, names) for scope, names in self._scopes()]
        checks += [check for one in self.objects(apart_from) for check in _watch(one)]
        return lambda: [undo for check in checks for undo in check()]

    def _scopes(self) -> list[tuple[Any, Collection[str]]]:
        names, own = self._mentions.names, vars(self._task)
        by_computed_name = not names.isdisjoint(("getattr", "vars", "__dict__"))
        classes = [dict(vars(kind)) for kind in type(self._task).__mro__ if is_users_class(kind)]
        others = [(scope, names) for scope in (*self._mentions.scopes, *classes)]
        return [(own, {*names, *own} if by_computed_name or "_modules" in own else names), *others]


def _may_keep_scores(value: Any) -> bool:
    """Not loggers, files and the like, whose changes must never be undone."""
    kind = type(value)
    is_meter = any(hasattr(kind, name) for name in ("compute", "aggregate", "get_result"))
    return (
        isinstance(value, _ENTERED)
        or is_meter
        or is_users_class(kind)
        or hasattr(kind, "__dataclass_fields__")
    )


def _watch(value: Any) -> Iterator[Callable[[], list[Undo]]]:
    if isinstance(value, Tensor | np.ndarray):
        if not isinstance(value, nn.Parameter) and _is_comparable(value):
            yield _watch_numbers(value.detach() if isinstance(value, Tensor) else value)
    elif isinstance(value, dict):
        yield _watch_names(value, None)
    elif isinstance(value, list | deque | set):
        yield _watch_items(value)
    elif isinstance(value, types.CellType):
        yield _watch_cell(value)
    elif _may_keep_scores(value) and hasattr(value, "__dict__"):
        yield _watch_names(vars(value), None)


def _watch_names(scope: Any, names: Collection[str] | None) -> Callable[[], list[Undo]]:
    before = dict(scope)

    def put_back(name: str) -> None:
        if name in before:
            scope[name] = before[name]
        else:
            scope.pop(name, None)

    return lambda: [
        functools.partial(put_back, name)
        for name in ({*before, *scope} if names is None else names)
        if scope.get(name, _ABSENT) is not before.get(name, _ABSENT)
    ]


def _watch_cell(cell: types.CellType) -> Callable[[], list[Undo]]:
    before = cell.cell_contents
    return lambda: (
        [] if cell.cell_contents is before else [functools.partial(setattr, cell, "cell_contents", before)]
    )


def _watch_items(collection: Any) -> Callable[[], list[Undo]]:
    before = list(collection)

    def put_back() -> None:
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(before)

    def is_as_before() -> bool:
        return len(collection) == len(before) and all(map(operator.is_, collection, before))

    return lambda: [] if is_as_before() else [put_back]


def _watch_numbers(live: Any) -> Callable[[], list[Undo]]:
    before = live.clone() if isinstance(live, Tensor) else live.copy()

    def is_as_before() -> bool:
        return live.shape != before.shape or bool(
            ((live == before) | ((live != live) & (before != before))).all()
        )

    return lambda: [] if is_as_before() else [functools.partial(operator.setitem, live, ..., before)]


def _is_comparable(value: Any) -> bool:
    if isinstance(value, Tensor):
        return (
            value.layout == torch.strided
            and not (value.is_meta or value.is_quantized)
            and value.nbytes <= _LARGEST_COPY
        )
    return bool(value.dtype.kind in "biuf" and value.nbytes <= _LARGEST_COPY)
