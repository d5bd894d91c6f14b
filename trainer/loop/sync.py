"""Brings a group to one state: the newest among its members and the run's intact checkpoints."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence, Set
from typing import Any

from trainer.checkpoint.restore import Restored, restore_newest, restore_since
from trainer.checkpoint.saver import Saver
from trainer.checks.nodes import NodeCheck
from trainer.checks.replicas import ReplicaCheck
from trainer.copying.handover import HandOver
from trainer.copying.landing import Landing
from trainer.devices.runtime import HALVES
from trainer.distributed.group import Group
from trainer.errors import StateDiscarded
from trainer.layouts.commits import Commits
from trainer.loop.cold_start import ColdStart
from trainer.process.status import WorkerStatus
from trainer.reporting.flops import peak_tflops
from trainer.reporting.reporter import Reporter
from trainer.run.catalog import Catalog
from trainer.run.folder import Submission
from trainer.run.identity import refuse_other_identity
from trainer.run.journal import Row, read_voided
from trainer.storage import StorageError
from trainer.storage.retry import retry_for
from trainer.tensors.rooms import Room
from trainer.training.state import TrainState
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
        prepare: Callable[[], None],
    ) -> None:
        """`prepare` runs the next step's `before_step`."""
        self._prepare, self.commits = prepare, Commits(lambda: state.version)
        self._run, self._workload, self._state = submission.run, workload, state
        self._saver, self._reporter, self._status = saver, reporter, status
        self._node, self.nodes = node, NodeCheck(workload, state.attributes.modules(), submission.number)
        self.replicas = ReplicaCheck(workload, state)
        self._cold_start = ColdStart(
            submission.record, workload, state, saver, reporter.events, status, self.nodes
        )
        state.find_frozen()
        self.lineage = 0
        """The last generation whose state this worker had; 0 while it has none."""

    def sync(self, group: Group, *, may_step: bool, deadly_steps: Set[int | None]) -> HandOver | None:
        """`may_step` says that this worker knows of nothing to do before the next step, unless it is deadly.

        If none does, a large state reaches newcomers during that step, and this returns their hand-over.
        """
        self._status.wait_for_others()
        runtime = self._workload.runtime
        origin = self._settle(group) if group.shards > 1 else 0
        self._workload.layout.attach(group, self._status.waiting)
        members = group.gather(
            {
                # Equal steps of different groups may differ in rounding, so the lineage counts too.
                "version": (*self._state.version, self.lineage) if self.lineage else (),
                "prepared": self._state.prepared,
                "as_built": self._state.is_as_built,
                "may_step": may_step,
                "deadly_steps": deadly_steps,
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
        hand_over = None
        if overtaken or not versions[source]:
            restored = missed or self._restore(group)
            first = self._cold_start.run(group, restored, [one["as_built"] for one in members])
            self.commits.took_state(group.shard, group.generation)
            if not restored and group.across.size > 1:
                # Equal seeds give equal weights, unless the task draws them from somewhere else.
                self._hand_over(group, group.replica_of(first)).run()
            self._reporter.rewind(restored.manifest.ledger if restored else None)
        else:
            self._saver.regroup(group, [member["saver"] for member in members], missed and missed.manifest)
            hand_over = self._share_state(group, members, source)
            self.commits.took_state(group.shard, origin)
            self._reporter.meter.take_over(group, members[source]["meter"])
        self._state.prepared = 0
        self._reporter.go_live()
        return hand_over

    def verified_state(self, group: Group) -> dict[str, Any]:
        """The state, once it is known to be finite and the same on all."""
        saved = self.own_state()
        if drift := self.replicas.compare(group, saved):
            self._hand_over(group, group.replica_of(drift.source)).run()
            saved = self.own_state()
            if group.rank == 0:
                message = f"The workers' {drift.tensor} differed by rounding. All have taken over one state"
                self._reporter.events.record("mended", message, step=self._state.step, tensor=drift.tensor)
        own = self._state.still_frozen(saved)
        pieces, not_finite = zip(*group.gather((set(own), self.replicas.non_finite(saved)[:1])), strict=True)
        self.replicas.refuse_non_finite([name for names in not_finite for name in names])
        agreed = set.intersection(*pieces)
        saved["frozen"] = self._state.frozen = {known: own[known] for known in own if known in agreed}
        return saved

    def own_state(self) -> dict[str, Any]:
        with self._status.working(self._workload.config.recovery.slow_timeout):
            return self._state.state_dict()

    def _settle(self, group: Group) -> int:
        """Afterwards only holders of the newest whole state have one. Returns the generation that made it."""
        newest, is_held, lacking = self.commits.settle(group, has_state=bool(self.lineage))
        self._status.wait_for_others()
        if lacking and group.rank == 0:
            self._explain_loss(*lacking, kept=newest[0] if newest else 0)
        if (self.lineage or self._state.step) and not is_held:
            # Loading an earlier state would not undo all that later steps have set in the task.
            if not newest or newest[0] < self._state.step:
                raise StateDiscarded("The rest of this worker's state is lost.")
            self.lineage, self._status.has_state = 0, False
        return newest[-1] if newest else 0

    def _explain_loss(self, step: int, shards: Sequence[int], *, kept: int) -> None:
        with contextlib.suppress(StorageError):
            kept = max([kept, *(found.step for found in Catalog(self._run.storage).committed()[:1])])
        if kept < step:
            message = (
                f"The run goes back to step {kept}, since no living worker holds shard "
                f"{' or '.join(map(str, shards))} (of {self._workload.layout.shards}, from 0) at step {step}"
            )
            self._reporter.events.record("rolled-back", message, step=kept, shards=list(shards))

    def _share_state(self, group: Group, members: Sequence[dict[str, Any]], source: int) -> HandOver | None:
        with_state = [rank for rank, one in enumerate(members) if one["version"]]
        states = [(one["version"], one["prepared"]) for one in members]
        holders = [rank for rank in with_state if states[rank] == states[source]]
        if group.shards > 1:  # All who still have a state have the same, and none can be spared.
            holders = with_state
            if self.lineage and self._state.prepared < 2 and any(states[rank][1] for rank in holders):
                self._prepare()
        self._workload.layout.start(as_built=False)
        if len(holders) == group.size:
            return None
        # Rank 0 always has a micro-batch, and who has older steps keeps them until it has the new ones.
        are_newcomers, step = holders[0] == 0 and holders == with_state, members[source]["version"][0] + 1
        may_step = all(one["may_step"] and step not in one["deadly_steps"] for one in members)
        return self._bring_up_to_date(group, holders, overlapped=are_newcomers and may_step)

    def _bring_up_to_date(self, group: Group, holders: Sequence[int], *, overlapped: bool) -> HandOver | None:
        hand_over, step = self._hand_over(group, holders), self._state.step
        hand_over.begin() if overlapped else hand_over.run()
        if hand_over.is_source:
            size, when = (
                hand_over.bytes_sent,
                f"during step {step + 1}" if overlapped else f"after step {step}",
            )
            message = f"Handing {size / 2**20:.1f} MiB of state over {when}"
            self._reporter.events.record("handed-over", message, step=step, bytes=size, overlapped=overlapped)
        return hand_over if overlapped else None

    def _hand_over(self, group: Group, holders: Sequence[int]) -> HandOver:
        parts = (self._workload, self._state, self._status, self.replicas, group)
        return HandOver(*parts, holders=holders, in_place=not self.lineage)

    def _restore(self, group: Group) -> Restored | None:
        landing = Landing(self._state, self._state.modules_state())
        return restore_newest(self._run, group, self._reporter.events, landing)

    def _checkpoint_missed_by(self, group: Group, versions: Sequence[tuple[int, ...]]) -> Restored | None:
        """The newest intact one, if another group has saved while all these members were away."""
        lineages = [version[-1] for version in versions if version]
        if not lineages or max(lineages) == group.generation - 1:
            return None
        patience = self._workload.config.checkpoint.max_age
        room = Room(self._workload.layout.rows_to_keep)
        return restore_since(max(lineages), self._run, group, self._reporter.events, patience, room)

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
