"""A snapshot that is copied and checked while the next step computes, and counts only if all went well."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trainer.checkpoint.saver import Saver
from trainer.checks.replicas import ReplicaCheck
from trainer.copying.landing import is_large
from trainer.devices.background import Background
from trainer.distributed.group import Group
from trainer.run.catalog import FROZEN, Manifest
from trainer.tensors import digests, frozen, shards
from trainer.tensors.codec import flatten, unflatten
from trainer.training.state import TrainState


class BackgroundSave:
    def __init__(
        self,
        state: TrainState,
        saved: Mapping[str, Any],
        draft: Manifest,
        group: Group,
        saver: Saver,
        replicas: ReplicaCheck,
    ) -> None:
        self._draft, self._version = draft, state.version
        self._group, self._saver, self._replicas = group, saver, replicas
        steady, (skeleton, tensors) = state.steady_memory(), flatten(saved)
        self._tensors = {
            name: one if one.data_ptr() in steady else _copy(one) for name, one in tensors.items()
        }
        self._saved = unflatten(skeleton, self._tensors)
        self._snapshot = saver.plan(group, self._saved)
        # A task may write into its weights in the forward pass, and through `.data` that leaves no trace.
        exposed = state.exposed_memory()
        self._before = {
            name: digests.checksum(tensor)
            for key, shard in self._snapshot.wanted.items()
            for name, tensor in shard.tensors.items()
            if tensor.data_ptr() in exposed and not key.startswith(FROZEN)
        }
        self._job = Background(group.device, self._work)

    def wait(self) -> None:
        """The state must not change before this has returned."""
        self._job.wait()

    def commit(self) -> bool:
        """Starts the upload, unless any worker has a doubt. A save that training waits for settles those."""
        group, (common, rows) = self._group, self._job.result() or (None, None)
        is_sound = len(set(group.hashes(common))) == 1 and common is not None
        if is_sound and group.shards > 1:
            hashes = group.hashes(rows)
            is_sound = hashes[group.shards :] == hashes[: -group.shards]
        if is_sound:
            self._saver.upload(self._group, self._snapshot, self._draft, self._version)
        return is_sound

    def _work(self) -> tuple[list[str], str] | None:
        """Returns what all workers must agree on, and what the holders of a shard must. None is a doubt."""
        self._saver.memory.fill(self._group, self._snapshot)
        pieces = self._saved["frozen"]
        if not self._is_untorn() or frozen.unchanged(pieces, self._tensors) != pieces:
            return None
        if self._replicas.non_finite(self._saved):
            return None
        if self._group.size == 1:
            return [], ""
        hashes = self._replicas.hashes(self._saved)
        return [hashes.common, *pieces], hashes.rows

    def _is_untorn(self) -> bool:
        copies: dict[str, Tensor] = {}
        for key, buffer in self._snapshot.buffers.items():
            copies |= (some := shards.read(buffer).tensors)
            if key.startswith(FROZEN) and not key.endswith(frozen.signature(some)):
                return False
        after = [digests.checksum(copies[name]) for name in self._before]
        return digests.read_all(after) == digests.read_all(list(self._before.values()))


def _copy(tensor: Tensor) -> Tensor:
    """A large one goes to the host, since the step may need all of the device's memory."""
    return tensor.to("cpu", copy=True) if is_large(tensor) else tensor.clone()
