"""Who gets which shard."""

import pytest

from components.rendezvous.messages import Member, Rules, may_close, seat
from components.rendezvous.network import Node
from trainer.layouts.holdings import Holding


def member(node, index=0, shard=None, step=5):
    where = Node(id=node, name=node, host=node, addresses=(node,), pulse_port=0, workers=1)
    holding = None if shard is None else Holding(shard=shard, states=((step, -1, 1),))
    return Member(id=f"{node}{index}", node=where, holding=holding, since=holding and 1)


def rules(shards):
    return Rules(1, 8, heartbeat_timeout=5, join_window=5, shards=shards)


@pytest.mark.parametrize(
    ("nodes", "workers", "shards"), [(2, 2, 2), (3, 2, 3), (2, 5, 4), (2, 8, 2), (4, 4, 8)]
)
def test_no_node_has_all_copies_of_a_shard(nodes, workers, shards):
    roster = seat([member(f"n{n}", index) for n in range(nodes) for index in range(workers)], rules(shards))
    assert len(roster.spares) == nodes * workers % shards
    assert all(len({one.node.id for one in roster.members[shard::shards]}) > 1 for shard in range(shards))


def test_holders_keep_their_shards_and_the_rest_fill_the_gaps():
    joined = [
        member("a"),
        member("b", shard=1, step=2),
        member("c", shard=1),
        member("d", shard=0),
        member("e", shard=0),
    ]
    roster = seat(joined, rules(2))
    assert [one.node.id for one in (*roster.members, *roster.spares)] == ["d", "c", "e", "b", "a"]


def test_a_roster_that_lacks_a_shard_waits_a_while_for_its_holder_and_for_good_if_it_lacks_workers():
    whole, lacking = [member("a", shard=0), member("b", shard=1)], [member("a", shard=0), member("b")]
    assert may_close(whole, rules(2), 0) and may_close(lacking, rules(2), 10)
    assert not may_close(lacking, rules(2), 9) and not may_close(whole[:1], rules(2), 10**6)
