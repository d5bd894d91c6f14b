"""The state that a task keeps outside its model: whatever has a `state_dict`, and loose parameters."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from trainer.checkpoint.weights import load_weights
from trainer.errors import ConfigError
from trainer.inspection.hooks import overrides, takes
from trainer.task import Task
from trainer.training.saved.model import parameters_of
from trainer.training.saved.optimizer import OptimizerState, is_optimizer
from trainer.training.saved.values import placed_like
from trainer.training.scoring.metric_objects import is_metric

_LONGEST_COLLECTION, _DEEPEST = 1000, 3


class Attributes:
    """Their names are fixed when the task is built, since all workers must save the same structure."""

    def __init__(self, task: Task, saved_elsewhere: Collection[Any]) -> None:
        self._task = task
        self._elsewhere = {
            id(one): one for one in (task, *task.model.modules(), *task.model.parameters(), *saved_elsewhere)
        }
        found = self._find(vars(task))
        self._names = list(found)
        names: dict[Tensor, str] = {parameter: name for name, parameter in parameters_of(task).items()}
        self._optimizers = {
            name: OptimizerState(one, names) for name, one in found.items() if is_optimizer(one)
        }

    def current(self) -> dict[str, Any]:
        found = self._find(vars(self._task))
        return {name: found[name] for name in self._names if name in found}

    def state_dict(self) -> dict[str, Any]:
        parts = self.current() | self._optimizers
        return {name: one if isinstance(one, Tensor) else one.state_dict() for name, one in parts.items()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, one in (self.current() | self._optimizers).items():
            if name in saved:
                try:
                    self._load(one, saved[name])
                except (RuntimeError, ValueError, KeyError) as error:
                    raise ConfigError(
                        f"self.{name} does not fit its saved state. Undo the change, or rename the "
                        f"attribute to have it start afresh. {error}"
                    ) from error

    @contextlib.contextmanager
    def none_added(self) -> Iterator[None]:
        """A worker that joins, or a resume, would have nothing to load a late attribute's state into."""
        before = dict(vars(self._task))
        yield
        new = {name: value for name, value in vars(self._task).items() if value is not before.get(name)}
        if (late := self._find(new).keys() - self._names) and not overrides(self._task, "state_dict"):
            raise ConfigError(
                f"self.{min(late)} has state, but was made while training, so it could not be restored. "
                "Make it in __init__."
            )

    def _load(self, one: Any, saved: Any) -> None:
        if isinstance(one, Tensor):
            one.detach().copy_(saved)
        elif isinstance(one, OptimizerState):
            one.load_state_dict(saved)
        elif isinstance(one, nn.Module):
            load_weights(one, saved, resize_buffers=True)
        else:
            one.load_state_dict(placed_like(saved, one.state_dict(), self._task.device))

    def _find(self, values: Mapping[Any, Any], prefix: str = "", depth: int = 1) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in values.items():
            if id(value) in self._elsewhere:
                continue
            if isinstance(value, dict | list | tuple) and not hasattr(type(value), "state_dict"):
                if depth < _DEEPEST and len(value) <= _LONGEST_COLLECTION:
                    items = value if isinstance(value, dict) else dict(enumerate(value))
                    found |= self._find(items, f"{prefix}{key}.", depth + 1)
            elif _has_state(value):
                found[f"{prefix}{key}"] = value
        return found


def _has_state(value: Any) -> bool:
    if isinstance(value, Tensor):
        return isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf)
    methods = all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict"))
    return methods and not is_metric(value) and takes(value.state_dict, 0)


def load_task_state(task: Task, saved: Mapping[str, Any]) -> None:
    if saved:
        task.load_state_dict(placed_like(saved, task.state_dict(), task.device))
