"""Everything that a step changes. Workers hold equal copies, and a checkpoint is one of them."""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.config import Config
from trainer.errors import ConfigError
from trainer.optim import build_optimizer
from trainer.run.identity import refuse_changes
from trainer.runtime import Runtime
from trainer.scoreboard import Scoreboard
from trainer.task import Task

Version = tuple[int, int]
"""The step, and the last step that was validated."""


class TrainState:
    def __init__(self, task: Task, config: Config, runtime: Runtime) -> None:
        self.task = task
        self.step = 0
        self.board = Scoreboard()
        self.parameters = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
        if not self.parameters:
            raise ConfigError("The task's model has no parameter to train.")
        own_optimizer = task.make_optimizer()
        self._spec_made_optimizer = own_optimizer is None
        self.optimizer = own_optimizer or build_optimizer(task.model, config.train.optimizer)
        self.peak_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.half == torch.float16)
        self._names = {parameter: name for name, parameter in task.model.named_parameters()}
        if any(p not in self._names for group in self.optimizer.param_groups for p in group["params"]):
            raise ConfigError(
                "make_optimizer() trains a parameter outside self.model, which would be neither "
                "synchronised nor saved. Make it part of the model."
            )

    @property
    def version(self) -> Version:
        return self.step, self.board.validated_step

    def state_dict(self) -> dict[str, Any]:
        # By name, so that changing the parameter groups between submits cannot mix the moments up.
        moments = {
            name: self.optimizer.state[p] for p, name in self._names.items() if p in self.optimizer.state
        }
        groups = [] if self._spec_made_optimizer else self.optimizer.param_groups
        return {
            "model": self.task.model.state_dict(),
            "optimizer": moments,
            "optimizer_groups": [{k: v for k, v in group.items() if k != "params"} for group in groups],
            "scaler": self.scaler.state_dict(),
            "task": self.task.state_dict(),
            "scoreboard": dataclasses.asdict(self.board),
            "step": self.step,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        refuse_changes(shapes_of(saved["model"]), shapes_of(self.task.model.state_dict()))
        load_weights(self.task.model, saved["model"])
        self.optimizer.state.clear()
        for parameter, name in self._names.items():
            if name in saved["optimizer"]:
                self.optimizer.state[parameter] = self._beside(parameter, saved["optimizer"][name])
        if len(saved["optimizer_groups"]) == len(self.optimizer.param_groups):
            for group, values in zip(self.optimizer.param_groups, saved["optimizer_groups"], strict=True):
                group.update(_owned(values))
        if saved["scaler"]:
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


def load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    versioned: Any = OrderedDict(weights)
    # Without their version numbers, some layers take the weights for an ancient format.
    versioned._metadata = getattr(model.state_dict(), "_metadata", None)
    model.load_state_dict(versioned)


def load_task_state(task: Task, saved: Mapping[str, Any]) -> None:
    if saved:
        task.load_state_dict(_owned(saved, task.device))


def _owned(value: Any, device: torch.device | None = None) -> Any:
    """A copy that does not keep a whole downloaded shard alive."""
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, dict):
        return {key: _owned(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_owned(item, device) for item in value)
    return copy.copy(value)
