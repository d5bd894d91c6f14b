"""The optimizer of a spec, and the learning rate as a pure function of the step."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from trainer import torch_private
from trainer.checkpoint.weights import plain_name
from trainer.config.model import Optimizer, Schedule
from trainer.errors import ConfigError

_VECTOR = 64
"""A multiple of the numbers that any CPU's kernel takes at a time."""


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
    model: nn.Module, settings: Optimizer, *, with_frozen: bool, fused: bool = True
) -> list[torch.optim.Optimizer]:
    """`with_frozen` is for a task that may unfreeze parameters."""
    groups = parameter_groups(model, settings, with_frozen=with_frozen)
    if settings.name != "muon":
        return [build_optimizer(model, settings, groups, fused=fused)]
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
    model: nn.Module, settings: Optimizer, groups: list[dict[str, Any]] | None = None, *, fused: bool = True
) -> torch.optim.Optimizer:
    """Any but Muon, for the whole model or for some of its `groups`."""
    groups = groups or parameter_groups(model, settings)
    if settings.name == "sgd":
        # Not fused: that kernel needs all parameters to get their first gradient in the same step.
        return torch.optim.SGD(groups, settings.lr, momentum=settings.momentum, nesterov=settings.nesterov)
    if settings.name == "adamax":
        return torch.optim.Adamax(groups, settings.lr, settings.betas, settings.eps)
    kind = torch.optim.Adam if settings.name == "adam" else torch.optim.AdamW
    fused = fused and all(_can_be_fused(parameter) for group in groups for parameter in group["params"])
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


def quickest_step(optimizer: torch.optim.Optimizer, *, even: bool = False) -> Callable[[], object]:
    """`step` of an optimizer from `build_optimizers`, which has no hooks and no options but the spec's.

    If `even`, no number's update depends on where in its tensor it is.
    """
    return (
        functools.partial(_fused_adam_step, optimizer, even)
        if optimizer.defaults.get("fused")
        else optimizer.step
    )


@torch.no_grad()
def _fused_adam_step(optimizer: torch.optim.Optimizer, even: bool) -> None:
    """Calls torch's kernel directly. The Python around it takes as long as a small model's backward pass."""
    for group in optimizer.param_groups:
        by_type: dict[torch.dtype, list[list[Tensor]]] = {}
        for parameter in (one for one in group["params"] if one.grad is not None):
            if not (state := optimizer.state[parameter]):
                state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
                state["exp_avg"], state["exp_avg_sq"] = (
                    torch.zeros_like(parameter),
                    torch.zeros_like(parameter),
                )
            row = [parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"], state["step"]]
            by_type.setdefault(parameter.dtype, []).append(row)
        for rows in by_type.values():
            torch_private.count_steps_([row[-1] for row in rows])
            with _without_tails(rows) if even else contextlib.nullcontext(rows) as fed:
                torch_private.fused_adam_(group, *map(list, zip(*fed, strict=True)))


@contextlib.contextmanager
def _without_tails(rows: list[list[Tensor]]) -> Iterator[list[list[Tensor]]]:
    """Gives tensors of whole vectors in their place. What is left at an end goes through a padded copy."""
    fed, ends, padded_ends = [], list[Tensor](), list[Tensor]()
    for *tensors, step in rows:
        length = tensors[0].numel()
        if not (left := length % _VECTOR):
            fed.append([*tensors, step])
            continue
        flat = [one.as_strided([length], [1]) for one in tensors]
        ends += [one[-left:] for one in flat]
        padded = tensors[0].new_zeros(len(tensors), _VECTOR)
        padded[:, :left] = torch.stack(ends[-len(tensors) :])
        padded_ends += padded[:, :left].unbind()
        fed += [[*padded, step], *([[*(one[:-left] for one in flat), step]] if length > left else [])]
    yield fed
    if ends:
        torch_private.foreach_copy_(ends, padded_ends)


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
