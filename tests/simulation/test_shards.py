"""Sharded runs under seeded schedules of faults: the commit, the spares and the way back to a checkpoint."""

import collections
import json

import pytest

from tests.simulation import checks
from tests.simulation.cluster import Cluster
from trainer.layouts.commits import Commits

BATCH = 20


def run(seed, script=None, **changes):
    try:
        return Cluster(seed, script, sharded=True, **changes).run()
    except BaseException as error:
        error.add_note(f"Replay it with: python -m tests.simulation {seed} sharded")
        raise


def two_shards_on(nodes):
    return {"resources": {"nodes": f"1-{nodes}", "workers": 1}, "train": {"shards": 2}}


def events_of(cluster, kind):
    streams = (data for key, data in cluster.bucket.objects.items() if key.startswith("events/"))
    return [row for data in streams for row in map(json.loads, data.splitlines()) if row["kind"] == kind]


def trained_to(cluster, step, workers):
    cluster.wait_until(lambda: sum(one.step >= step for one in cluster.living_workers()) == workers)
    return sorted(cluster.living_workers(), key=lambda one: one.status.rank)


@pytest.mark.parametrize(
    "first",
    [pytest.param(first, marks=[pytest.mark.long] * (first > 0)) for first in range(0, 1000, BATCH)],
)
def test_every_rule_holds_on_shards(first):
    seen = collections.Counter()
    for cluster in map(run, range(first, first + BATCH)):
        assert cluster.faults.fired, f"schedule {cluster.seed} met no fault"
        seen.update(cluster.seen)
    assert seen["commit"] and seen["manifest"]


def split_a_commit(cluster):
    """The first worker that is past step 4's commit sees the other holder of its shard die."""

    def at(moment):
        worker = cluster.kernel.process
        if moment == "commit" and worker.step == 3 and not cluster.faults.fired:
            (twin,) = (
                one for one in cluster.living_workers() if one is not worker and one.group == worker.group
            )
            cluster.faults.fired.append("kill_worker")
            twin.end()

    cluster.faults.at = at
    cluster.wait_until(lambda: cluster.faults.fired)


def test_workers_that_miss_a_commit_finish_its_step_by_themselves():
    clusters = [run(seed, split_a_commit, **two_shards_on(4)) for seed in range(1, 5)]
    assert sum(cluster.seen["roll forward"] for cluster in clusters) > 0
    assert [event for cluster in clusters for event in events_of(cluster, "rolled-back")] == []


def test_forgetting_a_pending_step_would_be_caught(monkeypatch):
    def commit(commits, group, change):
        group.sum([0])
        commits._apply(change, group.generation)

    monkeypatch.setattr(Commits, "commit", commit)
    with pytest.raises(checks.Violation, match=checks.NEWEST_WINS):
        for seed in range(1, 5):
            run(seed, split_a_commit, **two_shards_on(4))


@pytest.mark.parametrize("how", ["end", "ask_to_leave", "freeze"])
def test_the_only_holder_of_a_shard_costs_steps_only_if_it_dies_without_notice(how):
    def lose_shard_1(cluster):
        cluster.wait_until(lambda: cluster.seen["manifest"])
        node = trained_to(cluster, 3, 2)[1].node
        getattr(node, how)()
        cluster.network.change()
        if how == "freeze":
            cluster.kernel.sleep(4)
            node.thaw()
            cluster.network.change()

    saves = {"checkpoint": {"every": "2 steps", "permanent_every": None}}
    cluster = run(1, lose_shard_1, **two_shards_on(2), **saves)
    messages = {event["message"] for event in events_of(cluster, "rolled-back")}
    expected = "The run goes back to step 2, since no living worker holds shard 1 (of 2, from 0) at step 3"
    assert messages == ({expected} if how == "end" else set())
    assert [event["step"] for event in events_of(cluster, "restored")] == {
        "end": [2],
        "ask_to_leave": [4],
        "freeze": [],
    }[how]
