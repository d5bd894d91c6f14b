"""What the forward passes of a step draw, and what they hold."""

import copy

import torch
from torch import nn

from tests.support.groups import fit_on
from tests.support.runs import assert_same_bits
from tests.trainer.idioms.table import Fitting, rows
from trainer import Task


class DrawsInLoss(Fitting):
    def build(self):
        self.generator, self.drawn = torch.Generator().manual_seed(0), []

    def loss(self, batch, source):
        return super().loss([batch[0] + torch.randn(1, generator=self.generator), batch[1]], source)

    def after_step(self, step):
        self.drawn.append(torch.rand((), generator=self.generator))


def test_a_tasks_own_generator_follows_the_micro_batch_in_loss_and_its_own_stream_in_hooks(make_run):
    alone, three = make_run(steps=4), make_run(steps=4)
    alone.fit_task(task := DrawsInLoss())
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
    make_run(steps=1, train=settings).fit_task(task)
    plain(*task.seen).var().backward()
    torch.testing.assert_close(task.model.weight, plain.weight - plain.weight.grad)
    assert Counted.Token.most == 1
