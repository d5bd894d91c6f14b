"""The extra duties of the member that claimed a generation: its store, its roster and its lease."""

import contextlib
import socket
import threading
import time

from components.rendezvous.generation import Generation
from components.rendezvous.lease import LeaseKeeper
from components.rendezvous.messages import (
    MISSES,
    Member,
    Roster,
    Verdict,
    complete_nodes,
    is_short,
    may_close,
    parse_members,
    seat,
)
from components.rendezvous.signing import SignedStore
from trainer.storage import StorageError
from trainer.storage.parallel import parallel_map

_LINGER_SECONDS = 1.0
"""How long an ended generation's store stays up, for members to read the verdict."""


class Coordinator:
    def __init__(self, generation: Generation, listener: socket.socket) -> None:
        self._generation, self._context = generation, generation.context
        self._size: int | None = None
        self._reported_nodes = 0
        store = generation.signed(self._context.network.host_store(self._context.node, listener))
        threading.Thread(target=self._serve, args=(store,), name="coordinator", daemon=True).start()
        threading.Thread(target=self._renew_lease, name="lease", daemon=True).start()

    def _serve(self, store: SignedStore) -> None:
        generation = self._generation
        if joined := self._await_members(store):
            roster = seat(joined, self._context.rules)
            self._size = len(roster.members)
            store.set("roster", roster.encode())
            if generation.invitation.coordinator not in roster.members:
                self._watch_as_spare(roster)
        generation.ended.wait()
        store.append("verdict", generation.verdict.encode())
        time.sleep(_LINGER_SECONDS)

    def _watch_as_spare(self, roster: Roster) -> None:
        """Members watch each other. If all go at once, only their coordinator is left to notice."""
        members, first = {member.id: member for member in roster.members}, roster.members[0]
        misses = 0
        while not self._generation.ended.wait(self._context.rules.probe_seconds / 2):
            misses = 0 if self._still_alive({first.id: first}) or self._still_alive(members) else misses + 1
            if misses == MISSES:
                self._generation.end()

    def _await_members(self, store: SignedStore) -> list[Member] | None:
        invitation, rules = self._generation.invitation, self._context.rules
        missing = {member.id: member for member in invitation.expected}
        joined: list[Member] = []
        last_arrival, pause = time.monotonic(), 0.002
        while not self._generation.ended.wait(pause := min(1.2 * pause, 0.05)):
            if news := store.read_all("joined")[len(joined) :]:
                joined += parse_members(news)
                last_arrival = time.monotonic()
            for member in joined:
                missing.pop(member.id, None)
            missing = self._still_alive(missing)
            if not missing and may_close(joined, rules, time.monotonic() - last_arrival):
                return joined
            self._generation.is_short = not missing and bool(joined) and is_short(joined, rules)
            if not missing and (self._generation.is_short or len(complete_nodes(joined)) < rules.min_nodes):
                self._note_shortage(joined, time.monotonic() - last_arrival)
        return None

    def _note_shortage(self, joined: list[Member], quiet_seconds: float) -> None:
        rules, nodes = self._context.rules, len(complete_nodes(joined))
        shortage = f"{nodes} of the minimum of {rules.min_nodes} nodes"
        if self._generation.is_short:
            shortage = f"{len(joined)} of the {rules.shards} workers that train.shards needs"
        if quiet_seconds > rules.min_nodes_timeout:
            waited = f"{rules.min_nodes_timeout:g} s (recovery.min_nodes_timeout)"
            self._generation.given_up = f"Only {shortage} were ready, and no other came for {waited}."
        elif quiet_seconds > rules.join_window and 0 < nodes != self._reported_nodes:
            self._reported_nodes = nodes
            self._context.report("waiting", f"Waiting to start: {shortage} are ready")

    def _still_alive(self, members: dict[str, Member]) -> dict[str, Member]:
        """One probe decides. Leaving out a living member by mistake costs only its joining later."""
        nodes = list(dict.fromkeys(member.node for member in members.values()))
        answers = parallel_map(self._context.network.living, nodes, threads=64)
        living = {member_id for answer in answers for member_id in answer or ()}
        return {member_id: member for member_id, member in members.items() if member_id in living}

    def _renew_lease(self) -> None:
        generation = self._generation
        lease = LeaseKeeper(self._context.run, generation.number)
        while True:
            with contextlib.suppress(StorageError):
                if not lease.keep(self._size):
                    generation.end(
                        Verdict(cause="silent", detail="the others have gone on without this node")
                    )
            if generation.ended.wait(self._context.rules.probe_seconds):
                return
