import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.runs import submitting
from launcher.spec.model import Spec
from launcher.sweeps.trials import plan_trials
from tests.support.stored_runs import Idle, train
from tests.support.tasks.probe import Probe
from tests.support.tasks.small import Tokens
from trainer.config.reading.composing import compose
from trainer.errors import ConfigError
from trainer.loop.halving import Scores, verdict
from trainer.run.journal import read_events
from trainer.run.records import Halving
from trainer.storage import open_storage

RULE = Halving(metric="accuracy", mode="max", after=2, factor=2)


@pytest.mark.parametrize(
    ("own", "rivals", "stops"),
    [
        ([0], [[9, 9]], False),
        ([0, 0], [], False),
        ([0, 0], [[9]], False),
        ([9, 1], [[0, 2]], True),
        ([0, 2], [[0, 2]], False),
        ([0, 2], [[0, 3], [0, 1]], False),
        ([0, 2], [[0, 3], [0, 3], [0, 1]], True),
        ([0, 1, 9], [[0, 2]], True),
        ([0, 1, 1, 1], [[0, 2, 9]], False),
        ([0, None], [[0, -9]], True),
    ],
)
def test_a_trial_stops_unless_it_is_in_the_better_half_at_its_latest_rung(own, rivals, stops):
    assert bool(verdict(RULE, own, rivals)) == stops


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 9), min_size=9, max_size=9), min_size=1, max_size=6), st.randoms())
def test_some_trial_finishes_however_they_are_interleaved(curves, generator):
    reached, live = [0] * len(curves), list(range(len(curves)))
    while live:
        reached[turn := generator.choice(live)] += 1
        seen = [curve[:count] for curve, count in zip(curves, reached, strict=True)]
        if reached[turn] == 9 or verdict(RULE, seen.pop(turn), seen):
            live.remove(turn)
    assert 9 in reached


def submissions(run):
    for planned in plan_trials(compose(Spec, run.path)):
        draft = submitting.draft(planned.spec, run.path.parent, "standalone", Idle(), attached=False)
        yield submitting.start(draft, Idle(), trial=planned.trial)


def test_trials_halve_themselves_with_no_submitter(make_run):
    best = {"every": "5 steps", "at_start": True, "best": [{"metric": "loss", "mode": "min"}]}
    sweep = {"grid": {"train.optimizer.lr": [0.01, 1e-6, 0.03]}, "halving": {"after": 2}}
    trials = list(submissions(make_run(validation=best, sweep=sweep)))
    ends = [train(trial, Probe).progress for trial in trials]
    assert [(end.step, end.stopped_early) for end in ends] == [(30, False), (10, True), (30, False)]
    (event,) = (one for one in read_events(trials[1].run.storage) if one["kind"] == "halved")
    assert event["message"].endswith("at validation 2, 1 of 2 trials had a better loss")


def test_a_sweep_over_an_optimizer_that_the_task_does_not_use_is_refused(make_run):
    class Own(Tokens):
        def __init__(self, notes):
            super().__init__()

        def make_optimizer(self):
            return torch.optim.SGD(self.model.parameters(), 0.1)

    with pytest.raises(ConfigError, match=r"train\.optimizer\.lr has no effect"):
        train(next(submissions(make_run(sweep={"grid": {"train.optimizer.lr": [1, 2]}}))), Own)


def test_a_rivals_scores_of_another_metric_stop_no_trial(make_run):
    best = {"every": "5 steps", "best": [{"metric": "loss", "mode": "min"}]}
    run = make_run(validation=best, sweep={"grid": {"train.optimizer.lr": [0.01]}, "halving": {"after": 2}})
    rival = Scores(metric="error", by_step={5: -9.0, 10: -9.0})
    open_storage(f"{run.spec['storage']}/.sweeps/probe/scores").write("probe-rival.json", rival.encode())
    assert train(next(submissions(run)), Probe).progress.step == 30
