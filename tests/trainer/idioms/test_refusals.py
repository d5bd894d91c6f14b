"""What cannot give a plain loop's result is refused by name."""

import pytest
import torch
import torch.distributed as dist
from torch import optim

from tests.support.groups import fit_on
from tests.trainer.idioms import forms, optimizing, scoring
from tests.trainer.idioms.table import Fitting, Small, having, own, rows
from trainer import Source
from trainer.errors import ConfigError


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


class LooseTensor(Fitting):
    def build(self):
        self.offset = torch.zeros((), requires_grad=True)
        self.second = optim.SGD([self.offset])

    def loss(self, batch, source):
        return super().loss(batch, source) + self.offset


class MetricInTheHook(scoring.MetricObject):
    def after_validation(self, scores):
        print(self.metric.compute())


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
    "self.ema has state, but this AveragedModel was made while training": having(
        after_step=lambda self, step: setattr(self, "ema", optim.swa_utils.AveragedModel(self.model))
    ),
    "self.schedulers.0 has state, but this StepLR": having(
        optimizing.OwnScheduler,
        after_step=lambda self, step: setattr(
            self, "schedulers", [optim.lr_scheduler.StepLR(self.schedulers[0].optimizer, 1)]
        ),
    ),
    "self.offset gets a gradient": LooseTensor,
    "as a list, which carries no gradient": having(
        forms.JointLoss, encode=lambda self, batch, source: {"rows": list(self.model(batch[0]))}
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
        run.fit_task(REFUSED[message])
    assert (run.status().state, run.history()) == ("failed", [])


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (PlateauInSummarize, "Do that in after_validation"),
        (MetricInTheHook, r"after_validation\(\) reads self\.metric"),
        (optimizing.RateSetByHand, "Both train.schedule and"),
    ],
)
def test_what_would_differ_between_workers_is_refused(make_run, task, message):
    with pytest.raises(ConfigError, match=message):
        make_run(steps=4).fit_task(task)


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
