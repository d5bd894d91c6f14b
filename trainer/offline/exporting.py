"""A checkpoint's weights as one safetensors file. They wait on the disk, and are never all in memory."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer.checkpoint.restore import read_state
from trainer.checkpoint.weights import plain_name, scored_weights
from trainer.errors import ConfigError
from trainer.run.catalog import Catalog, Manifest
from trainer.storage.directory.outputs import written_whole
from trainer.tensors import shards
from trainer.tensors.codec import leaves
from trainer.tensors.rooms import Spool

UNAVERAGED = "unaveraged"


def export(catalog: Catalog, manifest: Manifest, path: Path, part: str = "model") -> list[str]:
    """Returns the names of the other parts."""
    with written_whole(path) as file, spool_in(path.parent) as spool:
        state, others = read_part(catalog, manifest, part, spool)
        prefix = part if isinstance(state, Tensor) else ""
        tensors = {plain_name(name): value for name, value in _tensors_in(state, prefix)}
        del state
        shards.write(tensors, file)
    return others


def read_part(catalog: Catalog, manifest: Manifest, part: str, spool: Spool) -> tuple[Any, list[str]]:
    """Its state, and the names of the other parts."""
    saved = read_state(catalog, manifest, room=spool)
    parts = {UNAVERAGED: saved["model"]} if saved.get("averaged") else {}
    parts |= saved.get("attributes", {}) | {"model": scored_weights(saved)}
    parts = {name: one for name, one in parts.items() if any(_tensors_in(one, name))}
    if part not in parts:
        raise ConfigError(f"The checkpoint has no tensors under '{part}'. Its parts are: {', '.join(parts)}.")
    return parts.pop(part), list(parts)


@contextlib.contextmanager
def spool_in(folder: Path) -> Iterator[Spool]:
    """Beside the output, since the temporary folder is often in memory."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".export-", dir=folder, ignore_cleanup_errors=True
        ) as scratch:
            yield Spool(Path(scratch), weights_only=True)
    except OSError as error:
        raise ConfigError(f"Cannot write to the folder {folder}: {error.strerror}.") from error


def _tensors_in(state: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    return ((name, value) for name, value in leaves(state, ".", path) if isinstance(value, Tensor))
