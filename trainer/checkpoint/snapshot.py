"""A worker's part of a state in host memory, from which it is uploaded."""

import collections
import mmap
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from trainer.devices.background import Background
from trainer.distributed.group import Group
from trainer.run.catalog import FROZEN
from trainer.tensors import shards
from trainer.tensors.shards import Shard

WHOLE_COPIES_PER_NODE = 2
"""Enough to outlast any one worker, without a copy for each of eight GPUs."""


@dataclass
class Snapshot:
    sizes: dict[str, int]
    """Of each object that this save writes, whichever worker does it."""
    frozen: dict[str, int]
    """The size of each frozen piece, by its signature. Those that are stored already are not written."""
    wanted: dict[str, Shard]
    """The live tensors of this worker's objects, until they are copied."""
    is_sharded: bool = False
    """Then it knows only this worker's objects, and no other worker can stand in for it."""
    buffers: dict[str, Tensor] = field(default_factory=dict)

    @property
    def is_whole(self) -> bool:
        return len(self.buffers) == len(self.sizes) and not self.is_sharded


def plan_snapshot(group: Group, state: Mapping[str, Any], stored: Collection[str], *, kept: bool) -> Snapshot:
    """A `kept` step cannot be saved again later, so a survivor must be able to finish it."""
    if group.shards > 1:
        return _plan_rows(group, state)
    signatures = state.get("frozen", {})
    every = shards.split(state, group.size, apart=signatures.values())
    first_frozen = len(every) - len(signatures)
    frozen = dict(zip(signatures, every[first_frozen:], strict=True))
    objects = _numbered("shard", every[:first_frozen])
    objects |= {f"{FROZEN}/{known}": shard for known, shard in frozen.items() if known not in stored}
    sizes = {name: shard.size for name, shard in objects.items()}
    whole = kept and group.local_rank < WHOLE_COPIES_PER_NODE
    owners = zip(objects, shards.assign(list(sizes.values()), group.size), strict=True)
    wanted = {name: objects[name] for name, owner in owners if whole or owner == group.rank}
    return Snapshot(sizes, {known: shard.size for known, shard in frozen.items()}, wanted)


def _plan_rows(group: Group, state: Mapping[str, Any]) -> Snapshot:
    """The holders of each shard share out its rows, and those of the first also all the rest."""
    holders = group.across
    stored = {key: value for key, value in state.items() if key not in ("rows", "frozen")}
    common, rows = shards.split_rows(stored, state["rows"], group.shard, group.shards, holders.size)
    objects = _numbered("shard", [] if group.shard else common)
    objects |= _numbered(f"part-{group.shard}-of-{group.shards}", rows)
    owners = zip(objects, shards.assign([one.size for one in objects.values()], holders.size), strict=True)
    wanted = {name: objects[name] for name, owner in owners if owner == holders.rank}
    return Snapshot({name: one.size for name, one in wanted.items()}, {}, wanted, is_sharded=True)


def _numbered(kind: str, some: Sequence[Shard]) -> dict[str, Shard]:
    return {f"{kind}-{index:05d}": shard for index, shard in enumerate(some)}


class HostMemory:
    """Is kept across saves and groups, since new memory takes many times as long to fill."""

    def __init__(self) -> None:
        self.buffers: list[Tensor] = []
        self._lock = threading.Lock()

    def reserve(self, group: Group, snapshot: Snapshot) -> None:
        """So that a first save finds its memory ready. If this fails, that save meets the error again."""

        def touch() -> None:
            with self._lock:
                old = set(self.buffers)
                for buffer in set(self._assign(group, snapshot).values()) - old:
                    buffer.zero_()

        Background(group.device, touch)

    def fill(self, group: Group, snapshot: Snapshot) -> None:
        with self._lock:
            assigned = self._assign(group, snapshot)
            # A frozen piece is written once, so its memory goes with the snapshot.
            once = {buffer for name, buffer in assigned.items() if name.startswith(FROZEN)}
            self.buffers = [buffer for buffer in self.buffers if buffer not in once]
            for name, shard in snapshot.wanted.items():
                snapshot.buffers[name] = shard.copy_into(assigned[name][: shard.size])
            if group.device.type == "cuda":
                torch.cuda.current_stream(group.device).synchronize()
        snapshot.wanted = {}

    def _assign(self, group: Group, snapshot: Snapshot) -> dict[str, Tensor]:
        """By size, since another group gives this worker other shards, which are mostly as large."""
        spare = collections.defaultdict[int, list[Tensor]](list)
        for buffer in reversed(self.buffers):
            spare[len(buffer)].append(buffer)
        sizes = {name: size + -size % mmap.PAGESIZE for name, size in snapshot.sizes.items()}
        names = [*snapshot.wanted, *(sizes if group.local_rank < WHOLE_COPIES_PER_NODE else ())]
        found = {name: spare[sizes[name]].pop() for name in dict.fromkeys(names) if spare[sizes[name]]}
        self.buffers = list(found.values())
        spare.clear()  # Freed before more is allocated.
        for name, shard in snapshot.wanted.items():
            if name not in found:
                is_pinned = group.device.type == "cuda" and bool(shard.tensors)
                found[name] = replace(shard, size=sizes[name]).allocate(pinned=is_pinned)
                self.buffers.append(found[name])
        return found
