"""Which layers train in eval mode. That is the user's choice, unless the model just arrived so."""

from collections.abc import Mapping
from typing import Any

from torch import nn


def enter_training_mode(model: nn.Module) -> None:
    kept = {layer for layer in model.modules() if not layer.training}
    silent = _pretrained_in_eval_mode(model)
    if len(kept) == len(list(model.modules())):
        silent = [model]
    elif not model.training:
        # As in a linear probe, or with a new head on a model that was loaded for inference.
        kept &= {layer for part in kept if _is_frozen(part) for layer in part.modules()}
    kept -= {layer for part in silent for layer in part.modules() if not _has_frozen_statistics(layer)}
    model.train()
    # What the model's own `train` has left in eval mode stays so.
    set_modes({layer: layer.training and layer not in kept for layer in model.modules()})


def set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Parents come first. Through `train`, in which a layer may merge its weights or take them apart."""
    for layer, training in modes.items():
        if layer.training != training:
            layer.train(training)


def _pretrained_in_eval_mode(model: nn.Module) -> list[nn.Module]:
    """Its parts that are as `from_pretrained` left them, and have something to train."""
    pretrained: list[Any] = [part for part in model.modules() if hasattr(type(part), "from_pretrained")]
    # An adapter's wrapper is new, and so in training mode, whatever the model inside is in.
    cores = [part.get_base_model() if hasattr(part, "get_base_model") else part for part in pretrained]
    return [
        part
        for part, core in zip(pretrained, cores, strict=True)
        if not (core.training or _is_frozen(part) or isinstance(part, nn.Embedding | nn.EmbeddingBag))
    ]


def _has_frozen_statistics(layer: nn.Module) -> bool:
    return getattr(layer, "track_running_stats", False) and _is_frozen(layer)


def _is_frozen(layer: nn.Module) -> bool:
    trainable = [parameter.requires_grad for parameter in layer.parameters()]
    return bool(trainable) and not any(trainable)
