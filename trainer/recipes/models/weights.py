"""Loads pretrained weights into part of a network."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from trainer.checkpoint.weights import read_weights
from trainer.config.model import S3
from trainer.errors import ConfigError


@torch.no_grad()
def fill(parameters: Mapping[str, Tensor], source: Path | str, key: str) -> None:
    """Copies each of `parameters` by name from a path or, given as text, a URL. `key` is the spec's."""
    weights = _download(source, key) if isinstance(source, str) else read_weights(str(source), S3(), key)
    for name, parameter in parameters.items():
        if name not in weights or weights[name].shape != parameter.shape:
            raise ConfigError(
                f"{source} is for another network: it has no {name} of {tuple(parameter.shape)}"
            )
        parameter.copy_(weights[name])


def _download(url: str, key: str) -> Mapping[str, Tensor]:
    try:
        return torch.hub.load_state_dict_from_url(url, map_location="cpu", progress=False, weights_only=True)
    except OSError as error:
        raise ConfigError(f"{url} cannot be downloaded ({error}). Name a copy of it in {key}.") from None
