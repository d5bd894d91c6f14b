"""Which of the optional methods a task has, and what to tell its author about them."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from trainer.inspection.code import calls_itself, mentions
from trainer.task import Task

_COLLECTIVES = ("all_gather", "all_reduce", "all_to_all")


class Hooks:
    """The first release had none of these three, so a task may use their names for methods of its own."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.warnings: list[str] = []
        self.before_step = self._find("before_step")
        self.after_validation = self._find("after_validation")
        self.make_scheduler = self._find("make_scheduler")

    def _find(self, name: str) -> Callable[[Any], Any] | None:
        method = getattr(self._task, name)
        if not overrides(self._task, name) or isinstance(method, nn.Module) or not callable(method):
            return None
        # Setting the task up for a step is a hook's work, but a second scheduler would do harm.
        setting_up = () if name == "make_scheduler" else ("__init__", "load_state_dict")
        if calls_itself(self._task, name, apart_from=setting_up):
            reason = "the task calls it itself"
        elif not takes(method, 1):
            reason = f"it does not take just `{list(inspect.signature(getattr(Task, name)).parameters)[1]}`"
        else:
            return method  # type: ignore[no-any-return]
        self.warnings.append(f"The trainer will not call {type(self._task).__name__}.{name}, since {reason}.")
        return None


def overrides(task: Task, method: str) -> bool:
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)


def takes(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except (TypeError, ValueError):
        return False
    return True


def mentions_collectives(task: Task, layers: list[nn.Module]) -> bool:
    kinds = {type(value) for value in (*layers, *vars(task).values()) if callable(value)}
    names = mentions(task, ("loss", "encode", "joint_loss"), kinds).names
    return any(name.startswith(_COLLECTIVES) for name in names)
