"""What the first release trained still trains. Where it may be wrong, the run says so."""

import random

import pytest
import torch
from torch import nn, optim

from tests.support.runs import assert_same_bits
from tests.trainer.idioms import drawing, keeping
from tests.trainer.idioms.table import Fitting, having, own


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
    run.fit_task(task := OfTheFirstRelease())
    plain.fit_task(own(lambda parameters: optim.SGD(parameters, 0.1)))

    assert_same_bits(run.state(), plain.state())
    assert (task.context, task.step, task.calls) == (512, 2, ["make_scheduler", 0.05, 0.1])
    assert len([event for event in run.events("task") if "will not call" in event["message"]]) == 3


def constant_helpers(task):
    task.blur, task.graph = nn.Module(), nn.Module()
    task.blur.register_buffer("kernel", torch.ones(1, 3).expand(3, 3))
    task.graph.register_buffer("edges", torch.eye(3).to_sparse())
    task.quantized = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    with torch.inference_mode():
        task.teacher = nn.BatchNorm1d(4).eval()


@pytest.mark.filterwarnings("ignore")
def test_constant_modules_that_cannot_be_written_to_do_not_get_in_the_way(make_run):
    run, plain = (make_run(steps=steps, train={"schedule": {"name": "constant"}}) for steps in (2, 4))
    run.fit_task(having(build=constant_helpers))
    run.change(train={"duration": "4 steps"})
    run.fit_task(having(build=constant_helpers))
    plain.fit_task(Fitting)
    assert_same_bits(run.state(), plain.state())


class Counting(Fitting):
    updates = 0

    def after_step(self, step):
        self.updates += 1


class WindowInLoss(keeping.OwnObjectWithState):
    def loss(self, batch, source):
        self.window.values.append(0.0)
        return super().loss(batch, source)


class BufferInLoss(Fitting):
    def build(self):
        self.criterion = nn.MSELoss()
        self.criterion.register_buffer("seen", torch.zeros(()))

    def loss(self, batch, source):
        self.criterion.seen += len(batch[0])
        return super().loss(batch, source)


class GlobalGenerator(Fitting):
    def build(self):
        self.train_data = drawing.Noisy(lambda: JITTER.random())


JITTER = random.Random(0)
WARNINGS = {
    "after_step() changes self.updates, which no checkpoint holds": Counting,
    "loss() changes self.window": WindowInLoss,
    "loss() changes buffers such as MSELoss.seen": BufferInLoss,
    "The data draws from `JITTER`": GlobalGenerator,
}


@pytest.mark.parametrize("words", WARNINGS)
def test_state_that_may_make_the_result_depend_on_the_cluster_is_named(make_run, words):
    run = make_run(steps=2)
    run.fit_task(WARNINGS[words])
    (event,) = run.events("task")
    assert words in event["message"]
