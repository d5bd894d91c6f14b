import pytest

from trainer.checkpoint.policy import Action, SaveTimer, Situation, decide
from trainer.config.model import Checkpoint


@pytest.mark.parametrize(
    ("facts", "action"),
    [
        ("", Action.NOTHING),
        ("uploading upload_is_overdue", Action.NOTHING),
        ("saved required due", Action.NOTHING),
        ("due", Action.SAVE),
        ("required", Action.SAVE),
        ("due uploading", Action.POSTPONE),
        ("due uploading upload_is_kept upload_is_overdue", Action.POSTPONE),
        ("required uploading", Action.SAVE),
        ("required uploading upload_is_kept", Action.WAIT_THEN_SAVE),
        ("required uploading upload_is_overdue", Action.WAIT_THEN_SAVE),
    ],
)
def test_only_a_required_save_ever_holds_training_up(facts, action):
    assert decide(Situation(**dict.fromkeys(facts.split(), True))) is action


def test_the_period_counts_from_the_last_snapshot():
    now = [0.0]
    timer, by_steps = (SaveTimer(Checkpoint(every=every), lambda: now[0]) for every in ("5m", "10 steps"))
    now[0] = 299
    assert not timer.rang
    now[0] = 300
    assert timer.rang and not by_steps.rang
    timer.snapshot_taken()
    assert not timer.rang


def test_an_upload_that_replaces_another_inherits_its_wait_until_one_is_committed():
    now = [0.0]
    timer = SaveTimer(Checkpoint(max_age=100), lambda: now[0])
    timer.upload_started()
    now[0] = 51
    timer.upload_started()
    assert (timer.overdue, timer.expired) == (True, False)
    now[0] = 101
    assert timer.expired
    timer.committed()
    assert (timer.waited, timer.overdue) == (0, False)
