"""What some of a task's methods can get at, going by the names in their code."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from trainer.inspection.changes import Scope, Watch, holds_data
from trainer.inspection.code import is_users_class, mentions


class Reach:
    def __init__(
        self, task: object, methods: Iterable[str], *, thorough: bool, reading: bool = False
    ) -> None:
        """Only a `thorough` one takes in globals, closures and the insides of layers, where caches abound."""
        self._task, self._thorough = task, thorough
        self._mentions = mentions(task, methods, reading=reading)
        self._package = type(task).__module__.partition(".")[0]

    def watch(self, apart_from: Iterable[Any]) -> Watch:
        skipped = {id(one) for one in (self._task, *apart_from)}

        def enters(value: Any) -> bool:
            if isinstance(value, nn.Module) and not self._thorough:
                return hasattr(type(value), "compute")
            # The task's own package may have been installed.
            return holds_data(value) or type(value).__module__.partition(".")[0] == self._package

        return Watch(self._scopes(), skips=lambda value: id(value) in skipped, enters=enters)

    def _scopes(self) -> list[Scope]:
        names, own = self._mentions.names, vars(self._task)
        may_be_any = not names.isdisjoint(("getattr", "vars", "__dict__")) or "_modules" in own
        classes = [dict(vars(kind)) for kind in type(self._task).__mro__ if is_users_class(kind)]
        scopes: list[Scope] = [(own, None if may_be_any else names), *((one, names) for one in classes)]
        if self._thorough:
            scopes += [(scope, names) for scope in self._mentions.scopes] + [(self._mentions.cells, None)]
        return scopes
