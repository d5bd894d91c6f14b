"""A model's weights alone: from a file or another run, and out to a file."""

import contextlib
import io
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from trainer import torch_private
from trainer.checkpoint.restore import read_state
from trainer.config.model import S3
from trainer.config.values import is_url
from trainer.errors import ConfigError
from trainer.run.catalog import Catalog, Manifest
from trainer.storage import StorageError, open_storage

_WRAPPER_KEYS = ("state_dict", "model", "model_state_dict")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")


def load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    model.load_state_dict(torch_private.with_layer_versions(weights, model))


def start_from(model: nn.Module, origin: str, s3: S3) -> None:
    """Gives the model the weights that `train.init_from` names."""
    weights = read_weights(origin, s3, "train.init_from")
    own = model.state_dict()
    for prefix in _WRAPPER_PREFIXES:
        if all(name.startswith(prefix) and name not in own for name in weights):
            weights = {name.removeprefix(prefix): value for name, value in weights.items()}
    # Files often hold tied weights under just one of their names.
    tied = {own[name].data_ptr(): weights[name] for name in weights if isinstance(own.get(name), Tensor)}
    for name, value in own.items():
        if name not in weights and isinstance(value, Tensor) and value.data_ptr() in tied:
            weights[name] = tied[value.data_ptr()]
    try:
        load_weights(model, weights)
    except RuntimeError as error:
        raise ConfigError(f"train.init_from: {origin} does not fit the model. {error}") from error


def export(catalog: Catalog, manifest: Manifest, path: Path) -> None:
    weights = read_state(catalog, manifest)["model"]
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    tensors = {name: value.clone() for name, value in weights.items() if isinstance(value, Tensor)}
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
        unfinished.replace(path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()


def read_weights(origin: str, s3: S3, key: str) -> dict[str, Any]:
    """The state dict in a file, or in a run's last checkpoint. Errors name the spec's `key`."""
    try:
        return _read(origin, s3, key)
    except (StorageError, OSError) as error:
        raise ConfigError(f"{key} cannot be read: {error}") from error


def _read(origin: str, s3: S3, key: str) -> dict[str, Any]:
    suffix = Path(origin).suffix.lower()
    if suffix not in (".safetensors", ".pt", ".pth", ".bin") or Path(origin).is_dir():
        catalog = Catalog(open_storage(origin, s3))
        return dict(read_state(catalog, catalog.select("last"))["model"])
    folder, _, name = origin.rpartition("/")
    data = open_storage(folder or "/", s3).read(name) if is_url(origin) else Path(origin).read_bytes()
    try:
        if suffix == ".safetensors":
            return safetensors.torch.load(data)
        loaded = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, safetensors.SafetensorError, RuntimeError, EOFError, KeyError) as error:
        raise ConfigError(
            f"{key}: {origin} is damaged, or holds more than tensors, and loading that could run "
            "code. Save model.state_dict() alone."
        ) from error
    if not isinstance(loaded, Mapping):
        raise ConfigError(f"{key}: {origin} holds a {type(loaded).__name__}, not a state dict.")
    return dict(
        next((loaded[name] for name in _WRAPPER_KEYS if isinstance(loaded.get(name), Mapping)), loaded)
    )
