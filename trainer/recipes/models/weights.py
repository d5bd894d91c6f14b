"""Loads pretrained weights into part of a network."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from trainer.errors import ConfigError


@torch.no_grad()
def fill(parameters: Mapping[str, Tensor], source: Path | str, argument: str) -> None:
    """Copies each of `parameters` by name from a file or a URL, which `args.<argument>` can replace."""
    try:
        weights = _read(source)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError, SafetensorError) as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(
            f"No weights can be read from {source} ({reason}). Name a file in args.{argument}."
        ) from None
    for name, parameter in parameters.items():
        if name not in weights or weights[name].shape != parameter.shape:
            raise ConfigError(
                f"{source} is for another network: it has no {name} of {tuple(parameter.shape)}"
            )
        parameter.copy_(weights[name])


def _read(source: Path | str) -> Mapping[str, Tensor]:
    if isinstance(source, str):
        return torch.hub.load_state_dict_from_url(
            source, map_location="cpu", progress=False, weights_only=True
        )
    if source.suffix == ".safetensors":
        return load_file(source)
    weights: Mapping[str, Tensor] = torch.load(source, map_location="cpu", weights_only=True)
    return weights
