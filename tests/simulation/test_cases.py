"""Particular orders of events, which take a real run many seconds to reach."""

import pytest

from components.rendezvous.messages import Verdict
from tests.simulation.cluster import Cluster, Node
from tests.simulation.storage import SimulatedStorage
from tests.simulation.task import STEPS
from trainer.errors import FatalError
from trainer.run.catalog import CheckpointId

SEEDS = range(1, 4)
FIRST_ROWS = "history/00000001/000000.jsonl"
NO_SAVES = {"checkpoint": {"every": "8 steps", "permanent_every": None}, "validation": {"every": "8 steps"}}


def nodes(count):
    return {"nodes": count, "workers": 1}


def reach(cluster, step):
    cluster.wait_until(lambda: any(worker.step >= step for worker in cluster.living_workers()))


def lose_for_good(node):
    node.gone = node.leaving = True
    node.workers[0].end()


def said(cluster, text):
    return any(text in line for line in cluster.trace)


def thaw(node, cluster):
    node.thaw()
    cluster.network.change()


def outlive_a_save(cluster):
    """Returns the last node, which is still frozen. The other has trained on, saved and died."""
    reach(cluster, 1)
    sleeper, other = cluster.living_nodes()
    sleeper.freeze()
    cluster.wait_until(lambda: said(cluster, "Saved step"))
    lose_for_good(other)
    return sleeper


@pytest.mark.parametrize("seed", SEEDS)
def test_a_survivor_that_was_away_resumes_from_what_the_others_saved_meanwhile(seed):
    def script(cluster):
        sleeper = outlive_a_save(cluster)
        # As if it had frozen before it heard that its first row was written.
        history = sleeper.workers[0].program._trainer.reporter.history
        history.unwritten_rows = lambda: [{"kind": "rewind", "step": 0}]
        thaw(sleeper, cluster)

    cluster = Cluster(seed, script, resources=nodes("1-2"), checkpoint={"every": "4 steps"}).run()
    assert said(cluster, "Resuming from the checkpoint of step")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_survivor_that_was_away_keeps_its_state_if_what_the_others_saved_is_damaged(seed):
    def script(cluster):
        sleeper = outlive_a_save(cluster)
        cluster.checks.damage_every_checkpoint()
        thaw(sleeper, cluster)

    cluster = Cluster(seed, script, resources=nodes("1-2"), checkpoint={"every": "4 steps"}).run()
    assert said(cluster, "passing over a damaged checkpoint") and not said(cluster, "Resuming")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_survivor_that_is_ahead_of_a_cold_start_gets_its_history_back(seed):
    def script(cluster):
        (sleeper,) = cluster.living_nodes()
        cluster.wait_until(lambda: b'"step": 2' in cluster.bucket.objects.get(FIRST_ROWS, b""))
        sleeper.freeze()
        rival = Node(cluster, "rival")
        cluster.wait_until(lambda: said(cluster, " of 2 at 0"))
        lose_for_good(rival)
        thaw(sleeper, cluster)

    cluster = Cluster(seed, script, resources=nodes(1), **NO_SAVES).run()
    assert said(cluster, " of 3 at ") and not said(cluster, " of 3 at 0")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_coordinator_that_was_silent_at_the_start_is_let_in_when_the_run_needs_it(seed):
    def script(cluster):
        for node in cluster.living_nodes():
            cluster.network.cuts.append(({node.name}, set(cluster.names) - {node.name}))
        cluster.wait_until(lambda: said(cluster, "claim"))
        first = next(line for line in cluster.trace if "claim" in line).split()[1]
        (node := cluster.workers[first].node).freeze()
        cluster.wait_until(lambda: said(cluster, "00000002"))
        cluster.network.cuts.clear()
        thaw(node, cluster)

    cluster = Cluster(seed, script, resources=nodes(2)).run()
    assert said(cluster, "is rank 1/2 of 2 at 0")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_frozen_node_is_dropped_and_rejoins_when_it_thaws(seed):
    def script(cluster):
        reach(cluster, 1)
        (node := cluster.living_nodes()[seed % 3]).freeze()
        reach(cluster, 3)
        thaw(node, cluster)

    cluster = Cluster(seed, script, resources=nodes("2-3")).run()
    assert said(cluster, "could not reach") and not said(cluster, "Resuming")
    assert [worker.step for worker in cluster.workers.values()] == [STEPS] * 3


@pytest.mark.parametrize("seed", SEEDS)
def test_a_group_leaves_an_ended_generation_at_once_although_its_collectives_still_work(seed):
    def script(cluster):
        reach(cluster, 1)
        member = cluster.living_workers()[0]
        # As after a stall that is over just when it is reported.
        cluster.kernel.spawn(member, member.program._rendezvous.current.propose, Verdict(cause="silent"))

    cluster = Cluster(seed, script, resources=nodes(2)).run()
    assert said(cluster, "is rank 1/2 of 2 at 1")


def leave_rank_0_behind(seed):
    """Rank 2 dies when rank 1 has finished a step. Under about half of the seeds, rank 0 then cannot."""

    def script(cluster):
        reach(cluster, 1)
        first, second, third = sorted(cluster.living_workers(), key=lambda one: one.status.rank)
        stepped = cluster.checks.stepped

        def strike(worker, step):
            stepped(worker, step)
            if worker is second and first.step < step:
                third.end()

        cluster.checks.stepped = strike
        cluster.wait_until(lambda: third.dead)

    return Cluster(seed, script, resources=nodes("2-3")).run()


def overtake_a_save(seed):
    def script(cluster):
        reach(cluster, 1)
        (saving,) = cluster.living_workers()
        cluster.wait_until(lambda: saving.program._trainer._saver.in_flight)
        saving.node.freeze()
        Node(cluster, "rival")
        cluster.wait_until(lambda: said(cluster, " of 2 at "))
        thaw(saving.node, cluster)

    return Cluster(seed, script, resources=nodes(1)).run()


@pytest.mark.parametrize("schedule", [leave_rank_0_behind, overtake_a_save])
def test_the_rules_hold_in_windows_that_random_faults_rarely_hit(schedule):
    for seed in range(1, 9):
        assert said(schedule(seed), " of 2 at ")


def test_a_replaced_save_does_not_commit_after_its_files_were_cleared(monkeypatch):
    def create(storage, key, data, real=SimulatedStorage.create, **options):
        if key.startswith("checkpoints/step-000000002"):
            storage._bucket.kernel.sleep(1)
        return real(storage, key, data, **options)

    def script(cluster):
        cluster.wait_until(lambda: said(cluster, "manifest: checkpoints/step-000000002"))

    monkeypatch.setattr(SimulatedStorage, "create", create)
    saves = {"every": "2 steps", "permanent_every": "7 steps"}
    cluster = Cluster(1, script, resources=nodes(1), checkpoint=saves).run()
    assert said(cluster, "Saved step 2") and said(cluster, "Saved step 7")


@pytest.mark.parametrize("fault", ["notice", "kill_node", "power_cut"])
def test_a_spare_that_coordinates_notices_when_the_whole_group_is_gone(fault):
    def script(cluster):
        reach(cluster, 1)
        seated, spare = cluster.living_nodes(), Node(cluster, "spare")
        cluster.kernel.sleep(0.5)
        # Only the spare can claim the next generation.
        cluster.bucket.troubles.append(("outage", cluster.names))
        seated[0].workers[0].end()
        cluster.wait_until(lambda: said(cluster, "generations/00000002"))
        cluster.bucket.troubles.clear()
        cluster.wait_until(lambda: said(cluster, " of 2 at "))
        assert not any(worker.step for worker in spare.workers.values())
        for node in seated:
            getattr(cluster.faults, fault)(node.workers[1])

    cluster = Cluster(1, script, resources={"nodes": "1-2", "workers": 2}).run()
    assert said(cluster, " of 3 at ")


def test_too_long_below_the_minimum_ends_the_run_saved():
    def script(cluster):
        reach(cluster, 3)
        lose_for_good(cluster.living_nodes()[0])

    cluster = Cluster(1, script, resources=nodes(2), recovery={"min_nodes_timeout": "30s"})
    with pytest.raises(FatalError, match=r"left for 30 s \(recovery.min_nodes_timeout\)"):
        cluster.run()
    (survivor,) = cluster.living_workers()
    saved = (CheckpointId.of_key(key) for key in cluster.bucket.objects if key.endswith("manifest.json"))
    assert max(saved).step == survivor.step


def test_a_start_below_the_minimum_says_so_and_does_not_hold_its_machines_for_ever():
    def script(cluster):
        lose_for_good(cluster.living_nodes()[0])

    cluster = Cluster(1, script, resources=nodes(2), recovery={"min_nodes_timeout": "30s"})
    with pytest.raises(FatalError, match=r"no other came for 30 s \(recovery.min_nodes_timeout\)"):
        cluster.run()
    assert said(cluster, "Waiting to start: 1 of the minimum of 2 nodes")
