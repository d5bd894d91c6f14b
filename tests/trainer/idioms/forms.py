"""Phases, losses over the whole batch, and the context."""

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn import functional

from tests.trainer.idioms.table import RATE, Fitting, Small, idiom, network


@idiom(train={"ema": 0.7, "clip_grad_norm": 0.5})
class Gan(Small):
    def build(self):
        self.model = nn.ModuleDict(
            {"generator": network(), "critic": nn.Sequential(nn.Linear(5, 4), *network())}
        )

    def make_optimizer(self):
        return {
            name: optim.Adam(self.model[name].parameters(), RATE, (0.5, 0.9))
            for name in ("critic", "generator")
        }

    def make_scheduler(self, optimizer):
        return optim.lr_scheduler.ExponentialLR(optimizer, 0.95)

    def loss(self, batch, source):
        inputs, real = batch
        inputs *= 2  # The next phase must get the samples as they were.
        fake, real = (
            self.model["critic"](torch.cat([inputs, y], 1)) for y in (self.model["generator"](inputs), real)
        )
        if self.context.phase == "critic":
            return (functional.softplus(fake) + functional.softplus(-real)).mean()
        return functional.softplus(-fake).mean()


@idiom(train={"micro_batch_size": 16})
class GanWithStatisticsTogglingAndRests(Gan):
    def build(self):
        super().build()
        self.model["generator"].insert(0, nn.BatchNorm1d(4))
        nn.utils.parametrizations.spectral_norm(self.model["critic"][0])

    def loss(self, batch, source):
        self.model["critic"].requires_grad_(self.context.phase == "critic")
        return (
            None
            if self.context.phase == "generator" and self.context.step % 3 == 0
            else super().loss(batch, source)
        )


def contrastive(images, texts, scale):
    logits = scale.exp() * functional.normalize(images) @ functional.normalize(texts).T
    return functional.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def plain_contrastive(task, batch):
    return contrastive(task.model(batch[0]), task.model(batch[0].flip(1)), task.model.scale)


@idiom(loss=plain_contrastive)
class JointLoss(Small):
    def build(self):
        self.model = network(3)
        self.model.scale = nn.Parameter(torch.ones(()))

    def encode(self, batch, source):
        return {"images": self.model(batch[0]), "texts": self.model(batch[0].flip(1)), "targets": batch[1]}

    def joint_loss(self, encoded, source):
        assert not encoded["targets"].requires_grad
        return contrastive(encoded["images"], encoded["texts"], self.model.scale)


@idiom()
class JointLossWithAQueue(JointLoss):
    def build(self):
        super().build()
        self.model.register_buffer("queue", torch.zeros(0, 3))
        self.model.register_buffer("centre", torch.zeros(3))

    def joint_loss(self, encoded, source):
        texts = torch.cat([encoded["texts"], self.model.queue]) - self.model.centre
        if self.model.training:
            self.model.queue = texts.detach()[:40].clone()
            self.model.centre.lerp_(encoded["texts"].detach().mean(0), 0.1)
        return contrastive(encoded["images"], texts, self.model.scale)


@idiom(train={"micro_batch_size": 8})
class JointLossInPhases(JointLoss):
    """Of three workers, two have one micro-batch each, and one has none."""

    def make_optimizer(self):
        layers = self.model[:].parameters()
        return {"layers": optim.Adam(layers, RATE), "scale": optim.SGD([self.model.scale], 0.1)}


@idiom(train={"micro_batch_size": 16}, loss=plain_contrastive, is_warned_of=True)
class GatherBehindIsInitialized(JointLoss):
    def loss(self, batch, source):
        images, texts = self.model(batch[0]), self.model(batch[0].flip(1))
        if dist.is_initialized():
            dist.all_gather(
                everyone := [torch.empty_like(texts) for _ in range(dist.get_world_size())], texts
            )
            texts = torch.cat(everyone)
        return contrastive(images, texts, self.model.scale)


@idiom()
class AnnealedByTheContext(Fitting):
    def loss(self, batch, source):
        context = self.context
        penalty = (context.step / context.total_steps + context.epoch) * self.model(batch[0]).square().mean()
        return super().loss(batch, source) + penalty


@idiom()
class FakesKeptForTheNextPhase(Gan):
    def loss(self, batch, source):
        if self.context.phase != "generator":
            self.fake = self.model["generator"](batch[0])
            return functional.softplus(
                self.model["critic"](torch.cat([batch[0], self.fake.detach()], 1))
            ).mean()
        return functional.softplus(-self.model["critic"](torch.cat([batch[0], self.fake], 1))).mean()


@idiom()
class JointLossOverFrozenEncoders(JointLoss):
    def build(self):
        super().build()
        self.model[:].requires_grad_(False)
