"""A model's weights alone: their names, and reading them from a file, a folder or another run."""

import contextlib
import io
import json
import os
import pickle
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from trainer import torch_private
from trainer.checkpoint.restore import read_state
from trainer.config.model import S3
from trainer.config.values import is_url
from trainer.errors import ConfigError
from trainer.run.catalog import Catalog
from trainer.storage import MissingObject, StorageError, open_storage
from trainer.tensors.rooms import Room
from trainer.tensors.stored import DamagedFile, Stored, tensors_in

if TYPE_CHECKING:
    from trainer.storage.s3.backend import S3Storage

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar")
_WRAPPER_KEYS = ("state_dict", "model", "model_state_dict", "params_ema", "params")
_OBSOLETE = re.compile(r"\.(attn\.(masked_)?bias|inv_freq|position_ids)$")
"""Buffers that earlier versions of transformers saved."""


def plain_name(name: str) -> str:
    """Without the step that `torch.compile` adds to a path."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod") if "_orig_mod" in name else name


def with_plain_names(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_name(name): value for name, value in weights.items()}


def scored_weights(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The ones that validation saw."""
    weights = with_plain_names(saved["model"])
    return weights | {name: one.to(weights[name].dtype) for name, one in saved.get("averaged", {}).items()}


def load_weights(
    model: nn.Module, weights: Mapping[str, Any], *, resize_buffers: bool = False, assign: bool = False
) -> None:
    names = {plain_name(name): name for name in model.state_dict()}
    weights = {names.get(name, name): value for name, value in with_plain_names(weights).items()}
    for path, buffer in list(model.named_buffers()) if resize_buffers else ():
        if path in weights and weights[path].shape != buffer.shape:
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, buffer.new_empty(weights[path].shape))
    model.load_state_dict(torch_private.with_layer_versions(weights, model), assign=assign)


def start_from(model: nn.Module, origin: str, s3: S3, room: Room | None = None) -> None:
    """Gives the model the weights that `train.init_from` names, or the rows of them that `room` keeps."""
    own, room = with_plain_names(model.state_dict()), room or Room(weights_only=True)
    with _reading(origin, "train.init_from"):
        if _is_file(origin):
            weights = room.take(_unwrapped(_of_file(origin, s3, "train.init_from"), own.keys()))
        elif not Catalog(open_storage(origin, s3)).committed() and (
            found := pretrained_weights(model, origin, s3)
        ):
            weights = room.take(
                {name: one for name, one in found.items() if name in own or not _OBSOLETE.search(name)}
            )
        else:
            weights = _unwrapped(_of_run(origin, s3, room), own.keys())
    # Files often hold tied weights under just one of their names.
    tied = {own[name].data_ptr(): weights[name] for name in weights if isinstance(own.get(name), Tensor)}
    for name, value in own.items():
        if name not in weights and isinstance(value, Tensor) and value.data_ptr() in tied:
            weights[name] = tied[value.data_ptr()]
    try:
        load_weights(model, weights)
    except RuntimeError as error:
        raise ConfigError(f"train.init_from: {origin} does not fit the model. {error}") from error


def pretrained_weights(model: nn.Module, folder: str, s3: S3) -> dict[str, Stored] | None:
    """Those in a Hugging Face folder, unread. None if it has no safetensors files."""
    storage = open_storage(folder, s3)
    try:
        files = sorted(set(json.loads(storage.read("model.safetensors.index.json"))["weight_map"].values()))
    except MissingObject:
        files = ["model.safetensors"]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFile from error
    try:
        found = {name: one for file in files for name, one in _by_range(f"{storage.url}/{file}", s3).items()}
    except (MissingObject, FileNotFoundError):
        if files == ["model.safetensors"]:
            return None
        raise
    # Some files have the base model alone.
    own, prefix = with_plain_names(model.state_dict()), f"{getattr(model, 'base_model_prefix', '')}."
    return {
        prefix + name if prefix + name in own and name not in own else name: one
        for name, one in found.items()
    }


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


def read_weights(origin: str, s3: S3, key: str) -> dict[str, Any]:
    """The state dict in a file, or in a run's last checkpoint. Errors name the spec's `key`."""
    room = Room(weights_only=True)
    with _reading(origin, key):
        return room.take(_of_file(origin, s3, key)) if _is_file(origin) else _of_run(origin, s3, room)


@contextlib.contextmanager
def _reading(origin: str, key: str) -> Iterator[None]:
    try:
        yield
    except (StorageError, OSError) as error:
        raise ConfigError(f"{key} cannot be read: {error}") from error
    except DamagedFile as error:
        raise ConfigError(
            f"{key}: {origin} is damaged, or holds more than tensors, and loading that could run "
            "code. Save model.state_dict() alone."
        ) from error


def _is_file(origin: str) -> bool:
    return Path(origin).suffix.lower() in _SUFFIXES if is_url(origin) else not Path(origin).is_dir()


def _of_run(url: str, s3: S3, room: Room) -> dict[str, Any]:
    catalog = Catalog(open_storage(url, s3))
    return scored_weights(read_state(catalog, catalog.select("last"), room=room))


def _of_file(origin: str, s3: S3, key: str) -> dict[str, Any]:
    if Path(origin).suffix.lower() == ".safetensors":
        return with_plain_names(_by_range(origin, s3))
    folder, _, name = origin.rpartition("/")
    source = io.BytesIO(open_storage(folder, s3).read(name)) if is_url(origin) else origin
    try:
        loaded = torch.load(source, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError) as error:
        raise DamagedFile from error
    if not isinstance(loaded, Mapping):
        raise ConfigError(f"{key}: {origin} holds a {type(loaded).__name__}, not a state dict.")
    weights = next((loaded[name] for name in _WRAPPER_KEYS if isinstance(loaded.get(name), Mapping)), loaded)
    return {plain_name(str(name)): value for name, value in weights.items()}


def _by_range(url: str, s3: S3) -> dict[str, Stored]:
    def from_folder(part: range) -> bytes:
        with Path(url).open("rb") as file:
            return os.pread(file.fileno(), len(part), part.start)

    if not is_url(url):
        return tensors_in(from_folder)
    folder, _, name = url.rpartition("/")
    bucket = cast("S3Storage", open_storage(folder, s3))
    return tensors_in(lambda part: bucket.read_range(name, part)[0])
