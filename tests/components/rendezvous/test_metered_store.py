"""In a bucket, a steady run asks little, and still tells a partition from a death."""

import time

import pytest

from components.lifecycle.budget import goes_on_regardless
from components.rendezvous.generation import Context, Generation
from components.rendezvous.lease import LeaseKeeper, ask_for_lease
from components.rendezvous.messages import MISSES, Invitation, Member, Rules
from components.rendezvous.network import LivenessServer, Network
from components.rendezvous.signing import fetch_key
from tests.support.runs import wait_until
from trainer.run.folder import RunFolder
from trainer.run.records import Claim, Progress
from trainer.storage import open_storage


@pytest.fixture
def run(moto_bucket, monkeypatch):
    storage = open_storage(f"{moto_bucket.url}/run")
    monkeypatch.setattr(type(storage), "refresh_seconds", 3600.0)
    return RunFolder(storage)


def test_a_lease_is_written_only_for_a_new_size_or_a_member_that_asks(run):
    keeper = LeaseKeeper(run, 1)
    for size in (None, None, 4, 4, 4):
        assert keeper.keep(size)
    assert ask_for_lease(run.storage, 1).model_dump() == {"renewal": 1, "size": 4}
    for _ in range(3):
        assert keeper.keep(4)
    assert ask_for_lease(run.storage, 1).renewal == 2


def test_a_coordinator_learns_of_its_successor_at_the_next_probe(run):
    old = LeaseKeeper(run, 1)
    assert old.keep(4)
    run.claim_generation(2, Claim(submission=1))
    assert LeaseKeeper(run, 2).keep(None)
    assert not old.keep(4)


def test_a_member_that_is_cut_off_waits_for_a_living_coordinator_and_not_for_a_dead_one(run, monkeypatch):
    monkeypatch.setenv("LAUNCHER_ADDRESS", "127.0.0.1")
    key = fetch_key(run, 1)
    keeper, node, reports = LeaseKeeper(run, 1), LivenessServer("node", 1, key).node, []
    probes, alive = [], True

    class CutOff(Network):
        def living(self, node):
            """The coordinator has its turn here, so that no clock decides the test."""
            probes.append(alive and keeper.keep(2))
            time.sleep(0.01)

    context = Context(run, Rules(1, 2, 1, 1), node, CutOff(0, key), lambda kind, _: reports.append(kind), key)
    invitation = Invitation(submission=1, coordinator=Member(id="coordinator", node=node))
    generation = Generation(context, 1, invitation, Member(id="member", node=node))
    wait_until(lambda: len(probes) > 3 * MISSES or generation.ended.is_set(), "several timeouts")
    assert reports == ["unreachable"] and not generation.ended.is_set()
    alive = False
    wait_until(generation.ended.is_set, "the verdict")
    assert generation.verdict.cause == "silent" and probes.count(False) <= MISSES


def test_progress_counts_as_recent_for_as_long_as_the_store_may_hold_it_back():
    progress = Progress(time=0)
    assert goes_on_regardless(progress, 15, refresh_seconds=10)
    assert not goes_on_regardless(progress, 15) and not goes_on_regardless(progress, 20, refresh_seconds=10)
