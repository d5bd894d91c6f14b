"""The optimizer of a spec, and the learning rate as a pure function of the step."""

import functools
import math
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from trainer import torch_private
from trainer.checkpoint.weights import plain_name
from trainer.config.model import Optimizer, Schedule
from trainer.errors import ConfigError


def rate_factor(
    schedule: Schedule, step: int, warmup_steps: int, total_steps: int, decay_steps: int = 0
) -> float:
    """The share of the peak rate for update `step`, from 1. No update is wasted on a rate of 0."""
    if step <= warmup_steps:
        return step / warmup_steps
    last_at_peak = max(warmup_steps, total_steps - decay_steps) if schedule.name == "wsd" else warmup_steps
    if step <= last_at_peak:
        return 1.0
    done = min(1.0, (step - 1 - last_at_peak) / max(1, total_steps - last_at_peak))
    match schedule.name:
        case "constant":
            return 1.0
        case "cosine":
            height = (1 + math.cos(math.pi * done)) / 2
        case "linear" | "wsd":
            height = 1 - done
        case "polynomial":
            height = (1 - done) ** schedule.power
    return schedule.floor + (1 - schedule.floor) * height


def build_optimizers(
    model: nn.Module, settings: Optimizer, *, with_frozen: bool
) -> list[torch.optim.Optimizer]:
    """`with_frozen` is for a task that may unfreeze parameters."""
    groups = parameter_groups(model, settings, with_frozen=with_frozen)
    if settings.name != "muon":
        return [build_optimizer(model, settings, groups)]
    outer, choices = _embeddings_and_head(model), {group.match: group.muon for group in settings.groups}

    def part(muon: bool) -> list[dict[str, Any]]:
        def is_muons(parameter: nn.Parameter, choice: bool | None) -> bool:
            return parameter.ndim == 2 and (parameter not in outer if choice is None else choice)

        parts = [
            group
            | {"params": [p for p in group["params"] if is_muons(p, choices.get(group["name"])) == muon]}
            for group in groups
        ]
        return [group for group in parts if group["params"]]

    if not (matrices := part(muon=True)):
        raise ConfigError(
            "train.optimizer: muon finds no matrix in the model but embeddings and the output layer. "
            "Use adamw, or name some under `groups` with `muon: true`."
        )
    # Scaled to the size of AdamW's updates, so that one rate serves both.
    muon = torch.optim.Muon(
        matrices, settings.lr, momentum=settings.momentum or 0.95, adjust_lr_fn="match_rms_adamw"
    )
    return [muon, build_optimizer(model, settings, rest)] if (rest := part(muon=False)) else [muon]


def build_optimizer(
    model: nn.Module, settings: Optimizer, groups: list[dict[str, Any]] | None = None
) -> torch.optim.Optimizer:
    """Any but Muon, for the whole model or for some of its `groups`."""
    groups = groups or parameter_groups(model, settings)
    if settings.name == "sgd":
        # Not fused: that kernel needs all parameters to get their first gradient in the same step.
        return torch.optim.SGD(groups, settings.lr, momentum=settings.momentum, nesterov=settings.nesterov)
    if settings.name == "adamax":
        return torch.optim.Adamax(groups, settings.lr, settings.betas, settings.eps)
    kind = torch.optim.Adam if settings.name == "adam" else torch.optim.AdamW
    fused = all(_can_be_fused(parameter) for group in groups for parameter in group["params"])
    return kind(groups, settings.lr, settings.betas, settings.eps, fused=fused)


def _can_be_fused(parameter: nn.Parameter) -> bool:
    """The kernel walks memory in order, and so would update the gaps of a slice."""
    has_gaps = torch.empty_like(parameter, device="meta").stride() != parameter.stride()
    return parameter.is_floating_point() and not has_gaps


def _embeddings_and_head(model: nn.Module) -> set[nn.Parameter]:
    """The head is the last linear layer, unless a Hugging Face model names it."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    linear = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    return {p for layer in (*layers, *(linear[-1:] if head is None else [head])) for p in layer.parameters()}


def quickest_step(optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    """`step` of an optimizer from `build_optimizers`, which has no hooks and no options but the spec's."""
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


def parameter_groups(
    model: nn.Module, settings: Optimizer, *, with_frozen: bool = False
) -> list[dict[str, Any]]:
    trainable = {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad or (with_frozen and parameter.is_floating_point())
    }
    exempt = set() if settings.decay_biases_and_norms else _biases_and_norms(model)
    default_decay = _first_set(settings.weight_decay, 0.01 if settings.name in ("adamw", "muon") else 0.0)
    groups = []

    def add(label: str, names: list[str], lr: float, decay: float) -> None:
        by_decay: dict[float, list[nn.Parameter]] = {}
        for name in names:
            parameter = trainable.pop(name)
            by_decay.setdefault(0.0 if parameter in exempt else decay, []).append(parameter)
        for value, parameters in by_decay.items():
            groups.append({"name": label, "params": parameters, "lr": lr, "weight_decay": value})

    for group in settings.groups:
        names = [
            name for name in trainable if any(fnmatchcase(n, group.match) for n in (name, plain_name(name)))
        ]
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
