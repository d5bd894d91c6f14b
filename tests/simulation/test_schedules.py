"""The rendezvous, the state sync and the saver under seeded schedules of faults."""

import collections
import gc
import os
import subprocess
import sys
import weakref

import pytest

from tests.simulation import checks
from tests.simulation.cluster import Cluster
from tests.simulation.faults import MOMENTS, Faults
from tests.simulation.test_cases import leave_rank_0_behind, overtake_a_save
from trainer.loop.sync import Synchronizer
from trainer.run import catalog
from trainer.run.folder import RunFolder

BATCH = 100


def run(seed):
    try:
        return Cluster(seed).run()
    except BaseException as error:
        error.add_note(f"Replay it with: python -m tests.simulation {seed}")
        raise


@pytest.mark.parametrize(
    "first",
    [pytest.param(first, marks=[pytest.mark.long] * (first >= 100)) for first in range(0, 10_000, BATCH)],
)
def test_every_rule_holds_under_a_hundred_schedules(first):
    fired, seen = collections.Counter(), collections.Counter()
    for cluster in map(run, range(first, first + BATCH)):
        assert cluster.faults.fired, f"schedule {cluster.seed} met no fault"
        fired.update(cluster.faults.fired)
        seen.update(cluster.seen)
    assert fired.keys() == set(Faults.KINDS) and seen.keys() >= set(MOMENTS)


def test_a_seed_gives_the_same_run_in_another_process():
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    replay = subprocess.check_output(
        [sys.executable, "-m", "tests.simulation", "36"], env=environment, text=True
    )
    assert replay.splitlines() == run(36).trace


def test_a_finished_schedule_is_freed():
    """Or 10,000 of them take over 20 GB."""
    run(1)  # A process holds on to its first.
    cluster = weakref.ref(run(2))
    gc.collect()
    assert cluster() is None


def commit_without_a_fence(monkeypatch):
    def superseded(run, generation, real=RunFolder.superseded):
        return sys._getframe(1).f_code.co_name != "commit" and real(run, generation)

    monkeypatch.setattr(RunFolder, "superseded", superseded)


def take_rank_0s_state(monkeypatch):
    def hand_over(synchronizer, group, holders, real=Synchronizer._hand_over):
        return real(synchronizer, group, [0])

    monkeypatch.setattr(Synchronizer, "_hand_over", hand_over)


def prune_the_permanent_ones(monkeypatch):
    def retained(manifests, keep, real=catalog.retained):
        return real([manifest.replace(permanent=False) for manifest in manifests], keep)

    monkeypatch.setattr(catalog, "retained", retained)


def wait_for_the_dead(monkeypatch):
    monkeypatch.setattr(
        "components.rendezvous.coordinator.Coordinator._still_alive", lambda _, members: members
    )


@pytest.mark.parametrize(
    ("plant", "rule", "schedule"),
    [
        (commit_without_a_fence, checks.ONE_GROUP, overtake_a_save),
        (take_rank_0s_state, checks.NEWEST_WINS, leave_rank_0_behind),
        (prune_the_permanent_ones, checks.NOTHING_LOST, run),
        (wait_for_the_dead, checks.ENDS, run),
    ],
)
def test_a_planted_bug_is_caught_by_the_schedules_of_make_test(monkeypatch, plant, rule, schedule):
    plant(monkeypatch)
    with pytest.raises(checks.Violation, match=rule):
        for seed in range(1, 100 if schedule is run else 9):
            schedule(seed)
