"""The optimizer of a spec, and the learning rate as a pure function of the step."""

import functools
import math
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from trainer import torch_private
from trainer.config.model import Optimizer, Schedule
from trainer.errors import ConfigError


def rate_factor(schedule: Schedule, step: int, warmup_steps: int, total_steps: int) -> float:
    """The share of the peak rate for update `step`, from 1. No update is wasted on a rate of 0."""
    if step <= warmup_steps:
        return step / warmup_steps
    done = min(1.0, (step - 1 - warmup_steps) / max(1, total_steps - warmup_steps))
    match schedule.name:
        case "constant":
            return 1.0
        case "cosine":
            height = (1 + math.cos(math.pi * done)) / 2
        case "linear":
            height = 1 - done
        case "polynomial":
            height = (1 - done) ** schedule.power
    return schedule.floor + (1 - schedule.floor) * height


def build_optimizer(model: nn.Module, settings: Optimizer) -> torch.optim.Optimizer:
    groups = parameter_groups(model, settings)
    if settings.name == "sgd":
        # Not fused: that kernel needs all parameters to get their first gradient in the same step.
        return torch.optim.SGD(groups, settings.lr, momentum=settings.momentum, nesterov=settings.nesterov)
    if settings.name == "adamax":
        return torch.optim.Adamax(groups, settings.lr, settings.betas, settings.eps)
    kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    fused = all(parameter.is_floating_point() for group in groups for parameter in group["params"])
    return kind(groups, settings.lr, settings.betas, settings.eps, fused=fused)


def quickest_step(optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    """`step` of an optimizer from `build_optimizer`, which has no hooks and no options but the spec's."""
    kinds = {(p.device, p.dtype) for group in optimizer.param_groups for p in group["params"]}
    if optimizer.defaults.get("fused") and len(kinds) == 1:
        return functools.partial(_fused_adam_step, optimizer)
    return optimizer.step


def _fused_adam_step(optimizer: torch.optim.Optimizer) -> None:
    """Calls torch's kernel directly. The Python around it takes as long as a small model's backward pass."""
    used = [[p for p in group["params"] if p.grad is not None] for group in optimizer.param_groups]
    if not all(parameter in optimizer.state for parameters in used for parameter in parameters):
        return optimizer.step()  # It makes the moments.
    for group, parameters in zip(optimizer.param_groups, used, strict=True):
        if parameters:
            with torch.no_grad():
                torch_private.fused_adam_step(group, parameters, [optimizer.state[p] for p in parameters])
    return None


def parameter_groups(model: nn.Module, settings: Optimizer) -> list[dict[str, Any]]:
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    exempt = set() if settings.decay_biases_and_norms else _biases_and_norms(model)
    default_decay = _first_set(settings.weight_decay, 0.01 if settings.name == "adamw" else 0.0)
    groups = []

    def add(label: str, names: list[str], lr: float, decay: float) -> None:
        by_decay: dict[float, list[nn.Parameter]] = {}
        for name in names:
            parameter = trainable.pop(name)
            by_decay.setdefault(0.0 if parameter in exempt else decay, []).append(parameter)
        for value, parameters in by_decay.items():
            groups.append({"name": label, "params": parameters, "lr": lr, "weight_decay": value})

    for group in settings.groups:
        names = [name for name in trainable if fnmatchcase(name, group.match)]
        if not names:
            raise ConfigError(
                f"train.optimizer.groups: '{group.match}' matches no trainable parameter that an earlier "
                f"group has not taken. Names look like: {', '.join(list(trainable)[:3]) or 'none is left'}."
            )
        add(
            group.match,
            names,
            _first_set(group.lr, settings.lr),
            _first_set(group.weight_decay, default_decay),
        )
    add("default", list(trainable), settings.lr, default_decay)
    return groups


def _biases_and_norms(model: nn.Module) -> set[nn.Parameter]:
    return {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim <= 1 or name == "bias" or isinstance(module, nn.LayerNorm | nn.RMSNorm)
    }


def _first_set(value: float | None, default: float) -> float:
    return default if value is None else value
