"""Reads which names a task's own code mentions, without running it."""

import dis
import inspect
import itertools
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from trainer.inspection.objects import filled_cells
from trainer.process.user_code import is_users


@dataclass
class Mentions:
    names: set[str] = field(default_factory=set)
    scopes: list[dict[str, Any]] = field(default_factory=list)
    """The globals of the user's functions."""
    cells: dict[str, Any] = field(default_factory=dict)
    """What those close over."""


def mentions(
    task: object, methods: Iterable[str], others: Iterable[type] = (), *, reading: bool = False
) -> Mentions:
    """Of those methods, of the methods of `others`, and of the user's functions that they name in turn.

    With `reading`, a name that is only assigned to or cleared is left out.
    """
    found, seen = Mentions(), set[types.FunctionType]()
    own = [*_methods_of(type(task)), *((name, _function_in(value)) for name, value in vars(task).items())]
    waiting = [function for name, function in own if name in methods]
    waiting += [function for kind in others if is_users_class(kind) for _, function in _methods_of(kind)]
    while waiting:
        function = waiting.pop()
        if function is None or function in seen:
            continue
        seen.add(function)
        names = {name for code in _with_nested(function.__code__) for name in _names_in(code, reading)}
        found.names |= names
        waiting += [method for name, method in own if name in names]
        if is_users(function.__code__.co_filename):
            scope, cells = function.__globals__, filled_cells(function)
            found.scopes.append(scope)
            found.cells |= {
                name if name not in found.cells else f"{name} {len(found.cells)}": cell
                for name, cell in cells.items()
            }
            for value in [
                *(scope.get(name) for name in sorted(names)),
                *(cell.cell_contents for cell in cells.values()),
            ]:
                if isinstance(value, type) and is_users_class(value) and not isinstance(task, value):
                    waiting += [method for _, method in _methods_of(value)]
                elif (helper := _function_in(value)) and is_users(helper.__code__.co_filename):
                    waiting.append(helper)
    return found


def calls_itself(task: object, method: str, apart_from: Collection[str] = ()) -> bool:
    """Whether another of its methods uses `self.<method>`."""
    return any(
        before.argrepr.endswith("self") and after.argval == method and after.opname.startswith("LOAD")
        for name, function in _methods_of(type(task))
        if name != method and name not in apart_from
        for code in _with_nested(function.__code__)
        for before, after in itertools.pairwise(dis.get_instructions(code))
    )


def is_users_class(kind: type) -> bool:
    """One from a notebook has no file."""
    module = sys.modules.get(kind.__module__)
    if file := getattr(module, "__file__", None):
        return is_users(file)
    return module is None or module.__name__ == "__main__"


def _methods_of(kind: type) -> Iterator[tuple[str, types.FunctionType]]:
    for base in kind.__mro__:
        for name, value in vars(base).items() if base.__module__.partition(".")[0] != "torch" else ():
            if function := _function_in(value):
                yield name, function


def _function_in(value: Any) -> types.FunctionType | None:
    if isinstance(value, property):
        value = value.fget
    elif isinstance(value, staticmethod | classmethod | types.MethodType):
        value = value.__func__
    if isinstance(value, types.FunctionType):
        value = inspect.unwrap(value)
    return value if isinstance(value, types.FunctionType) else None


def _names_in(code: types.CodeType, reading: bool) -> Iterable[str]:
    if not reading:
        return code.co_names
    return (
        one.argval
        for one, following in itertools.pairwise(dis.get_instructions(code))
        if one.opcode in dis.hasname
        and one.opname.startswith("LOAD")
        and following.argval not in ("clear", "reset", "zero_")
    )


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)
