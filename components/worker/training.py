"""A worker builds the task once, then trains in one group after another."""

import contextlib
import threading

from components.lifecycle import exit_codes
from components.rendezvous.generation import Generation
from components.rendezvous.joining import Rendezvous
from components.rendezvous.messages import Roster, Rules, Verdict
from components.rendezvous.transport import Transport
from components.worker import drill_ailments, process_group
from components.worker.assignment import Assignment
from components.worker.drill_notes import DrillNotes
from trainer.config.units import number_of
from trainer.devices.check import check_health
from trainer.devices.runtime import set_up_process
from trainer.distributed import nccl_settings
from trainer.distributed.group import Group
from trainer.distributed.nccl import Nccl
from trainer.distributed.stalls import EVERYONE_WAITED
from trainer.errors import GroupBroken, StateDiscarded
from trainer.loop.deadline import watch_grace_period
from trainer.loop.trainer import Exit, Observer, Trainer
from trainer.process.loading import build_task
from trainer.process.status import Stop, WorkerStatus
from trainer.run.folder import DamagedRecord, Submission
from trainer.storage import StorageError
from trainer.storage.publisher import Publisher
from trainer.training.workload import Workload

MOST_FRUITLESS_GROUPS = 5
"""Of the same members, with no step done. Then something is wrong that regrouping does not cure."""
OVERDUE = "a worker that was told to stop could not wait for the step's end"


class Worker:
    def __init__(
        self,
        submission: Submission,
        assignment: Assignment,
        status: WorkerStatus,
        publisher: Publisher,
        observer: Observer | None = None,
        transport: Transport | None = None,
    ) -> None:
        self._config = config = submission.task_config
        self._submission, self._status = submission, status
        status.expect(config.recovery.slow_timeout)
        runtime = set_up_process(config, assignment.local_rank, assignment.workers_on_host)
        check_health(runtime.device)
        # All that is slow comes before joining, so that the others barely pause.
        self._trainer = Trainer(
            submission,
            Workload(build_task(config), config, runtime),
            status,
            publisher,
            observer,
            assignment.node.name,
        )
        if isinstance(observer, DrillNotes):
            drill_ailments.expose(self._trainer.workload, observer, assignment.node.name)
        nodes, recovery = config.resources.nodes, config.recovery
        self._rendezvous = Rendezvous(
            submission.run,
            submission.number,
            Rules(
                nodes.min,
                nodes.max,
                recovery.heartbeat_timeout,
                recovery.join_window,
                recovery.min_nodes_timeout,
                config.train.shards,
            ),
            member_id=assignment.member_id,
            node=assignment.node,
            report=self._trainer.events.record,
            storage_patience=config.checkpoint.max_age,
            transport=transport,
        )
        self._previous: Generation | None = None
        self._checked_network = self._is_overdue = False
        self._fruitless: list[tuple[set[str], int]] = []

    def run(self) -> int:
        status, done = self._status, threading.Event()
        watch_grace_period(
            self._config.recovery.grace_period, status, self._trainer.voter, self._give_up, done
        )
        try:
            self._warm_up()
            return self._train_in_groups()
        except StateDiscarded:
            return exit_codes.LEFT  # Its agent starts another in its place.
        except Exception as error:
            place = (status.generation, status.rank, status.step)
            with contextlib.suppress(Exception):  # Its device may be past saving, and the first error counts.
                if self._trainer.withdraw(error):
                    self._train_in_groups()
            status.generation, status.rank, status.step = place
            raise
        finally:
            done.set()

    def _warm_up(self) -> None:
        """Only beside others. At a start all are slow at once, and one must keep its state as built."""
        self._status.wait_for_others()
        if self._config.train.shards > 1:  # A pass needs the other shards.
            return
        with contextlib.suppress(StorageError, DamagedRecord):
            progress = self._submission.progress()
            if progress and self._rendezvous.is_state_held(progress.generation):
                self._trainer.warm_up(max(1, progress.step))

    def _give_up(self) -> None:
        """From another thread. A shard cannot be saved alone, so its holder joins another group for that."""
        self._is_overdue = self._config.train.shards == 1
        if generation := self._rendezvous.current:
            generation.propose(Verdict(cause="lost", detail=OVERDUE))
            generation.ended.wait(1.0)
            generation.end()

    def _is_out_of_time(self) -> bool:
        """All who were told go by the first one's word, or their next group would fence its save."""
        current = self._rendezvous.current
        follows = self._status.stop and current and current.verdict.detail == OVERDUE
        return self._is_overdue or bool(follows and self._config.train.shards == 1)

    def _is_leaving(self) -> bool:
        """One that has failed would otherwise wait as a spare."""
        has_failed = self._trainer.voter.has_failed and self._config.train.shards > 1
        return self._status.stop != Stop.NO or has_failed

    def _train_in_groups(self) -> int:
        while True:
            self._status.wait_for_others()
            generation = self._rendezvous.join(giving_up=self._is_leaving, abandon=self._is_out_of_time)
            if self._is_out_of_time() and (last := self._rendezvous.current):
                with contextlib.suppress(GroupBroken):  # Others have gone on, and have its steps.
                    self._trainer.save_alone(last.number, stopping=True)
                return exit_codes.LEFT
            if generation is None:
                return exit_codes.LEFT
            try:
                exit = self._train(generation)
            except GroupBroken as error:
                self._refuse_to_go_in_circles(generation, error)
                continue
            if exit in (Exit.SUCCEEDED, Exit.CANCELLED):
                return exit_codes.OVER
            if exit in (Exit.PREEMPTED, Exit.LEAVING):
                return exit_codes.LEFT

    def _refuse_to_go_in_circles(self, generation: Generation, error: GroupBroken) -> None:
        assert generation.roster
        detail = generation.verdict.detail
        # Otherwise only the worker that met the backend's error can say what it was.
        if not (words := detail if detail in (process_group.NCCL_TIMED_OUT, EVERYONE_WAITED) else str(error)):
            return
        attempt = (_ids(generation.roster), self._trainer.state.step)
        self._fruitless = [earlier for earlier in self._fruitless if earlier == attempt] + [attempt]
        if len(self._fruitless) >= MOST_FRUITLESS_GROUPS:
            nodes = ", ".join(map(str, generation.roster.nodes.values()))
            raise ConnectionError(
                f"The workers of {nodes} are all alive, yet cannot communicate: {words}"
            ) from error

    def _train(self, generation: Generation) -> Exit:
        group, verdict = None, Verdict(cause="lost")
        try:
            group = self._connect(generation)
            exit = self._trainer.train(group)
            verdict = self._agree_on_verdict(generation, group, exit)
        except Exception:
            self._leave(generation, group, verdict)
            raise
        if exit in (Exit.NEWCOMERS, Exit.OTHERS_LEAVING):
            self._leave(generation, group, verdict)
        return exit

    def _connect(self, generation: Generation) -> Group:
        assert generation.roster
        previous, self._previous = self._previous, generation
        # If regrouping itself stalls, the agent replaces this worker.
        recovery, device = self._config.recovery, self._trainer.workload.runtime.device
        self._status.expect(2 * recovery.hang_timeout + process_group.CONNECT_TIMEOUT.total_seconds())
        train = self._config.train
        group = process_group.connect(
            generation,
            device,
            recovery.collective_timeout,
            recovery.hang_timeout,
            train.bitwise,
            train.shards,
        )
        group.can_spare_a_node = len(generation.roster.nodes) > self._config.resources.nodes.min
        group.cause = previous.verdict.cause if previous else None
        if group.rank == 0:
            self._announce(generation, previous, group)
        if isinstance(group.backend, Nccl) and group.local_rank == 0:
            self._warn_of_tcp(generation)
        return group

    def _warn_of_tcp(self, generation: Generation) -> None:
        assert generation.roster
        hosts = {node.host for node in generation.roster.nodes.values()}
        if len(hosts) > 1 and not self._checked_network:
            self._checked_network = True
            if reason := nccl_settings.why_no_rdma():
                message = f"WARNING: {generation.context.node} exchanges gradients over TCP. {reason}"
                self._trainer.events.record("network", message)

    def _agree_on_verdict(self, generation: Generation, group: Group, exit: Exit) -> Verdict:
        if exit is Exit.NEWCOMERS:
            return Verdict.model_validate_json(
                group.decide(Verdict(cause="joined", joining=generation.joining).model_dump_json)
            )
        if exit in (Exit.LEAVING, Exit.OTHERS_LEAVING):
            leaving = group.gather(self._rendezvous.member.id if exit is Exit.LEAVING else None)
            return Verdict(cause="left", gone=tuple(filter(None, leaving)))
        return Verdict(cause="left")

    def _leave(self, generation: Generation, group: Group | None, verdict: Verdict) -> None:
        generation.propose(verdict)
        if group:
            self._status.expect(self._config.recovery.hang_timeout)
            process_group.drop(group)
        member = self._rendezvous.member = self._rendezvous.member.replace(holding=self._trainer.holding)
        if self._trainer.has_state and member.since is None:
            self._rendezvous.member = member.replace(since=generation.number)

    def _announce(self, generation: Generation, previous: Generation | None, group: Group) -> None:
        assert generation.roster
        before = previous.roster.members if previous and previous.roster else ()
        spares = generation.roster.spares
        now = _ids(generation.roster) | {member.id for member in spares}
        gone = [
            {"rank": rank, "node": member.node.name, "host": member.node.host}
            for rank, member in enumerate(before)
            if member.id not in now
        ]
        cause = previous.verdict.cause if previous else "started"
        size = f"{number_of(group.size, 'worker')} on {number_of(len(generation.roster.nodes), 'node')}"
        parts = [f"{'Training' if group.enough else 'Waiting for more nodes'} with {size}"]
        if group.shards > 1:
            parts[0] += f", as {number_of(group.size // group.shards, 'replica')} of {group.shards} shards"
            parts += [f"a worker on {one.node.name} waits as a spare" for one in spares]
        verb = "left" if cause == "left" else "was lost"
        parts += [f"rank {one['rank']} ({one['node']}, host {one['host']}) {verb}" for one in gone]
        if previous and previous.verdict.detail:
            parts.append(previous.verdict.detail)
        self._trainer.events.record(
            "group",
            "; ".join(parts),
            cause=cause,
            generation=group.generation,
            step=self._trainer.state.step,
            world_size=group.size,
            nodes=[member.node.name for member in generation.roster.members],
            gone=gone,
        )


def _ids(roster: Roster) -> set[str]:
    return {member.id for member in roster.members}
