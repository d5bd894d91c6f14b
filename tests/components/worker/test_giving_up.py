"""Whatever ends a run or holds it up, the healthy workers' work is kept."""

import os
import signal
import time

import pytest

from tests.support.runs import assert_same_bits, signal_family


@pytest.mark.parametrize(
    "stop",
    [
        pytest.param("notice", marks=pytest.mark.services),
        pytest.param("cancel", marks=pytest.mark.long),
        pytest.param("notice to the healthy node alone", marks=pytest.mark.long),
    ],
)
def test_a_stop_with_a_hung_peer_saves_the_last_step(make_run, stop):
    faults = [{"at": "loss", "step": 21, "do": "hang"}]
    run = make_run(resources={"nodes": 2}, args={"faults": faults}, recovery={"grace_period": "10s"})
    run.append_to_task(
        "\ndef act_out(fault, real=act_out):\n"
        f"    Path({str(run.notes)!r}, 'hung').write_text(f'{{os.getpid()}}\\n')\n"
        "    real(fault)\n"
    )
    run.start()
    hung = int(run.wait_for(lambda: run.noted("hung"), "the hang")[0])
    if stop == "cancel":
        assert "checkpoint of step 20" in run.launcher("cancel").stdout
    elif stop == "notice":
        run.process.terminate()
    else:
        (healthy,) = (agent for name, agent in run.agents().items() if run.workers_of(name)[0].pid != hung)
        signal_family(healthy, signal.SIGTERM)
        run.wait_for(run.checkpoint_steps, "its save")
        run.process.terminate()
    run.finish(expect=1)

    assert (run.status().state, run.checkpoint_steps()) == (
        "cancelled" if stop == "cancel" else "preempted",
        [20],
    )
    run.fit()
    assert_same_bits(run.state(), run.undisturbed().state())


@pytest.mark.long
def test_a_step_longer_than_the_grace_period_is_given_up_for_the_save(make_run):
    run = make_run(task="probe.py:Dawdling", train={"batch_size": 40}, recovery={"grace_period": "12s"})
    run.append_to_task(
        """
        class Dawdling(Task):
            def __init__(self, notes):
                self.model, self.train_data, self.notes = nn.Linear(1, 1), torch.ones(40, 1), Path(notes)

            def loss(self, batch, source):
                if self.context.step == 21:
                    (self.notes / "fired-0").touch()
                    time.sleep(1)
                return self.model(batch).mean()
        """
    )
    run.start()
    run.wait_for(run.faults_fired, "the long step")
    run.process.terminate()
    run.finish(expect=1)
    assert (run.status().state, run.checkpoint_steps()) == ("preempted", [20])


GATED_VALIDATION = """

def evaluate(self, batch, source, real=Probe.evaluate):
    first = int(batch["id"][0])
    self.note("scored", first, os.getpid(), time.time_ns())
    time.sleep(0.5 * (first >= 30))
    while first in (8, 28) and (self.notes / "gate").exists():
        time.sleep(0.01)
    return real(self, batch, source)

Probe.evaluate = evaluate
if Path({broken!r}).exists():
    raise OSError("the mount is away")
"""


@pytest.fixture
def validating(make_run):
    """Two workers, each in the fifth of its batches of the last validation."""
    run = make_run(resources={"workers": 2}, recovery={"max_failures": 1})
    run.append_to_task(GATED_VALIDATION.format(broken=str(run.notes / "broken")))
    (run.notes / "gate").touch()
    run.start()
    run.wait_for(lambda: len(run.noted("scored")) == 10, "both at the gate")
    return run


@pytest.mark.services
def test_a_loss_during_a_validation_is_noticed_at_once_and_the_scored_batches_are_kept(validating):
    run, generation = validating, validating.folder.latest_generation()
    scorers = dict(map(int, row.split()[:2]) for row in run.noted("scored"))
    os.kill(scorers[0], signal.SIGKILL)
    run.wait_for(lambda: run.folder.latest_generation() > generation, "the replacement's claim")
    (run.notes / "gate").unlink()
    run.finish()

    scored = [int(row.split()[0]) for row in run.noted("scored")]
    assert sorted(scored) == sorted([*range(0, 37, 2), *range(0, 10, 2)])
    last_began = int(run.noted("scored")[scored.index(36)].split()[2]) / 1e9
    assert last_began > next(one["time"] for one in run.events("group") if one["generation"] > generation)
    assert run.history("validation")[0]["scores"] == run.undisturbed().history("validation")[0]["scores"]


@pytest.mark.long
def test_a_newcomer_that_cannot_start_does_not_end_a_long_validation(validating):
    run, began = validating, time.time()
    run.wait_for(lambda: run.status().time > began + 11, "progress that is published on a timer")
    (run.notes / "broken").touch()
    os.kill(int(run.noted("scored")[0].split()[1]), signal.SIGKILL)
    run.wait_for(
        lambda: sum("mount is away" in one["message"] for one in run.events("crash")) >= 3, "three tries"
    )
    (run.notes / "gate").unlink()
    run.finish()
    run.assert_ended_as_if_undisturbed()
