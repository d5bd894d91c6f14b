"""Real workers that join a run whose state is large enough to travel beside a step."""

import pytest

from tests.support.runs import PATIENCE, assert_same_bits

pytestmark = pytest.mark.services

LARGE = {"hidden": 4096, "ballast": 5}
"""About 1 MiB that changes, and 5 MiB that is frozen."""
KILL = {"faults": [{"at": "loss", "step": 5, "do": "kill"}]}
FOR_EVER = {"steps": 10**6, "resources": {"workers": 3}}
"""Not held, since a run that stands still has no step to overlap."""
WAITS_TO_START = """
    class Probe(Probe):
        def __init__(self, **args):
            super().__init__(**args)
            while list(self.notes.glob("fired-*")) and not (self.notes / "start").exists():
                time.sleep(0.01)
"""
WAITS_TO_WARM_UP = """
    class Probe(Probe):
        is_warm = False

        def loss(self, batch, source):
            if not self.is_warm and self.faults_so_far():
                self.note("warming", os.getpid())
                while not (self.notes / "warm").exists():
                    time.sleep(0.01)
            self.is_warm = True
            return super().loss(batch, source)

        def faults_so_far(self):
            return list(self.notes.glob("fired-*"))
"""
DIES_BESIDE_COPIES = """
    from trainer.copying.background_save import BackgroundSave
    from trainer.copying.handover import HandOver

    class Probe(Probe):
        def __init__(self, **args):
            super().__init__(**args)

            def commit(save, real=BackgroundSave.commit):
                self.misbehave("save", None)
                return real(save)

            def finish(hand_over, real=HandOver.finish):
                if hand_over._group.rank == 1:  # Rank 0 has the event to write.
                    self.misbehave("hand-over", None)
                real(hand_over)

            BackgroundSave.commit, HandOver.finish = commit, finish
"""
CLAMPS = """
    class Probe(Probe):
        def __init__(self, **args):
            super().__init__(**args)
            del self.train_data["second"]  # Its last batch would leave a worker idle.

        def count(self, batch, source):  # Unlike loss, it is called for a wholly masked micro-batch too.
            if self.model.training:
                self.model.embed.weight.data.clamp_(-0.2, 0.2)
            return super().count(batch, source)
"""


def lose_a_worker(run):
    """Its replacement starts only once the others are past that step, before which they would save."""
    run.append_to_task(WAITS_TO_START)
    run.start()
    run.wait_for(run.faults_fired, "the kill")
    run.train(3)
    (run.notes / "start").touch()


def replace_a_worker(make_run, code):
    run = make_run(**FOR_EVER, args=LARGE | KILL, train={"schedule": "constant"})
    run.append_to_task(code)
    lose_a_worker(run)
    return run


def cancel_after_the_join(run):
    run.wait_for_workers(3)
    run.folder.latest_submission().request(cancel=True)
    run.process.wait(PATIENCE)
    assert any(event["overlapped"] for event in run.events("handed-over"))


def cancel_and_compare(run, make_run, code=None):
    cancel_after_the_join(run)
    calm = make_run(steps=run.last_step(), args=LARGE, train={"schedule": "constant"})
    calm.append_to_task(code or "")
    calm.submit() if code else calm.fit()
    assert run.steps_lost() == 0 and len(run.folder.latest_submission().failures()) <= run.faults_fired()
    assert_same_bits(run.state(), calm.state())


def test_a_newcomer_warms_up_outside_and_gets_only_what_it_lacks_while_the_others_step(make_run):
    run = replace_a_worker(make_run, code=WAITS_TO_WARM_UP)
    run.wait_for(lambda: run.noted("warming"), "the newcomer's first pass")
    run.train(5)
    (run.notes / "warm").touch()
    cancel_and_compare(run, make_run)

    join = run.events("handed-over")[-1]
    assert join["overlapped"] and 2**19 < join["bytes"] < 2 * 2**20


def test_a_piece_that_nccl_tears_is_sent_again_before_the_update(make_run):
    # Without `bitwise`'s exchanges, an all-to-all of this size is a piece of the state.
    tear = {"do": "tear", "at": "alltoall", "rank": 1, "least_bytes": 2**16}
    run = make_run(**FOR_EVER, args=LARGE | KILL, train={"bitwise": False})
    run.simulate_nccl(tear)
    lose_a_worker(run)
    run.wait_for(lambda: run.faults_fired() == 2, "the tear")
    cancel_after_the_join(run)

    # The last save has compared the three replicas.
    assert (run.status().state, run.checkpoint_steps()) == ("cancelled", [run.last_step()])
    assert not run.events("mended") and len(run.folder.latest_submission().failures()) == 1


def test_a_newcomer_gets_what_the_forward_pass_has_written_into_the_weights(make_run):
    run = replace_a_worker(make_run, code=CLAMPS)
    cancel_and_compare(run, make_run, CLAMPS)


def test_a_holder_may_die_during_a_background_save_and_during_a_hand_over(make_run):
    faults = [{"at": place, "do": "kill"} for place in ("save", "hand-over")]
    settings = {"train": {"schedule": "constant"}, "checkpoint": {"every": "5 steps"}}
    run = make_run(**FOR_EVER, args=LARGE | {"faults": faults}, **settings)
    run.append_to_task(DIES_BESIDE_COPIES)
    lose_a_worker(run)
    run.wait_for(lambda: run.faults_fired() == 2, "both kills")
    cancel_and_compare(run, make_run)

    earlier = make_run(steps=run.checkpoint_steps()[0], args=LARGE, train=settings["train"])
    earlier.fit()
    assert_same_bits(run.state(str(earlier.steps)), earlier.state())
