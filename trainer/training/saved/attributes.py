"""The state that a task keeps outside its model: whatever has a `state_dict`, parameters and generators."""

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from trainer.checkpoint.weights import load_weights
from trainer.errors import ConfigError
from trainer.inspection.generators import GeneratorState, is_own_generator
from trainer.inspection.hooks import overrides, takes
from trainer.inspection.objects import is_constant, is_metric
from trainer.task import Task
from trainer.training.saved.model import parameters_of
from trainer.training.saved.optimizer import OptimizerState, is_optimizer
from trainer.training.saved.values import placed_like

_LONGEST_COLLECTION, _DEEPEST = 1000, 3


class Attributes:
    """Their names are fixed when the task is built, since all workers must save the same structure."""

    def __init__(self, task: Task, saved_elsewhere: Collection[Any]) -> None:
        self._task = task
        self._elsewhere = {
            id(one): one for one in (task, *task.model.modules(), *task.model.parameters(), *saved_elsewhere)
        }
        found = {name: one for name, one in self._find(vars(task)).items() if not is_constant(one)}
        self._kinds = {name: type(one) for name, one in found.items()}
        self.late_copies: list[str] = []
        """Copies of the model that a hook has made, as for a moving average that starts late."""
        names: dict[Tensor, str] = {parameter: name for name, parameter in parameters_of(task).items()}
        self._optimizers = {
            name: OptimizerState(one, names) for name, one in found.items() if is_optimizer(one)
        }

    def current(self) -> dict[str, Any]:
        found = self._find(vars(self._task))
        return {name: found[name] for name in (*self._kinds, *self.late_copies) if name in found}

    def modules(self) -> dict[str, nn.Module]:
        """The model, each module beside it, and those that the task was built with in a list or a dict."""
        everything = {"model": self._task.model} | vars(self._task) | self.current()
        return {name: one for name, one in everything.items() if isinstance(one, nn.Module)}

    def state_dict(self) -> dict[str, Any]:
        return {
            name: one if isinstance(one, Tensor) else one.state_dict() for name, one in self._parts().items()
        }

    def make_late_copies(self, names: Sequence[str]) -> None:
        self.late_copies = list(names)
        for name in names:
            if not isinstance(getattr(self._task, name, None), nn.Module):
                setattr(self._task, name, copy.deepcopy(self._task.model))

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, one in self._parts().items():
            if name in saved:
                try:
                    self._load(one, saved[name])
                except (RuntimeError, ValueError, KeyError) as error:
                    raise ConfigError(
                        f"self.{name} does not fit its saved state. Undo the change, or rename the "
                        f"attribute to have it start afresh. {error}"
                    ) from error

    @contextlib.contextmanager
    def kept_restorable(self) -> Iterator[None]:
        """A worker that joins, or a resume, needs something to load each attribute's state into."""
        task, before = self._task, dict(vars(self._task))
        yield
        new = self._find({name: value for name, value in vars(task).items() if value is not before.get(name)})
        for name, one in new.items() if not overrides(task, "state_dict") else ():
            if name in self.late_copies or self._kinds.get(name) is type(one) or is_constant(one):
                continue
            is_copy = (
                type(one) is type(task.model) and one.state_dict().keys() == task.model.state_dict().keys()
            )
            if not is_copy or name in self._kinds or name not in vars(task):
                raise ConfigError(
                    f"self.{name} has state, but this {type(one).__name__} was made while training, so it "
                    "could not be restored. Make it in __init__ or beside the optimizer."
                )
            self.late_copies.append(name)

    def _parts(self) -> dict[str, Any]:
        found = {
            name: GeneratorState(one) if is_own_generator(one) else one
            for name, one in self.current().items()
        }
        return found | self._optimizers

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
    if is_own_generator(value):
        return True
    if isinstance(value, Tensor):
        return isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf)
    methods = all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict"))
    return methods and not is_metric(value) and takes(value.state_dict, 0)


def load_task_state(task: Task, saved: Mapping[str, Any]) -> None:
    if saved:
        task.load_state_dict(placed_like(saved, task.state_dict(), task.device))
