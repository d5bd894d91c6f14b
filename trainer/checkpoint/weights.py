"""A model's weights alone: from a file or another run, and out to a file."""

import io
import pickle
from collections import Counter
from collections.abc import Iterator, Mapping, Set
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
from trainer.storage.directory.outputs import written_whole
from trainer.tensors.codec import leaves

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")
_WRAPPER_KEYS = ("state_dict", "model", "model_state_dict", "params_ema", "params")
UNAVERAGED = "unaveraged"


def plain_name(name: str) -> str:
    """Without the step that `torch.compile` adds to a path."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod") if "_orig_mod" in name else name


def with_plain_names(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_name(name): value for name, value in weights.items()}


def scored_weights(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The ones that validation saw."""
    weights = with_plain_names(saved["model"])
    return weights | {name: one.to(weights[name].dtype) for name, one in saved.get("averaged", {}).items()}


def load_weights(model: nn.Module, weights: Mapping[str, Any], *, resize_buffers: bool = False) -> None:
    names = {plain_name(name): name for name in model.state_dict()}
    weights = {names.get(name, name): value for name, value in with_plain_names(weights).items()}
    for path, buffer in list(model.named_buffers()) if resize_buffers else ():
        if path in weights and weights[path].shape != buffer.shape:
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, buffer.new_empty(weights[path].shape))
    model.load_state_dict(torch_private.with_layer_versions(weights, model))


def start_from(model: nn.Module, origin: str, s3: S3) -> None:
    """Gives the model the weights that `train.init_from` names."""
    own = with_plain_names(model.state_dict())
    weights = _unwrapped(read_weights(origin, s3, "train.init_from"), own.keys())
    # Files often hold tied weights under just one of their names.
    tied = {own[name].data_ptr(): weights[name] for name in weights if isinstance(own.get(name), Tensor)}
    for name, value in own.items():
        if name not in weights and isinstance(value, Tensor) and value.data_ptr() in tied:
            weights[name] = tied[value.data_ptr()]
    try:
        load_weights(model, weights)
    except RuntimeError as error:
        raise ConfigError(f"train.init_from: {origin} does not fit the model. {error}") from error


def _unwrapped(weights: dict[str, Any], own: Set[str]) -> dict[str, Any]:
    """DDP saves a model under `module.`, and a LightningModule under any attribute, beside others."""
    if not own.isdisjoint(weights):
        return weights
    prefixes = Counter(
        name[: dot + 1]
        for name in weights
        for dot, sign in enumerate(name)
        if sign == "." and name[dot + 1 :] in own
    )
    most = max(prefixes.values(), default=0)
    best = [prefix for prefix, count in prefixes.items() if count == most]
    if len(best) > 1 and "model." not in best:
        raise ConfigError(
            f"train.init_from holds the model more than once: under {' and '.join(best)} Save one alone."
        )
    prefix = "model." if "model." in best else "".join(best)
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def read_part(catalog: Catalog, manifest: Manifest, part: str) -> tuple[Any, list[str]]:
    """Its state, and the names of the other parts."""
    saved = read_state(catalog, manifest)
    parts = {UNAVERAGED: saved["model"]} if saved.get("averaged") else {}
    parts |= saved.get("attributes", {}) | {"model": scored_weights(saved)}
    parts = {name: one for name, one in parts.items() if any(_tensors_in(one, name))}
    if part not in parts:
        raise ConfigError(f"The checkpoint has no tensors under '{part}'. Its parts are: {', '.join(parts)}.")
    return parts.pop(part), list(parts)


def export(catalog: Catalog, manifest: Manifest, path: Path, part: str = "model") -> list[str]:
    """Returns the names of the other parts."""
    state, others = read_part(catalog, manifest, part)
    prefix = part if isinstance(state, Tensor) else ""
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    tensors = {plain_name(name): value.clone() for name, value in _tensors_in(state, prefix)}
    with written_whole(path) as file:
        file.write(safetensors.torch.save(tensors, {"format": "pt"}))
    return others


def _tensors_in(state: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    return ((name, value) for name, value in leaves(state, ".", path) if isinstance(value, Tensor))


def read_weights(origin: str, s3: S3, key: str) -> dict[str, Any]:
    """The state dict in a file, or in a run's last checkpoint. Errors name the spec's `key`."""
    try:
        return with_plain_names(_read(origin, s3, key))
    except (StorageError, OSError) as error:
        raise ConfigError(f"{key} cannot be read: {error}") from error


def _read(origin: str, s3: S3, key: str) -> dict[str, Any]:
    suffix = Path(origin).suffix.lower()
    if not (suffix in _SUFFIXES if is_url(origin) else Path(origin).is_file() or not Path(origin).exists()):
        catalog = Catalog(open_storage(origin, s3))
        return scored_weights(read_state(catalog, catalog.select("last")))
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
    weights = next((loaded[name] for name in _WRAPPER_KEYS if isinstance(loaded.get(name), Mapping)), loaded)
    return {str(name): value for name, value in weights.items()}
