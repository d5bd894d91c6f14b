"""Everything that a step changes. Workers hold equal copies, and a checkpoint is one of them."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.checkpoint.saver import Version
from trainer.checkpoint.weights import load_weights
from trainer.config import Config
from trainer.devices.runtime import Runtime
from trainer.errors import ConfigError
from trainer.run.identity import refuse_changes
from trainer.task import Task
from trainer.training.loss_scale import LossScale
from trainer.training.optimizers import build_optimizer, quickest_step
from trainer.training.scoreboard import Scoreboard


class TrainState:
    def __init__(self, task: Task, config: Config, runtime: Runtime) -> None:
        self.task = task
        self.step = 0
        self.board = Scoreboard()
        self._names = {parameter: name for name, parameter in task.model.named_parameters()}
        if not any(parameter.requires_grad for parameter in self._names):
            raise ConfigError("The task's model has no parameter to train.")
        own = task.make_optimizer()
        self.optimizer = own or build_optimizer(task.model, config.train.optimizer)
        self.step_optimizer = own.step if own else quickest_step(self.optimizer)
        self._groups_as_built = [dict(group) for group in self.optimizer.param_groups]
        self.peak_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.scaler = LossScale()
        optimized = {parameter for group in self.optimizer.param_groups for parameter in group["params"]}
        if not optimized <= self._names.keys():
            raise ConfigError(
                "make_optimizer() trains a parameter outside self.model, which would be neither "
                "synchronised nor saved. Make it part of the model."
            )
        for parameter in self._names.keys() - optimized:
            parameter.requires_grad_(False)
        self.parameters = [parameter for parameter in self._names if parameter.requires_grad]
        trained = set(self.parameters)
        self._bystanders = {name: p for name, p in _parameters_of(task).items() if p not in trained}
        self.set_precision(runtime.precision)

    def set_precision(self, precision: str) -> None:
        self.scaler.enabled = precision == "fp16"
        if self.scaler.enabled and any(parameter.dtype == torch.float16 for parameter in self.parameters):
            raise ConfigError("train.precision fp16 computes in fp16 from fp32 weights. Leave out .half().")

    def refuse_stray_gradients(self) -> None:
        for name, parameter in self._bystanders.items():
            if parameter.grad is not None:
                raise ConfigError(
                    f"self.{name} gets a gradient, but would never be trained. To train it, make it part of "
                    "self.model and leave it trainable in __init__. Or call requires_grad_(False) on it."
                )

    @property
    def version(self) -> Version:
        return self.step, self.board.validated_step

    def state_dict(self) -> dict[str, Any]:
        # By name, so that changing the parameter groups between submits cannot mix the moments up.
        moments = {
            name: self.optimizer.state[p] for p, name in self._names.items() if p in self.optimizer.state
        }
        groups = zip(self.optimizer.param_groups, self._groups_as_built, strict=True)
        return {
            "model": self.task.model.state_dict(),
            "optimizer": moments,
            "optimizer_class": type(self.optimizer).__name__,
            "optimizer_groups": [_evolved(group, as_built) for group, as_built in groups],
            "scaler": self.scaler.state_dict(),
            "task": self.task.state_dict(),
            "scoreboard": dataclasses.asdict(self.board),
            "step": self.step,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        refuse_changes(shapes_of(saved["model"]), shapes_of(self.task.model.state_dict()))
        refuse_changes(
            {"the optimizer": saved["optimizer_class"]}, {"the optimizer": type(self.optimizer).__name__}
        )
        load_weights(self.task.model, saved["model"])
        self.optimizer.state.clear()
        for parameter, name in self._names.items():
            if name in saved["optimizer"]:
                self.optimizer.state[parameter] = self._beside(parameter, saved["optimizer"][name])
        if len(saved["optimizer_groups"]) == len(self.optimizer.param_groups):
            for group, values in zip(self.optimizer.param_groups, saved["optimizer_groups"], strict=True):
                group.update(_owned(values))
        self.scaler.load_state_dict(saved["scaler"])
        load_task_state(self.task, saved["task"])
        self.board = Scoreboard(**saved["scoreboard"])
        self.step = saved["step"]

    def _beside(self, parameter: Tensor, moments: Mapping[str, Any]) -> dict[str, Any]:
        """Fused kernels walk memory in order, so a moment needs its parameter's very layout."""
        group = next((g for g in self.optimizer.param_groups if g.get("fused") or g.get("capturable")), None)
        placed = {}
        for key, value in moments.items():
            if key == "step" and group is None:
                placed[key] = _owned(value)
            elif isinstance(value, Tensor) and value.shape == parameter.shape:
                placed[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            else:
                placed[key] = _owned(value, parameter.device)
        return placed


def shapes_of(weights: Mapping[str, Any]) -> dict[str, Any]:
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    return {f"the shape of the model's {name}": list(value.shape) for name, value in tensors.items()}


def load_task_state(task: Task, saved: Mapping[str, Any]) -> None:
    if saved:
        task.load_state_dict(_placed_like(saved, task.state_dict(), task.device))


def _placed_like(saved: Any, current: Any, device: torch.device) -> Any:
    """Each tensor where the task keeps its own, which need not be the model's device."""
    if isinstance(saved, dict) and isinstance(current, Mapping):
        return {key: _placed_like(item, current.get(key), device) for key, item in saved.items()}
    if isinstance(saved, list | tuple) and isinstance(current, list | tuple) and len(saved) == len(current):
        return type(saved)(_placed_like(*pair, device) for pair in zip(saved, current, strict=True))
    return _owned(saved, current.device if isinstance(current, Tensor) else device)


def _evolved(group: Mapping[str, Any], as_built: Mapping[str, Any]) -> dict[str, Any]:
    """What an optimizer keeps in its groups as it runs. Their settings are the next submit's to choose."""
    return {
        key: value
        for key, value in group.items()
        if key not in ("params", "lr") and (isinstance(value, Tensor) or value is not as_built.get(key))
    }


def _parameters_of(task: Task) -> dict[str, nn.Parameter]:
    found = {name: value for name, value in vars(task).items() if isinstance(value, nn.Parameter)}
    for name, value in vars(task).items():
        if isinstance(value, nn.Module):
            found |= dict(value.named_parameters(name))
    return found


def _owned(value: Any, device: torch.device | None = None) -> Any:
    """A copy that does not keep a whole downloaded shard alive."""
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, dict):
        return {key: _owned(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_owned(item, device) for item in value)
    return copy.copy(value)
