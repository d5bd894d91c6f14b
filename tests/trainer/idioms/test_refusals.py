"""What cannot give a plain loop's result is refused by name. What only looks like a hook is left alone."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

from tests.support.groups import fit_on
from tests.support.runs import assert_same_bits
from tests.trainer.idioms import forms, optimizing, scoring
from tests.trainer.idioms.table import Fitting, Small, rows
from trainer import Source, Task, fit
from trainer.errors import ConfigError


def train(run, task):
    return fit(task, **{key: value for key, value in run.spec.items() if key not in ("task", "args")})


def having(base=Fitting, **members):
    return type("Case", (base,), members)


def own(make):
    return having(make_optimizer=lambda self: make(self.model.parameters()))


def keeping(**attributes):
    return having(build=lambda self: vars(self).update(attributes))


class Unstorable:
    def state_dict(self):
        return {"function": print}

    def load_state_dict(self, state):
        pass


class NeedsAClosure(optim.SGD):
    def step(self, closure=None):
        assert closure is not None, "Sharpness-aware minimization requires a closure"


class PlateauInSummarize(optimizing.PlateauInAfterValidation):
    def summarize(self, columns, source):
        self.plateau.step(columns["loss"])
        return columns


class CentreLoss(Fitting):
    def make_optimizer(self):
        self.second = optim.SGD(self.model[0].parameters())
        return optim.SGD(self.model[1:].parameters())


class NoisyEncoder(forms.JointLoss):
    calls = 0

    def encode(self, batch, source):
        self.calls += 1
        return super().encode([batch[0] + self.calls, batch[1]], source)


def encoding(**extra):
    def encode(self, batch, source):
        return forms.JointLoss.encode(self, batch, source) | {
            name: make(batch) for name, make in extra.items()
        }

    return having(forms.JointLoss, encode=encode)


REFUSED = {
    "LBFGS needs a closure": own(optim.LBFGS),
    "NeedsAClosure needs a closure": own(NeedsAClosure),
    "SparseAdam needs sparse gradients": own(optim.SparseAdam),
    "Adafactor has no rate for train.schedule": own(
        optimizing.library("transformers.optimization:Adafactor")
    ),
    "but gave a StepLR": own(lambda p: [one := optim.SGD(p), optim.lr_scheduler.StepLR(one, 1)]),
    "returned no optimizer": own(lambda p: []),
    "ReduceLROnPlateau needs a score": optimizing.PlateauOnTheBestScore,
    "returned a function": having(make_scheduler=lambda self, optimizer: lambda step: 1),
    "'attributes/helper/function' is a builtin": keeping(helper=Unstorable()),
    "return its optimizer in a list": CentreLoss,
    "self.ema has state, but was made while training": having(
        after_step=lambda self, step: setattr(self, "ema", copy.deepcopy(self.model))
    ),
    r"must define loss\(self, batch, source\), or encode": Small,
    "but 'scale' is tensor": encoding(scale=lambda batch: torch.ones(())),
    "gave 'ragged' the shapes": encoding(ragged=lambda batch: torch.ones(2, 1 + int(batch[0][0, 0] > 0))),
    "gave another 'images' for the same micro-batch": NoisyEncoder,
    "sample_weights of the shape": keeping(train_data=Source(rows(8), sample_weights=[1, 2])),
    "finite, 0 or more": keeping(train_data=Source(rows(2), sample_weights=[1, float("nan")])),
    "also shuffle=False": keeping(train_data=Source(rows(2), sample_weights=[1, 2], shuffle=False)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused_before_a_step_is_recorded(make_run, message):
    run = make_run(steps=3, logging={"every": "1 step"})
    with pytest.raises(ConfigError, match=message):
        train(run, REFUSED[message])
    assert (run.status().state, run.history()) == ("failed", [])


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (PlateauInSummarize, "Do that in after_validation"),
        (optimizing.RateSetByHand, "Both train.schedule and"),
    ],
)
def test_a_rate_that_would_be_lost_is_refused(make_run, task, message):
    with pytest.raises(ConfigError, match=message):
        train(make_run(steps=4), task)


class Unasking(Small):
    def loss(self, batch, source):
        dist.all_reduce(batch[0])


def test_collectives_point_to_joint_loss_with_and_without_a_default_group(make_run):
    for workers in (1, 2):
        asking, unasking = make_run(steps=2), make_run(steps=2)
        assert fit_on(workers, forms.GatherBehindIsInitialized, asking.spec | {"args": {}}) == [0] * workers
        assert any("micro-batch alone" in event["message"] for event in asking.events("task"))
        assert fit_on(workers, Unasking, unasking.spec | {"args": {}}) == [1] * workers
        assert unasking.status().state == "failed" and "joint_loss()" in unasking.status().error.message


@pytest.mark.parametrize(("task", "alone"), [(scoring.MetricObject, 0), (scoring.ListOfPredictions, 1)])
def test_workers_share_a_metric_objects_work_and_say_when_they_cannot(make_run, task, alone):
    run = make_run(steps=2)
    assert fit_on(2, task, run.spec | {"args": {}}) == [0, 0]
    assert len(run.events("scored-alone")) == alone


class NeverClears(Fitting):
    def build(self):
        self.seen = []

    def evaluate(self, batch, source):
        self.seen += batch[1].tolist()
        return {}

    def summarize(self, columns, source):
        return {"samples": len(self.seen)}


def test_what_a_validation_left_does_not_reach_the_next(make_run):
    train(run := make_run(steps=3, validation={"every": "1 step"}), NeverClears)
    assert [row["scores"]["samples"] for row in run.history("validation")] == [23] * 3


class Encoder:
    def encode(self, inputs):
        return 2 * inputs


class OfTheFirstRelease(Fitting, Encoder):
    """It uses each new name for something of its own."""

    def build(self):
        self.context, self.step, self.calls = 512, 0, []

    def loss(self, batch, source):
        self.before_step(batch)
        return self.joint_loss(self.model(self.encode(batch[0] / 2)), batch[1]) * (self.context / 512)

    def joint_loss(self, prediction, truth):
        return nn.functional.mse_loss(prediction, truth)

    def before_step(self, batch):
        assert len(batch) == 2

    def after_validation(self):
        raise AssertionError

    def make_optimizer(self):
        self.optimizer = optim.SGD(self.model.parameters(), 0.1)
        self.make_scheduler(self.optimizer)
        return self.optimizer

    def make_scheduler(self, optimizer):
        self.calls.append("make_scheduler")

    def after_step(self, step):
        self.step += 1
        self.calls.append(self.optimizer.param_groups[0]["lr"])


def test_a_task_of_the_first_release_keeps_its_own_names(make_run):
    schedule = {"schedule": {"name": "constant", "warmup": "2 steps"}}
    run, plain = make_run(steps=2, train=schedule), make_run(steps=2, train=schedule)
    train(run, task := OfTheFirstRelease())
    train(plain, own(lambda parameters: optim.SGD(parameters, 0.1)))

    assert_same_bits(run.state(), plain.state())
    assert (task.context, task.step, task.calls) == (512, 2, ["make_scheduler", 0.05, 0.1])
    assert len([event for event in run.events("task") if "will not call" in event["message"]]) == 3


class DrawsInLoss(Fitting):
    def build(self):
        self.generator, self.drawn = torch.Generator().manual_seed(0), []

    def loss(self, batch, source):
        return super().loss([batch[0] + torch.randn(1, generator=self.generator), batch[1]], source)

    def after_step(self, step):
        self.drawn.append(torch.rand((), generator=self.generator))


def test_a_tasks_own_generator_follows_the_micro_batch_in_loss_and_its_own_stream_in_hooks(make_run):
    alone, three = make_run(steps=4), make_run(steps=4)
    train(alone, task := DrawsInLoss())
    assert fit_on(3, DrawsInLoss, three.spec | {"args": {}}) == [0] * 3
    assert_same_bits(three.state(), alone.state())
    assert_same_bits(torch.stack(task.drawn), torch.rand(4, generator=torch.Generator().manual_seed(0)))


class Counted(torch.autograd.Function):
    """Counts the graphs that are alive."""

    class Token:
        alive = most = 0

        def __init__(self):
            type(self).alive += 1
            type(self).most = max(self.most, self.alive)

        def __del__(self):
            type(self).alive -= 1

    @staticmethod
    def forward(context, value):
        context.token = Counted.Token()
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        del context.token
        return gradient


def test_a_joint_loss_holds_one_micro_batch_and_replays_its_dropout(make_run):
    class Dropping(Task):
        def __init__(self):
            self.model, self.train_data, self.seen = nn.Linear(4, 1, bias=False), rows(10), []

        def encode(self, batch, source):
            dropped = nn.functional.dropout(batch[0])
            return {"inputs": dropped, "outputs": Counted.apply(self.model(dropped))}

        def joint_loss(self, encoded, source):
            self.seen.append(encoded["inputs"])
            return encoded["outputs"].var()

    plain = copy.deepcopy((task := Dropping()).model)
    settings = {"optimizer": {"name": "sgd", "lr": 1}, "clip_grad_norm": None, "schedule": {"warmup": None}}
    train(make_run(steps=1, train=settings), task)
    plain(*task.seen).var().backward()
    torch.testing.assert_close(task.model.weight, plain.weight - plain.weight.grad)
    assert Counted.Token.most == 1
