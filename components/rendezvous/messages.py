"""What members write in the run's folder and in a generation's store, and the rules that read it."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from components.rendezvous.network import Node
from components.rendezvous.signing import SignedStore
from trainer.layouts.holdings import Holding, newest_whole
from trainer.run.records import Claim, Record

MISSES = 5
"""A heartbeat timeout is this many probes in a row. Counting, not timing, keeps a thawed process calm."""
HURRIED_SECONDS, LONGEST_HURRIED_TIMEOUT = 2.0, 5.0
"""The silence that is enough while training waits. Who raises the timeout expects longer ones, though."""


@dataclass(frozen=True)
class Rules:
    min_nodes: int
    max_nodes: int
    heartbeat_timeout: float
    join_window: float
    min_nodes_timeout: float = math.inf
    shards: int = 1

    @property
    def probe_seconds(self) -> float:
        return self.heartbeat_timeout / MISSES

    @property
    def hurried_misses(self) -> int:
        if self.heartbeat_timeout > LONGEST_HURRIED_TIMEOUT:
            return MISSES
        return min(MISSES, math.ceil(HURRIED_SECONDS / self.probe_seconds))


class Member(Record):
    id: str
    node: Node
    since: int | None = None
    """The generation since which it has had the run's state and has not been left out of a group."""
    holding: Holding | None = None
    """In a sharded run."""


class Invitation(Claim):
    """The claim of an elastic generation. One without a coordinator belongs to an engine's fixed group."""

    coordinator: Member | None = None
    port: int = 0
    expected: tuple[Member, ...] = ()
    """The roster waits for each of these, unless it is found dead or silent."""
    barred: tuple[str, ...] = ()
    """These ended the last generation, and so do not sign in with the others."""


class Lease(Record):
    """Renewed by a coordinator, so that whoever cannot reach it can tell a partition from its death."""

    renewal: int
    size: int | None


class Roster(Record):
    members: tuple[Member, ...]
    """By rank."""
    spares: tuple[Member, ...] = ()
    """These are too few for another replica."""

    @property
    def nodes(self) -> dict[str, Node]:
        return {member.node.id: member.node for member in self.members}

    @property
    def nodes_at_hand(self) -> set[str]:
        return {member.node.id for member in (*self.members, *self.spares)}

    def rank_of(self, member_id: str) -> int | None:
        return next((rank for rank, member in enumerate(self.members) if member.id == member_id), None)


class Verdict(Record):
    cause: Literal["lost", "silent", "left", "joined"]
    detail: str = ""
    gone: tuple[str, ...] = ()
    joining: tuple[Member, ...] = ()


def sign(store: SignedStore, key: str, member: Member) -> None:
    store.append(key, member.encode())


def parse_members(lines: Iterable[bytes]) -> list[Member]:
    return [Member.model_validate_json(line) for line in lines]


def complete_nodes(members: Iterable[Member]) -> set[str]:
    counts = Counter(member.node for member in members)
    return {node.id for node, count in counts.items() if count >= node.workers}


def is_short(joined: Collection[Member], rules: Rules) -> bool:
    """Whether they are too few to hold the model."""
    return len(_on_first_nodes(joined, rules)) < rules.shards


def may_close(joined: Collection[Member], rules: Rules, quiet_seconds: float) -> bool:
    """Survivors regroup at once. A fresh start waits for whole nodes, so that its size is repeatable."""
    holdings = [member.holding for member in joined if member.holding]
    if is_short(joined, rules):
        return False
    if holdings and not newest_whole(holdings, rules.shards):
        # Going on would give up their steps, and the holder that is missing may only have stalled.
        return quiet_seconds >= rules.join_window + rules.heartbeat_timeout
    if any(member.since is not None for member in joined):
        return True
    nodes = len(complete_nodes(joined))
    return nodes >= rules.max_nodes or (nodes >= rules.min_nodes and quiet_seconds >= rules.join_window)


def seat(joined: Collection[Member], rules: Rules) -> Roster:
    """Those who have trained longest come first. Nodes beyond the maximum stay out, as spares."""
    newest = newest_whole((member.holding for member in joined), rules.shards)

    def shard_of(member: Member) -> int | None:
        return member.holding.shard if member.holding and newest in member.holding.states else None

    def seniority(member: Member) -> tuple[object, ...]:
        return shard_of(member) is None, member.since or math.inf, member.node.name, member.id

    free = _on_first_nodes(sorted(joined, key=seniority), rules)
    if rules.shards == 1:
        return Roster(members=tuple(free))
    # A shard's holders keep it. Every copy goes to a node that has the fewest of that shard.
    replicas, copies = len(free) // rules.shards, [list[Member]() for _ in range(rules.shards)]
    for must_hold, replica, shard in itertools.product((True, False), range(replicas), range(rules.shards)):
        fitting = [place for place, one in enumerate(free) if not must_hold or shard_of(one) == shard]
        if fitting and len(copies[shard]) == replica:
            on_node = Counter(member.node.id for member in copies[shard])
            copies[shard].append(free.pop(min(fitting, key=lambda place: on_node[free[place].node.id])))
    return Roster(members=tuple(itertools.chain(*zip(*copies, strict=True))), spares=tuple(free))


def admissible(roster: Roster, waiting: Sequence[Member], rules: Rules) -> list[Member]:
    return _on_first_nodes([*roster.members, *waiting], rules)[len(roster.members) :]


def are_worth_a_regroup(roster: Roster, joining: Sequence[Member], rules: Rules) -> bool:
    """They make another replica, or bring the run nearer to its minimum of nodes."""
    has_new_node = any(member.node.id not in roster.nodes_at_hand for member in joining)
    return len(joining) >= rules.shards or (has_new_node and len(roster.nodes_at_hand) < rules.min_nodes)


def _on_first_nodes(members: Collection[Member], rules: Rules) -> list[Member]:
    nodes = list(dict.fromkeys(member.node.id for member in members))[: rules.max_nodes]
    return [member for member in members if member.node.id in nodes]


def lease_key(generation: int) -> str:
    return f"leases/{generation:08d}.json"


def call_key(generation: int) -> str:
    return f"leases/{generation:08d}.call"
