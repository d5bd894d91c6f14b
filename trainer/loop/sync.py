"""Brings a group to one state: the newest among its members and the run's intact checkpoints."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from trainer.checkpoint.restore import Restored, restore_newest, restore_since
from trainer.checkpoint.saver import Saver
from trainer.checks.nodes import NodeCheck
from trainer.checks.replicas import ReplicaCheck
from trainer.data.streams import changed_files
from trainer.devices.runtime import HALVES
from trainer.distributed.group import Group
from trainer.loop.initial_weights import load_initial_weights
from trainer.process.status import WorkerStatus
from trainer.reporting.flops import peak_tflops
from trainer.reporting.reporter import Reporter
from trainer.run.folder import Submission
from trainer.run.identity import RefusedChange, accept_changes, refuse_other_identity
from trainer.run.journal import Row, read_voided
from trainer.storage.retry import retry_for
from trainer.tensors import shards
from trainer.training.passes.trial import refuse_lone_samples
from trainer.training.state import TrainState
from trainer.training.variations import RATE_IS_STATE, begin_fork, parent_of, refuse_idle_optimizer_keys
from trainer.training.workload import Workload


class Synchronizer:
    def __init__(
        self,
        submission: Submission,
        workload: Workload,
        state: TrainState,
        saver: Saver,
        reporter: Reporter,
        status: WorkerStatus,
        node: str,
    ) -> None:
        self._run, self._workload, self._state = submission.run, workload, state
        self._saver, self._reporter, self._status = saver, reporter, status
        self._record = submission.record
        self._node, self.nodes = node, NodeCheck(workload, state.attributes.modules(), submission.number)
        self._replicas = ReplicaCheck(workload, state)
        self.lineage = 0
        """The last generation whose state this worker had; 0 while it has none."""

    def sync(self, group: Group) -> None:
        self._status.wait_for_others()
        runtime = self._workload.runtime
        members = group.gather(
            {
                # Equal steps of different groups may differ in rounding, so the lineage counts too.
                "version": (*self._state.version, self.lineage) if self.lineage else (),
                "prepared": self._state.prepared,
                "identity": self._workload.identity(),
                "node": self._node,
                "fingerprint": self.nodes.hash,
                "saver": self._saver.summary(),
                "rows": self._reporter.history.unwritten_rows(),
                "meter": self._reporter.meter.summary(group),
                "device": runtime.device_name,
                "precision": runtime.precision,
                "peak_tflops": self._workload.config.metrics.peak_tflops or peak_tflops(runtime.device_name),
            }
        )
        versions = [member["version"] for member in members]
        states = [(member["version"], member["prepared"]) for member in members]
        source = states.index(max(states))
        group.nodes = [member["node"] for member in members]
        if len({member["fingerprint"] for member in members}) > 1:
            self.nodes.compare(group, trusted=source if versions[source] else None)
        self._workload.keep_orders_of(members[source]["identity"])
        refuse_other_identity(members[source]["identity"], self._workload.identity())
        missed = self._checkpoint_missed_by(group, versions)
        overtaken = missed is not None and missed.manifest.step > versions[source][0]
        # Who saved later steps has written their history, which a stale rewind must not void.
        self._reporter.attach(group, [] if overtaken else self._rows_to_write(group, members, source))
        self._agree_on_precision([members[source]] if versions[source] else members)
        self._reporter.describe_devices([(member["device"], member["peak_tflops"]) for member in members])
        if overtaken or not versions[source]:
            self._start_cold(group, missed or restore_newest(self._run, group, self._reporter.events))
        else:
            if len(set(states)) > 1:
                self._bring_up_to_date(group, source, [one == states[source] for one in states])
            self._saver.regroup(group, [member["saver"] for member in members], missed and missed.manifest)
            self._reporter.meter.take_over(group, members[source]["meter"])
        self.lineage, self._state.prepared = group.generation, 0
        self._reporter.go_live()

    def verified_state(self, group: Group) -> dict[str, Any]:
        """The state, once it is known to be finite and the same on all."""
        saved = self._own_state()
        if drift := self._replicas.compare(group, saved):
            self._hand_over(group, drift.source, needed=group.rank != drift.source)
            saved = self._own_state()
            if group.rank == 0:
                message = f"The workers' {drift.tensor} differed by rounding. All have taken over one state"
                self._reporter.events.record("mended", message, step=self._state.step, tensor=drift.tensor)
        self._replicas.refuse_non_finite(saved)
        return saved

    def _own_state(self) -> dict[str, Any]:
        self._status.expect(self._workload.config.recovery.slow_timeout)
        saved = self._state.state_dict()
        self._status.wait_for_others()
        return saved

    def _bring_up_to_date(self, group: Group, source: int, is_current: Sequence[bool]) -> None:
        """Copies of a spoiled replica could outvote the sound ones, so those are compared first."""
        if sum(is_current) > 1:
            self._replicas.compare(group, self._own_state() if is_current[group.rank] else None)
        self._hand_over(group, source, needed=not is_current[group.rank])

    def _checkpoint_missed_by(self, group: Group, versions: Sequence[tuple[int, ...]]) -> Restored | None:
        """The newest intact one, if another group has saved while all these members were away."""
        lineages = [version[-1] for version in versions if version]
        if not lineages or max(lineages) == group.generation - 1:
            return None
        patience = self._workload.config.checkpoint.max_age
        return restore_since(max(lineages), self._run, group, self._reporter.events, patience)

    def _rows_to_write(self, group: Group, members: Sequence[dict[str, Any]], source: int) -> list[Row]:
        """The source's unwritten ones, after any that a cold start voided while the source was away."""
        version, rows = members[source]["version"], list(members[source]["rows"])
        if not version or version[-1] == group.generation - 1:
            return rows
        unwritten = [row for member in members for row in member["rows"]]
        read = functools.partial(read_voided, self._run.storage, version[-1], unwritten)
        return [*group.decide(lambda: retry_for(read, self._workload.config.checkpoint.max_age)), *rows]

    def _agree_on_precision(self, deciders: Sequence[dict[str, Any]]) -> None:
        """Under `auto` GPUs may differ. A start takes what all can do, and a newcomer what the run has."""
        wishes, runtime = {member["precision"] for member in deciders}, self._workload.runtime
        precision = "fp16" if "fp16" in wishes else wishes.pop()
        if precision != runtime.precision:
            message = (
                f"{runtime.device_name} would choose {runtime.precision}, but follows its group: {precision}"
            )
            self._reporter.events.record("precision", message)
            self._workload.runtime = dataclasses.replace(runtime, half=HALVES.get(precision))
            self._state.set_precision(precision)

    def _start_cold(self, group: Group, restored: Restored | None) -> None:
        workload, config = self._workload, self._workload.config
        notes = []
        if trial := self._record.trial:
            refuse_idle_optimizer_keys(trial.settings, self._state)
        if restored:
            try:
                notes = self._resume(restored, group)
            except RefusedChange as error:
                parent = parent_of(self._record, restored.manifest)
                raise error.for_a_fork_of(parent.url) if parent else error from None
        elif config.train.init_from and group.rank == 0:
            for path in load_initial_weights(workload, self._state, config.train.init_from):
                workload.warn(f"{path} keeps the weights from before train.init_from")
        for kind, message in notes if group.rank == 0 else ():
            self._reporter.events.record(kind, message, step=self._state.step)
        self._status.expect(config.recovery.slow_timeout)
        self._state.refuse_what_needs_pickle()
        if group.rank == 0:
            refuse_lone_samples(workload, self._state.step, [phase.name for phase in self._state.phases])
        self._status.wait_for_others()
        if not restored:
            # Equal seeds give equal weights, unless the task draws them from somewhere else.
            self._hand_over(group, source=0, needed=group.rank != 0)
        self._reporter.rewind(restored.manifest.ledger if restored else None)

    def _resume(self, restored: Restored, group: Group) -> list[tuple[str, str]]:
        """Returns the kind and the message of each event to record."""
        manifest, saved = restored
        workload = self._workload
        workload.keep_orders_of(manifest.identity)
        files = changed_files(workload.streams.values())
        changes = accept_changes(manifest.identity, workload.identity(), workload.config.train, files)
        probes = (manifest.model_extra or {}).get("probes")
        altered = probes and not changes.data and self.nodes.changes_since(probes, group)
        self._load(saved)
        if parent := parent_of(self._record, manifest):
            begin_fork(parent, workload, self._state, saved)
        elif self._state.has_new_rate_outranked_by(saved):
            workload.warn(RATE_IS_STATE)
        self._saver.restored(self._state.version, manifest.time)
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

    def _hand_over(self, group: Group, source: int, needed: bool) -> None:
        if group.size == 1:
            return
        pieces = shards.split(self._state.state_dict()) if group.rank == source else []
        received = []
        for index, size in enumerate(group.gather([piece.size for piece in pieces])[source]):
            buffer = group.broadcast_bytes(pieces[index].pack() if pieces else None, size, source)
            if needed:
                received.append(buffer)
        if needed:
            self._load(shards.join(received))

    def _load(self, saved: Any) -> None:
        self._status.expect(self._workload.config.recovery.slow_timeout)
        self._state.load_state_dict(saved)
        self._status.wait_for_others()
