"""A worker's one snapshot: how it is taken, and what becomes of it when the group changes.

All workers call the same methods at the same step boundaries, so they agree without asking each other.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

from trainer.checkpoint.policy import Action, SaveTimer
from trainer.checkpoint.snapshot import HostMemory, Snapshot, plan_snapshot
from trainer.checkpoint.upload import Destination, Upload
from trainer.config.model import Checkpoint
from trainer.distributed.group import Group
from trainer.errors import CheckpointError
from trainer.run.catalog import Manifest
from trainer.storage import StorageError
from trainer.tensors import shards

Version = tuple[int, int]
"""Of a state: its step, and the last step that was validated."""


class Saver:
    def __init__(
        self, destination: Destination, settings: Checkpoint, before_commit: Callable[[], None]
    ) -> None:
        self._destination, self._before_commit = destination, before_commit
        self.memory = HostMemory()
        self._stored: set[str] = set()
        """The signatures of the frozen pieces that some checkpoint has brought into the storage."""
        self._snapshot: Snapshot | None = None
        self._upload: Upload | None = None
        self._serial = 0
        self.timer = SaveTimer(settings, time.monotonic)
        self._shared_error: str | None = None
        self.storage_error: str | None = None
        """What holds up the group's save, whichever worker met it."""
        self.in_flight: tuple[Manifest, Version] | None = None
        """What the group is saving, whether or not this worker has a share in it."""
        self.committed: Version = (0, -1)
        self.committed_at: float | None = None
        self.verifies_frozen = False
        """Whether to read the stored frozen pieces back, as is due before a run may succeed."""
        self.owed = False
        """A save fell due while another was under way, or was lost with a worker."""

    @property
    def busy(self) -> bool:
        return self._upload is not None and not self._upload.done

    @property
    def error_changed(self) -> bool:
        """Whether this worker has something new for `share_errors`."""
        return self._own_storage_error() != self._shared_error

    @property
    def is_void(self) -> bool:
        """Whether the save under way has turned out to need a frozen piece that is no longer stored."""
        return self._upload is not None and self._upload.is_void

    def has(self, version: Version) -> bool:
        return version == (self.in_flight[1] if self.in_flight else self.committed)

    def restored(self, version: Version, manifest: Manifest) -> None:
        """The checkpoint's state has replaced this worker's, and with it any snapshot."""
        self._forget_upload()
        self._snapshot, self.owed = None, False
        self.committed, self.committed_at, self._stored = version, manifest.time, set(manifest.frozen)
        self.timer.committed()

    def follow(self, action: Action) -> None:
        """A save stays owed until its snapshot is taken, or the state turns out to be saved already."""
        self.owed = action is Action.POSTPONE or (self.owed and action is not Action.NOTHING)

    def save(self, group: Group, state: Any, draft: Manifest, version: Version) -> None:
        """Returns once the state is copied to host memory. It replaces the snapshot in flight."""
        self.abandon()
        self._snapshot = self._upload = None
        self.memory.fill(group, snapshot := self.plan(group, state, kept=_is_kept(draft)))
        self.upload(group, snapshot, draft, version)

    def plan(self, group: Group, state: Any, *, kept: bool = False) -> Snapshot:
        return plan_snapshot(group, state, self._stored, kept=kept)

    def upload(self, group: Group, snapshot: Snapshot, draft: Manifest, version: Version) -> None:
        """Of a snapshot that is filled."""
        self._snapshot = snapshot
        self.timer.snapshot_taken()
        self.owed = False
        self._start(group, draft.replace(frozen_sizes=snapshot.frozen), version, range(group.size))

    def share_errors(self, group: Group) -> None:
        """Any worker's upload may be held up alone, while another writes the status or gives up first."""
        self._shared_error = self._own_storage_error()
        self.storage_error = next(filter(None, group.gather(self._shared_error)), None)

    def observe(self, anyone_busy: bool, is_void: bool = False) -> None:
        """Takes in a vote, and ends the run if saves have waited too long."""
        if self.in_flight is None:
            return
        if is_void:
            self.in_flight = self._snapshot = self._upload = None
            self._stored, self.owed = set(), True
            return
        if not anyone_busy:
            self.committed, self.committed_at = self.in_flight[1], time.time()
            self._stored.update(self.in_flight[0].frozen)
            self.in_flight = self._snapshot = self._upload = None
            self.timer.committed()
            return
        if (error := self._own_error) and not isinstance(error, StorageError):
            raise error
        if self.timer.expired:
            raise CheckpointError(
                f"No checkpoint could be written for {self.timer.waited:.0f} s, which is past "
                f"checkpoint.max_age: {self.storage_error or 'the storage has not finished the upload'}"
            )

    def finish_share(self, patience: float) -> None:
        """Waits for this worker's part of the save under way. The other workers need not call this."""
        if self._upload:
            self._upload.wait(patience)

    def abandon(self) -> None:
        if self._upload:
            self._upload.abandon()

    def summary(self) -> dict[str, Any]:
        """What the next group needs to know of this worker."""
        holds = None
        if self.in_flight and self._snapshot and self._snapshot.is_whole:
            holds = (self.in_flight[1], self.in_flight[0].model_dump_json())
        # A sharded run does not train on until a kept step is saved, and so can save it again.
        can_save_again = self._snapshot is not None and self._snapshot.is_sharded
        kept = self.in_flight if self.in_flight and _is_kept(self.in_flight[0]) else None
        return {
            "stored": self._stored,
            "committed": self.committed,
            "committed_at": self.committed_at,
            "owed": self.owed or self.in_flight is not None,
            "irreplaceable": kept[1] if kept and not can_save_again else (),
            "holds": holds,
        }

    def regroup(
        self, group: Group, summaries: Sequence[dict[str, Any]], missed: Manifest | None = None
    ) -> None:
        """Finishes an interrupted save from a whole snapshot if someone has one, else owes a new save.

        `missed` is an intact checkpoint that no member knows of. An older snapshot must not be saved over it.
        """
        self._forget_upload()
        known = [
            *summaries,
            *([{"committed": (missed.step, -1), "committed_at": missed.time}] if missed else ()),
        ]
        latest = max(known, key=lambda summary: (summary["committed"], summary["committed_at"] or 0))
        if latest["committed"] > self.committed:
            self.timer.committed()
        self.committed, self.committed_at = latest["committed"], latest["committed_at"]
        self._stored = set().union(*(summary["stored"] for summary in summaries))
        self.owed = any(summary["owed"] for summary in summaries)
        held = max((summary["holds"] for summary in summaries if summary["holds"]), default=None)
        holders = [rank for rank, summary in enumerate(summaries) if summary["holds"] == held]
        if held is None or held[0] <= self.committed or group.rank not in holders:
            self._snapshot = None
        lost = max(summary["irreplaceable"] for summary in summaries)
        if held and held[0] > self.committed:
            self._start(group, Manifest.model_validate_json(held[1]), held[0], holders)
        elif lost > self.committed and group.rank == 0:
            message = f"WARNING: the save of step {lost[0]} lost all its copies, and may be missing"
            self._destination.events.record("checkpoint-lost", message, step=lost[0])

    def _forget_upload(self) -> None:
        self.abandon()
        self._serial, self._upload, self.in_flight = 0, None, None
        self._shared_error = self.storage_error = None

    @property
    def _own_error(self) -> Exception | None:
        return self._upload.error if self._upload else None

    def _own_storage_error(self) -> str | None:
        error = self._own_error
        return str(error) if isinstance(error, StorageError) else None

    def _start(self, group: Group, draft: Manifest, version: Version, holders: Sequence[int]) -> None:
        draft = draft.replace(generation=group.generation, serial=self._serial)
        self._serial += 1
        self.in_flight = (draft, version)
        self.timer.upload_started()
        # Rank 0 commits even with no share, since it alone can write the history up to that step first.
        uploaders = sorted({0, *holders})
        if group.rank in uploaders:
            snapshot = self._snapshot
            share = dict(snapshot.buffers) if snapshot else {}
            if snapshot and not snapshot.is_sharded:
                owners = zip(
                    snapshot.sizes, shards.assign([*snapshot.sizes.values()], len(holders)), strict=True
                )
                share = {
                    name: snapshot.buffers[name] for name, owner in owners if holders[owner] == group.rank
                }
            self._upload = Upload(
                self._destination,
                draft,
                share,
                position=uploaders.index(group.rank),
                uploaders=len(uploaders),
                before_commit=self._before_commit,
                superseded=group.broken,
                verifies_frozen=self.verifies_frozen,
            )


def _is_kept(draft: Manifest) -> bool:
    return draft.permanent or draft.step in draft.best.values()
