"""Reads a checkpoint: each worker a share, verified, and then from worker to worker."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trainer.distributed.group import Group
from trainer.errors import CheckpointError
from trainer.run.catalog import Catalog, CheckpointId, Damaged, Manifest
from trainer.run.folder import RunFolder
from trainer.run.journal import EventLog
from trainer.storage import StorageError
from trainer.storage.parallel import parallel_map
from trainer.storage.retry import retry_for
from trainer.tensors import shards

PARALLEL_SHARDS = 4
PATIENCE_SECONDS = 60.0


def read_state(catalog: Catalog, manifest: Manifest, group: Group | None = None) -> Any:
    """Raises `Damaged` on every worker if one of them finds a bad object."""
    group = group or Group()
    owners = shards.assign([stored.size for stored in manifest.objects], group.size)
    own: dict[int, Tensor] = {}
    damage = None
    try:
        own = _read_shards(catalog, manifest, (i for i, owner in enumerate(owners) if owner == group.rank))
    except Damaged as error:
        damage = str(error)
    if damage := next(filter(None, group.gather(damage)), None):
        raise Damaged(damage)
    places = enumerate(zip(manifest.objects, owners, strict=True))
    return shards.join(
        [group.broadcast_bytes(own.get(i), stored.size, owner) for i, (stored, owner) in places]
    )


def restore_newest(run: RunFolder, group: Group, events: EventLog) -> tuple[Manifest, Any] | None:
    """The newest intact checkpoint. None only if the run has never had one."""
    catalog, damages = Catalog(run.storage), []

    def pass_over(damage: str) -> None:
        damages.append(damage)
        if group.rank == 0:
            events.record("checkpoint-damaged", f"WARNING: passing over a damaged checkpoint: {damage}")

    def describe(checkpoint: CheckpointId) -> dict[str, str]:
        try:
            return {
                "manifest": retry_for(
                    lambda: catalog.manifest(checkpoint), PATIENCE_SECONDS
                ).model_dump_json()
            }
        except Damaged as error:
            return {"damage": str(error)}

    try:
        for found in group.decide(
            lambda: retry_for(lambda: _candidates(run, catalog, events), PATIENCE_SECONDS)
        ):
            described = group.decide(lambda found=found: describe(CheckpointId(*found)))  # type: ignore[misc]
            try:
                if "damage" in described:
                    raise Damaged(described["damage"])
                manifest = Manifest.model_validate_json(described["manifest"])
                return manifest, read_state(catalog, manifest, group)
            except Damaged as error:
                pass_over(str(error))
    except StorageError as error:
        raise CheckpointError(f"The run's checkpoints cannot be read: {error}") from error
    if damages:
        raise CheckpointError(f"The run has checkpoints, but none of them loads: {'; '.join(damages)}")
    return None


def _candidates(run: RunFolder, catalog: Catalog, events: EventLog) -> list[CheckpointId]:
    contents = catalog.contents()
    committed = [found for found, keys in contents.items() if found.manifest_key in keys]
    for found in contents:
        if committed and found <= committed[0]:
            break
        message = f"WARNING: passing over {found.folder}, which has no manifest: its save never finished"
        events.record("checkpoint-damaged", f"{message}, or the manifest is lost")
    if not committed and (progress := run.last_progress()) and progress.checkpoint_step is not None:
        raise CheckpointError(
            f"The run had a checkpoint of step {progress.checkpoint_step}, and now has none. "
            f"To start from zero, give it a new name or delete {run.url}."
        )
    return committed


def _read_shards(catalog: Catalog, manifest: Manifest, indices: Iterable[int]) -> dict[int, Tensor]:
    def read(index: int) -> tuple[int, Tensor]:
        stored = manifest.objects[index]
        buffer = torch.empty(stored.size, dtype=torch.uint8)
        retry_for(lambda: catalog.read_object(manifest.id, stored, shards.as_bytes(buffer)), PATIENCE_SECONDS)
        return index, buffer

    return dict(parallel_map(read, list(indices), PARALLEL_SHARDS))
