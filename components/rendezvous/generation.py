"""One member's part in one generation: signing in, watching the others, and learning that it has ended.

A call to a frozen c10d store never returns, so each is made in a daemon thread that nobody waits for.
"""

import contextlib
import itertools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch.distributed import Store

from components.rendezvous.lease import ask_for_lease
from components.rendezvous.messages import (
    MISSES,
    Invitation,
    Member,
    Roster,
    Rules,
    Verdict,
    admissible,
    are_worth_a_regroup,
    complete_nodes,
    parse_members,
    sign,
)
from components.rendezvous.network import Node, Promptness, interface_of
from components.rendezvous.signing import Key, SignedStore, Written
from components.rendezvous.transport import BackendStore, Transport
from trainer.distributed import nccl_settings
from trainer.run.folder import DamagedRecord, RunFolder
from trainer.storage import StorageError


@dataclass
class Context:
    """What a member keeps from one generation to the next."""

    run: RunFolder
    rules: Rules
    node: Node
    network: Transport
    report: Callable[[str, str], None]
    """Takes an event's kind and message."""
    key: Key
    last_size: int = 0
    reported_address: str | None = None
    coordinator_misses: Counter[str] = field(default_factory=Counter)
    taken_for_dead: set[str] = field(default_factory=set)
    promptness: Promptness = field(default_factory=Promptness)


class Generation:
    def __init__(self, context: Context, number: int, invitation: Invitation, member: Member) -> None:
        assert invitation.coordinator
        self.context, self.number, self.invitation, self._member = context, number, invitation, member
        self._coordinator = invitation.coordinator
        self.roster: Roster | None = None
        self.rank: int | None = None
        self.joining: tuple[Member, ...] = ()
        self.verdict = Verdict(cause="lost")
        self.decided, self.ended, self.newcomers = threading.Event(), threading.Event(), threading.Event()
        self.unreachable = False
        self.is_held_up: Callable[[], bool] = lambda: False
        """Whether this member's training is waiting for others."""
        self.given_up: str | None = None
        """Why its coordinator, if this member is it, will never close the roster."""
        self.is_short = False
        """Whether its coordinator, if this member is it, has found too few left to hold the model."""
        # The coordinator's id tells this generation from its namesake in a copy of the run's folder.
        self._key = context.key.derive(f"generation {number} {self._coordinator.id}")
        self._written: Written = {}
        self._backend_stores: list[Store] = []
        self._reached = threading.Event()
        self._lock = threading.Lock()
        self._in_background(self._watch_coordinator)
        self._in_background(self._attend)

    def connect(self, prefix: str) -> Store:
        """A store for a backend, which works for as long as this object is kept."""
        # Through a proxy, so that the connection closes with the last reference and not at some collection.
        this = weakref.proxy(self)
        self._backend_stores.append(store := BackendStore(lambda: this._connect(), prefix))
        return store

    def signed(self, store: Store) -> SignedStore:
        return SignedStore(store, self._key, self._written)

    def own_address(self) -> str:
        """This node's address on the way to another node of the group."""
        assert self.roster
        own, network = self.context.node, self.context.network
        others = [node for node in self.roster.nodes.values() if node.addresses != own.addresses]
        route = network.route(others[0]) if others and len(own.addresses) > 1 else None
        return route[1] if route and route[1] in own.addresses else own.addresses[0]

    def report_address(self) -> None:
        """Says where this node exchanges gradients, unless that is as before."""
        if (address := self.own_address()) != self.context.reported_address:
            self.context.reported_address = address
            where = f"{address} ({interface})" if (interface := interface_of(address)) else address
            chosen = nccl_settings.setting("NCCL_SOCKET_IFNAME")
            but = (
                f", but NCCL_SOCKET_IFNAME is {chosen}" if chosen and chosen.lstrip("=") != interface else ""
            )
            self.context.report("address", f"{self.context.node} uses {where} for the group{but}")

    def propose(self, verdict: Verdict) -> None:
        """Ends the generation through its store. So a member that is cut off cannot end it for the rest."""
        with self._lock:
            if self.ended.is_set():
                return
            self.verdict = verdict
        self._in_background(lambda: self._store.append("verdict", verdict.encode()))

    def end(self, verdict: Verdict | None = None) -> None:
        with self._lock:
            if not self.ended.is_set():
                self.verdict = verdict or self.verdict
                self.ended.set()
                self.decided.set()

    def _connect(self) -> SignedStore:
        """A connection of its own for the caller, since a waiting call blocks all others on one."""
        route = self.context.network.route(self._coordinator.node)
        if route is None or self.ended.is_set():
            raise RuntimeError("the coordinator is gone")
        timeout = self.context.rules.heartbeat_timeout
        return self.signed(self.context.network.connect_store(route[0], self.invitation.port, timeout))

    def _in_background(self, duty: Callable[[], object]) -> None:
        def run() -> None:
            try:
                duty()
            except RuntimeError:  # The store has closed.
                self.end()

        threading.Thread(target=run, name=f"generation-{self.number}", daemon=True).start()

    def _attend(self) -> None:
        while not self._reached.wait(0.1):
            if self.ended.is_set():
                return
        waiting, self._store = self._connect(), self._connect()
        self._in_background(self._keep_written)
        if self._member.id in self.invitation.barred:
            self._in_background(self._sign_in_late)
        else:
            sign(waiting, "joined", self._member)
        self.roster = roster = Roster.model_validate_json(waiting.get("roster"))
        self._written.pop("joined", None)
        self.rank = rank = roster.rank_of(self._member.id)
        self.decided.set()
        if rank is None:
            self._in_background(lambda: self._ask_to_join(roster))
        elif others := [*roster.members[rank + 1 :], *roster.members[:rank]]:
            self._in_background(lambda: self._watch(others[:1]))
            # Slowly all the others too, to find a link that is cut between just two nodes.
            self._in_background(lambda: self._watch(others[1:]))
        if rank == 0:
            self._in_background(lambda: self._look_for_newcomers(roster))
        self.end(Verdict.model_validate_json(waiting.get("verdict")))

    def _keep_written(self) -> None:
        while not self.ended.wait(self.context.rules.heartbeat_timeout):
            self._store.restore()

    def _sign_in_late(self) -> None:
        """A member that was found silent stays out, unless the roster cannot close without it."""
        while not self.decided.wait(
            max(self.context.rules.join_window, self.context.rules.heartbeat_timeout)
        ):
            nodes = dict.fromkeys(member.node for member in parse_members(self._store.read_all("joined")))
            if all(self.context.network.living(node) is not None for node in nodes):
                return sign(self._store, "joined", self._member)
        return None

    def _ask_to_join(self, roster: Roster) -> None:
        """Only once every member is within reach, or its joining would just break the group."""
        for node in roster.nodes.values():
            for misses in itertools.count(1):
                if self.ended.is_set() or self.context.network.living(node) is not None:
                    break
                if misses == MISSES:
                    self._report_unreachable(node)
        sign(self._store, "waiting", self._member)

    def _look_for_newcomers(self, roster: Roster) -> None:
        rules, network = self.context.rules, self.context.network
        first_seen: dict[str, float] = {}
        dead: set[str] = set()
        while not self.ended.wait(0.05):
            if not (asking := self._store.read_all("waiting")):
                continue
            waiting = [member for member in parse_members(asking) if member.id not in dead]
            welcome = admissible(roster, waiting, rules)
            dead.update(
                m.id for m in welcome if m.id not in first_seen and m.id not in (network.living(m.node) or ())
            )
            # A node's workers get ready one by one, and should cost the others one pause, not one each.
            complete, now = complete_nodes([*roster.members, *welcome]), time.monotonic()
            self.joining = tuple(
                member
                for member in welcome
                if member.id not in dead
                if now - first_seen.setdefault(member.id, now) >= rules.join_window
                or member.node.id in complete
            )
            if are_worth_a_regroup(roster, self.joining, rules):
                self.newcomers.set()

    def _watch(self, members: Sequence[Member]) -> None:
        for member in itertools.cycle(members):
            if self.ended.wait(self.context.rules.probe_seconds / 2):
                return None
            misses = 0
            while (living := self._probe(member.node)) is None:
                if (misses := misses + 1) >= self._misses_for_silence(member.node) or self.ended.is_set():
                    return self.propose(self._silence_of(member.node, misses))
            if member.id not in living:
                return self.propose(Verdict(cause="lost", gone=(member.id,)))
        return None

    def _watch_coordinator(self) -> None:
        context, coordinator = self.context, self._coordinator
        misses, lease, unrenewed = context.coordinator_misses, None, 0
        while not self.ended.is_set():
            living = self._probe(coordinator.node)
            if living is not None and coordinator.id in living:
                misses[coordinator.id], unrenewed, self.unreachable = 0, 0, False
                self._reached.set()
                self.ended.wait(context.rules.probe_seconds / 2)
                continue
            if living is not None:
                if self._reached.is_set() or coordinator.id not in context.taken_for_dead:
                    context.taken_for_dead.add(coordinator.id)
                    return self.end()
                # It has claimed another generation since, so what refuses our calls is a firewall.
                time.sleep(context.rules.probe_seconds)
            misses[coordinator.id] += 1
            silence = self._silence_of(coordinator.node, misses[coordinator.id])
            with contextlib.suppress(StorageError, DamagedRecord):
                if context.run.superseded(self.number):
                    return self.end(silence)
                earlier, lease = lease, ask_for_lease(context.run.storage, self.number)
                unrenewed = unrenewed + 1 if lease == earlier and misses[coordinator.id] > 1 else 0
            if unrenewed >= self._misses_for_silence(coordinator.node):
                return self.end(silence)
            if misses[coordinator.id] >= MISSES:
                # A living coordinator keeps the run unless it is left with a minority.
                if unrenewed >= MISSES - 1 or (lease and lease.size and 2 * lease.size < context.last_size):
                    return self.end(silence)
                if not self.unreachable and unrenewed == 0:
                    self._report_unreachable(coordinator.node)
        return None

    def _probe(self, node: Node) -> frozenset[str] | None:
        started, context = time.monotonic(), self.context
        living = context.network.living(node)
        share = (time.monotonic() - started) / context.rules.probe_seconds
        context.promptness.note(node.id, None if living is None else share)
        return living

    def _misses_for_silence(self, node: Node) -> int:
        is_hurried = self.is_held_up() and self.context.promptness.is_prompt(node.id)
        return self.context.rules.hurried_misses if is_hurried else MISSES

    def _silence_of(self, node: Node, misses: int) -> Verdict:
        members = self.roster.members if self.roster else (*self.invitation.expected, self._coordinator)
        gone = tuple(member.id for member in members if member.node.id == node.id)
        seconds = misses * self.context.rules.probe_seconds
        return Verdict(cause="silent", detail=f"{self._pair(node)} for {seconds:g} s", gone=gone)

    def _report_unreachable(self, node: Node) -> None:
        self.unreachable = True
        self.context.report("unreachable", f"{self._pair(node)}, and waits outside the group until it can")

    def _pair(self, node: Node) -> str:
        return f"{self.context.node} could not reach {node} at {', '.join(node.addresses)}"
