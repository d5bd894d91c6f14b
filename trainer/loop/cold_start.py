"""The state of a group in which no worker has one: a checkpoint's, or else the task's own."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer.checkpoint.restore import Restored
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.weights import load_weights, start_from, with_plain_names
from trainer.checks.nodes import NodeCheck
from trainer.data.streams import changed_files
from trainer.devices.runtime import modules_of
from trainer.distributed.group import Group
from trainer.errors import StateDiscarded
from trainer.process.status import WorkerStatus
from trainer.run.identity import RefusedChange, accept_changes
from trainer.run.journal import EventLog
from trainer.run.records import Submitted
from trainer.tensors.codec import flatten
from trainer.tensors.rooms import Room
from trainer.training.passes.trial import refuse_lone_samples
from trainer.training.state import TrainState
from trainer.training.variations import RATE_IS_STATE, begin_fork, parent_of, refuse_idle_optimizer_keys
from trainer.training.workload import Workload


class ColdStart:
    def __init__(
        self,
        record: Submitted,
        workload: Workload,
        state: TrainState,
        saver: Saver,
        events: EventLog,
        status: WorkerStatus,
        nodes: NodeCheck,
    ) -> None:
        self._record, self._workload, self._state, self._saver = record, workload, state, saver
        self._events, self._status, self._nodes = events, status, nodes

    def run(self, group: Group, restored: Restored | None, as_built: Sequence[bool]) -> int:
        """Without a checkpoint, only one replica gets the state. This returns its first rank."""
        workload, config = self._workload, self._workload.config
        notes = []
        if not restored and not (all if group.shards > 1 else any)(as_built):
            raise StateDiscarded("The run's state is lost, and no worker still has the one to start from.")
        first = 0 if restored else as_built.index(True)
        is_first = group.across.rank == first
        with self._status.working(config.recovery.slow_timeout):
            self._state.is_as_built &= group.shards == 1  # It keeps only its own rows from here on.
            workload.layout.start(as_built=is_first and not restored, restored=restored and restored.state)
        if trial := self._record.trial:
            refuse_idle_optimizer_keys(trial.settings, self._state)
        if restored:
            try:
                notes = self._resume(restored, group)
            except RefusedChange as error:
                parent = parent_of(self._record, restored.manifest)
                raise error.for_a_fork_of(parent.url) if parent else error from None
        elif config.train.init_from and is_first:
            for path in _load_initial_weights(workload, self._state, config.train.init_from):
                workload.warn(f"{path} keeps the weights from before train.init_from")
            self._state.find_frozen()
        if group.shards > 1 or self._state.is_large:
            notes.append(("memory", self._estimate()))
        for kind, message in notes if group.rank == 0 else ():
            self._events.record(kind, message, step=self._state.step)
        self._status.expect(config.recovery.slow_timeout)
        self._state.refuse_what_needs_pickle()
        with workload.layout.together():
            if group.rank == first:
                refuse_lone_samples(workload, self._state.step, [phase.name for phase in self._state.phases])
        self._status.wait_for_others()
        return first

    def _estimate(self) -> str:
        held, gathered = self._state.estimated_bytes(), self._workload.layout.gathered_bytes()
        words = f"Each worker needs about {held / 2**20:,.1f} MiB for weights, gradients and the optimizer"
        words += f", {gathered / 2**20:,.1f} MiB for what a pass gathers," if gathered else ","
        return f"{words} and more for activations"

    def _resume(self, restored: Restored, group: Group) -> list[tuple[str, str]]:
        """Returns the kind and the message of each event to record."""
        manifest, saved = restored
        workload = self._workload
        workload.keep_orders_of(manifest.identity)
        files = changed_files(workload.streams.values())
        changes = accept_changes(manifest.identity, workload.identity(), workload.config.train, files)
        probes = (manifest.model_extra or {}).get("probes")
        altered = probes and not changes.data and self._nodes.changes_since(probes, group)
        with self._status.working(workload.config.recovery.slow_timeout):
            self._state.load_state_dict(saved)
        if parent := parent_of(self._record, manifest):
            begin_fork(parent, workload, self._state, saved)
        elif self._state.has_new_rate_outranked_by(saved):
            workload.warn(RATE_IS_STATE)
        self._saver.restored(self._state.version, manifest)
        notes = [("restored", f"Resuming from the checkpoint of step {manifest.step}")]
        if changes.data:
            self._workload.change_data(manifest.step, manifest.identity)
            notes.append(("data-changed", f"The run goes on with new data: {changes.data}.{files}"))
        elif files:
            notes.append(("data-changed", f"WARNING: The training data looks the same.{files}"))
        if altered:
            notes.append(
                ("data-changed", f"WARNING: The data has changed since the checkpoint, in {altered}")
            )
        if changes.micro_batch:
            notes.append(
                ("micro-batch-changed", f"The run goes on with less at a time: {changes.micro_batch}")
            )
        if absent := self._state.absent_from(saved):
            self._workload.warn(f"The checkpoint holds no state for {', '.join(absent)}.")
        return notes


def _load_initial_weights(workload: Workload, state: TrainState, origin: str) -> list[str]:
    """`train.init_from` comes after the task is built, and so after any copy that it has made of its model.

    Modules that are copies get them too. This returns the paths of other saved copies, which are now stale.
    """
    model = workload.task.model
    copies = [
        part for one in modules_of(workload.task) for part in (one, *one.children()) if _is_copy(part, model)
    ]
    largest = max(model.parameters(), key=Tensor.numel).detach()
    old = largest.clone()
    start_from(model, origin, workload.config.s3, Room(workload.layout.rows_to_keep, weights_only=True))
    for copy in copies:
        load_weights(copy, model.state_dict())
    if _equal(old, largest) or (old == old.flatten()[0]).all():
        return []
    return [path for path, tensor in flatten(state.state_dict())[1].items() if _equal(tensor, old)]


def _is_copy(module: nn.Module, model: nn.Module) -> bool:
    ours, theirs = (with_plain_names(dict(one.named_parameters())) for one in (model, module))
    return (
        module is not model and ours.keys() == theirs.keys() and all(_equal(ours[n], theirs[n]) for n in ours)
    )


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first.to(second), second)
