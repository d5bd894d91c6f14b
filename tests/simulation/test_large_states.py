"""Deaths while a state is copied beside a step, and how soon a silent node is dropped."""

import itertools
import re
from unittest import mock

import pytest

from tests.simulation import checks
from tests.simulation.cluster import Cluster, Node
from tests.simulation.test_cases import NO_SAVES, SEEDS, lose_for_good, nodes, reach, said, thaw
from trainer.copying.background_save import BackgroundSave
from trainer.copying.handover import HandOver
from trainer.copying.transfer import Transfer
from trainer.training.state import TrainState

HALFWAY = (Transfer, "_start", 4)
"""Half of the weights have landed."""


def run_with_a_death(monkeypatch, owner, method, call, victim, **changes):
    """Two nodes train, and a third joins. At that call of that method on it, a node is lost."""
    fired, real, calls = [], getattr(owner, method), itertools.count()

    def script(cluster):
        def spy(*arguments):
            if cluster.kernel.process.node is newcomer and next(calls) == call:
                fired.extend([newcomer] if victim == "newcomer" else holders[: 1 if victim == "one" else 2])
                for node in fired:
                    lose_for_good(node)
                cluster.kernel.sleep(0)
            return real(*arguments)

        cluster.living_nodes()[-1].freeze()
        lose_for_good(cluster.living_nodes()[-1])
        reach(cluster, 1)
        holders = cluster.living_nodes()
        monkeypatch.setattr(owner, method, spy)
        newcomer = Node(cluster, "newcomer")
        cluster.wait_until(lambda: fired)

    return Cluster(1, script, as_if_large=True, resources=nodes("1-3"), **changes).run()


@pytest.mark.parametrize("victim", ["one", "both", "newcomer"])
@pytest.mark.parametrize("moment", [(Transfer, "_start", 1), HALFWAY, (HandOver, "finish", 0)])
def test_a_death_during_a_hand_over_leaves_no_torn_state(monkeypatch, moment, victim):
    with mock.patch.object(HandOver, "begin", autospec=True, side_effect=HandOver.begin) as begin:
        run_with_a_death(monkeypatch, *moment, victim, **NO_SAVES)
    assert begin.called


def test_a_start_from_a_half_replaced_state_would_be_caught(monkeypatch):
    monkeypatch.setattr(TrainState, "is_as_built", property(lambda _: True, lambda *_: None), raising=False)
    with pytest.raises(checks.Violation, match=checks.NEWEST_WINS):
        run_with_a_death(monkeypatch, *HALFWAY, "both", **NO_SAVES)


@pytest.mark.parametrize("victim", ["one", "both", "newcomer"])
@pytest.mark.parametrize("method", ["_work", "commit"])
def test_a_death_during_a_background_save_leaves_no_torn_checkpoint(monkeypatch, method, victim):
    saves = NO_SAVES | {"checkpoint": {"every": "1 step", "permanent_every": None}}
    assert said(run_with_a_death(monkeypatch, BackgroundSave, method, 0, victim, **saves), "Saved step 8")


def seconds_to_drop(seed, timeout, *, coordinator, slow_before=False):
    taken = []

    def script(cluster):
        reach(cluster, 1)
        claimant = cluster.workers[next(line for line in cluster.trace if "claim" in line).split()[1]].node
        node = next(one for one in cluster.living_nodes() if (one is claimant) == coordinator)
        if slow_before:
            node.freeze()
            cluster.kernel.sleep(1.4)
            thaw(node, cluster)
            cluster.kernel.sleep(0.01)
        node.freeze()
        started = cluster.kernel.now
        cluster.wait_until(lambda: said(cluster, "is rank 0/2"))
        taken.append(cluster.kernel.now - started)

    recovery = {"heartbeat_timeout": timeout}
    cluster = Cluster(seed, script, resources=nodes("1-3"), recovery=recovery, **NO_SAVES).run()
    reported = re.findall(r"was lost; .* could not reach .* for ([\d.]+) s", "\n".join(cluster.trace))
    assert taken[0] - 1.5 < float(reported[0]) <= taken[0]
    return taken[0]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("coordinator", "seconds"), [(False, 2), (True, 3)])
def test_a_silent_node_that_holds_up_a_step_is_dropped_early(seed, coordinator, seconds):
    assert seconds <= seconds_to_drop(seed, "5s", coordinator=coordinator) < seconds + 0.8


@pytest.mark.parametrize("coordinator", [False, True])
def test_a_node_that_has_been_slow_before_gets_the_whole_timeout_as_do_all_if_that_is_raised(coordinator):
    assert seconds_to_drop(1, "5s", coordinator=coordinator, slow_before=True) >= 5
    assert seconds_to_drop(1, "6s", coordinator=coordinator) >= 6


@pytest.mark.parametrize("seed", SEEDS)
def test_a_warm_spare_that_outlives_all_who_trained_does_not_keep_the_run_from_starting_again(seed):
    def script(cluster):
        reach(cluster, 1)
        trained, spare = cluster.living_nodes(), Node(cluster, "spare").workers[0]
        cluster.wait_until(lambda: hasattr(spare, "program") and spare.program._rendezvous.current)
        assert not spare.program._trainer.state.is_as_built
        for node in trained:
            node.workers[0].end()

    assert said(Cluster(seed, script, resources=nodes(2), **NO_SAVES).run(), "Run succeeded")
