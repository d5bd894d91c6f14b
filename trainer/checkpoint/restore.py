"""Reads a checkpoint: each worker a share, verified, and then from worker to worker."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.distributed.group import Group
from trainer.errors import CheckpointError
from trainer.run.catalog import Catalog, CheckpointId, Damaged, Manifest, StoredObject
from trainer.run.folder import RunFolder
from trainer.run.journal import EventLog
from trainer.storage import StorageError
from trainer.storage.parallel import parallel_map
from trainer.storage.retry import retry_for
from trainer.tensors import shards
from trainer.tensors.rooms import Room

PARALLEL_SHARDS = 4
PATIENCE_SECONDS = 60.0


class Restored(NamedTuple):
    manifest: Manifest
    state: Any


def read_state(
    catalog: Catalog, manifest: Manifest, group: Group | None = None, room: Room | None = None
) -> Any:
    """Raises `Damaged` on every worker if one of them finds a bad object."""
    return (room or Room()).join(_buffers(catalog, manifest, group or Group()))


def restore_newest(
    run: RunFolder, group: Group, events: EventLog, room: Room | None = None
) -> Restored | None:
    """The newest intact checkpoint. None only if the run has never had one."""
    restored, damages = _first_intact(
        run, group, events, lambda catalog: _candidates(run, catalog, events), PATIENCE_SECONDS, room
    )
    if damages and not restored:
        raise CheckpointError(f"The run has checkpoints, but none of them loads: {'; '.join(damages)}")
    return restored


def restore_since(
    generation: int, run: RunFolder, group: Group, events: EventLog, patience: float, room: Room
) -> Restored | None:
    """The newest intact checkpoint that a later generation saved, if there is one."""

    def later(catalog: Catalog) -> list[CheckpointId]:
        return [found for found in catalog.committed() if found.generation > generation]

    return _first_intact(run, group, events, later, patience, room)[0]


def _first_intact(
    run: RunFolder,
    group: Group,
    events: EventLog,
    candidates: Callable[[Catalog], list[CheckpointId]],
    patience: float,
    room: Room | None,
) -> tuple[Restored | None, list[str]]:
    """Also returns what is wrong with those before it."""
    catalog, damages = Catalog(run.storage), list[str]()

    def describe(checkpoint: CheckpointId) -> dict[str, str]:
        try:
            return {"manifest": retry_for(lambda: catalog.manifest(checkpoint), patience).model_dump_json()}
        except Damaged as error:
            return {"damage": str(error)}

    try:
        for found in group.decide(lambda: retry_for(lambda: candidates(catalog), patience)):
            described = group.decide(lambda found=found: describe(CheckpointId(*found)))  # type: ignore[misc]
            try:
                if "damage" in described:
                    raise Damaged(described["damage"])
                manifest = Manifest.model_validate_json(described["manifest"])
                return Restored(manifest, read_state(catalog, manifest, group, room)), damages
            except Damaged as error:
                damages.append(str(error))
                if group.rank == 0:
                    events.record(
                        "checkpoint-damaged", f"WARNING: passing over a damaged checkpoint: {error}"
                    )
    except StorageError as error:
        raise CheckpointError(f"The run's checkpoints cannot be read: {error}") from error
    return None, damages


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


def _buffers(catalog: Catalog, manifest: Manifest, group: Group) -> Iterator[Tensor]:
    """Each is valid only until the next is asked for. The skeleton's comes first."""
    # Then the largest, so that workers wait for like reads, and the memory of one round fits the next.
    objects = sorted(manifest.objects, key=lambda one: (not one.is_first, -one.size))
    if own := [one for one in objects if one.part == (group.shard, group.shards)]:
        objects = [one for one in objects if not one.part]  # Saved with these very shards.
    yield from _shared_out(catalog, manifest.id, objects, group)
    if own:
        damage = None
        try:
            yield from _shared_out(catalog, manifest.id, own, group.across)
        except Damaged as error:
            damage = str(error)
        _agree_on(damage, group)


def _shared_out(
    catalog: Catalog, checkpoint: CheckpointId, ordered: Sequence[StoredObject], group: Group
) -> Iterator[Tensor]:
    memory = [torch.empty(0, dtype=torch.uint8)] * PARALLEL_SHARDS

    def read(job: tuple[int, StoredObject]) -> Tensor:
        slot, stored = job
        if len(memory[slot]) < stored.size:
            memory[slot] = torch.empty(stored.size, dtype=torch.uint8)
        data = shards.as_bytes(buffer := memory[slot][: stored.size])
        retry_for(lambda: catalog.read_object(checkpoint, stored, data), PATIENCE_SECONDS)
        return buffer

    at_once = PARALLEL_SHARDS * group.size
    for objects in (ordered[first : first + at_once] for first in range(0, len(ordered), at_once)):
        own, damage = [], None
        try:
            own = parallel_map(read, list(enumerate(objects[group.rank :: group.size])), PARALLEL_SHARDS)
        except Damaged as error:
            damage = str(error)
        _agree_on(damage, group)
        for index, stored in enumerate(objects):
            slot, owner = divmod(index, group.size)
            yield group.broadcast_bytes(own[slot] if owner == group.rank else None, stored.size, owner)


def _agree_on(damage: str | None, group: Group) -> None:
    if damage := next(filter(None, group.gather(damage)), None):
        raise Damaged(damage)
