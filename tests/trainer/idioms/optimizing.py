"""Optimizers and schedules."""

import math

import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from tests.trainer.idioms.table import RATE, Fitting, idiom, seeded


def with_optimizer(name, make, **options):
    idiom(name, **options)(
        type("Own", (Fitting,), {"make_optimizer": lambda self: make(self.model.parameters())})
    )


def with_scheduler(name, make):
    idiom(name)(type("Own", (Fitting,), {"make_scheduler": lambda self, optimizer: make(optimizer)}))


def library(path):
    """Imported on use, so that collecting the tests stays quick."""

    def call(*arguments, **options):
        import pkgutil

        return pkgutil.resolve_name(path)(*arguments, **options)

    return call


TAKEN_APART = {"Optimizer", "LBFGS", "SparseAdam", "Muon"}
"""The base class, two that are refused, and one for matrices alone."""
for name, kind in vars(optim).items():
    if isinstance(kind, type) and name not in TAKEN_APART:
        with_optimizer(f"torch-{name}", lambda parameters, kind=kind: kind(parameters, lr=RATE))

with_optimizer("no-rate", library("transformers.optimization:Adafactor"))
with_optimizer("tensor-rate", lambda parameters: optim.Adam(parameters, torch.tensor(RATE), foreach=False))
with_optimizer("schedule-free", lambda p: library("schedulefree:AdamWScheduleFree")(p, 0.05, warmup_steps=5))
with_optimizer(
    "schedule-free-wrapper", lambda p: library("schedulefree:ScheduleFreeWrapper")(optim.SGD(p, 0.1))
)


class Delegating(optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    def step(self, closure=None):
        return self.inner.step(closure)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Lookahead(optim.Optimizer):
    """Its inherited `state_dict` knows of neither the inner optimizer, the slow weights nor the counter."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.count = inner, 0
        self.slow = {p: p.detach().clone() for p in inner.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.count += 1
        for parameter, slow in self.slow.items() if self.count % 5 == 0 else ():
            parameter.copy_(slow.lerp_(parameter, 0.5))


class Packed(optim.SGD):
    """Only its own `state_dict` can store what it keeps."""

    class Counter:
        value = 0

    def step(self, closure=None):
        counter = self.state.setdefault("counter", self.Counter())
        counter.value += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= counter.value
        super().step()

    def state_dict(self):
        return {"count": self.state.get("counter", self.Counter).value}

    def load_state_dict(self, state):
        self.state.setdefault("counter", self.Counter()).value = state["count"]


def warm_up(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda done: min(1, (done + 1) / 9))


with_optimizer(
    "wrapped-optimizer",
    lambda parameters: Delegating(optim.Adam(parameters, RATE)),
    train={"schedule": {"warmup": "75%"}},
    scheduler=warm_up,
)
with_optimizer("lookahead", lambda parameters: Lookahead(optim.Adam(parameters, RATE)))
with_optimizer("own-state-dict", lambda parameters: Packed(parameters, 0.1))


@idiom(train={"clip_grad_norm": 0.3}, tolerance=5e-3)  # Muon computes in bf16.
class TwoOptimizersInAList(Fitting):
    def make_optimizer(self):
        hidden = self.model[2].weight
        return [
            optim.Muon([hidden], 0.01),
            optim.AdamW([p for p in self.model.parameters() if p is not hidden], RATE),
        ]


def muon_and_adamw(model):
    matrices = [model[0].weight, model[2].weight]
    rest = [model[0].bias, model[2].bias, *model[4].parameters()]
    muon = optim.Muon(matrices, RATE, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    return [muon, optim.AdamW(rest, RATE, weight_decay=0)]


WSD = [1 / 3, 2 / 3, 1, 1, 1, 1, 1, 1, 1, 1, 2 / 3, 1 / 3, 0]
idiom("spec-muon", train={"optimizer": {"name": "muon"}}, optimizer=muon_and_adamw, tolerance=5e-3)(Fitting)
idiom(
    "spec-wsd-in-percent",
    train={"schedule": {"name": "wsd", "warmup": "25%", "decay": "25%"}},
    scheduler=lambda optimizer: lr_scheduler.LambdaLR(optimizer, WSD.__getitem__),
)(Fitting)
idiom("spec-ema", train={"ema": 0.8})(Fitting)


@idiom()
class StridedParameter(Fitting):
    def build(self):
        self.model[0].weight = nn.Parameter(torch.randn(8, 6, generator=seeded(1))[:, :4])


with_scheduler(
    "warm-up-from-zero", lambda one: library("transformers:get_cosine_schedule_with_warmup")(one, 3, 12)
)
with_scheduler(
    "chained-schedulers",
    lambda one: lr_scheduler.SequentialLR(
        one, [lr_scheduler.LinearLR(one, 0.1, total_iters=3), lr_scheduler.CosineAnnealingLR(one, 9)], [3]
    ),
)


@idiom()
class OneCycleFromContext(Fitting):
    """It moves the betas too."""

    def make_scheduler(self, optimizer):
        return lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=self.context.total_steps)


@idiom()
class OwnScheduler(Fitting):
    def make_optimizer(self):
        optimizer = optim.SGD(self.model.parameters(), 0.1, momentum=0.5)
        self.schedulers = [lr_scheduler.MultiStepLR(optimizer, [2, 9], gamma=0.3)]
        return optimizer

    def after_step(self, step):
        self.schedulers[0].step()


@idiom(
    train={"schedule": {"warmup": "9 steps"}},
    scheduler=lambda one: lr_scheduler.LambdaLR(one, lambda done: 0.9**done * min(1, (done + 1) / 9)),
)
class SchedulerTimesTheSpecsSchedule(Fitting):
    def make_scheduler(self, optimizer):
        return lr_scheduler.ExponentialLR(optimizer, 0.9)


@idiom()
class RateSetByHand(Fitting):
    def make_optimizer(self):
        self.optimizer = optim.SGD(self.model.parameters(), 0.1)
        return self.optimizer

    def after_step(self, step):
        self.optimizer.param_groups[0]["lr"] *= math.cos(step / 20)


def plateau(optimizer):
    """No validation but the first counts as a gain."""
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.3, patience=0, threshold=0.9)


@idiom()
class PlateauInAfterValidation(Fitting):
    def make_scheduler(self, optimizer):
        self.plateau = plateau(optimizer)

    def after_validation(self, scores):
        self.plateau.step(scores["loss"])


@idiom(validation={"best": [{"metric": "loss", "mode": "min"}]})
class PlateauOnTheBestScore(Fitting):
    def make_scheduler(self, optimizer):
        self.plateau = plateau(optimizer)
        return self.plateau

    def after_validation(self, scores):
        print(self.plateau.get_last_lr())


class NoisyWithAScheduler(Delegating):
    def __init__(self, inner):
        super().__init__(inner)
        self.generator, self.scheduler = seeded(3), lr_scheduler.StepLR(inner, 99)

    def step(self, closure=None):
        self.scheduler.step()
        self.param_groups[0]["params"][0].grad += (
            torch.randn((), generator=self.generator) / self.scheduler.last_epoch
        )
        self.inner.step()


with_optimizer("noisy-optimizer", lambda parameters: NoisyWithAScheduler(optim.SGD(parameters, 0.1)))


@idiom()
class SchedulerSteppedBeforeTheStep(OwnScheduler):
    def before_step(self, step):
        self.schedulers[0].step()

    def after_step(self, step):
        pass


@idiom()
class ScheduleFreeSwitchedByTheTask(Fitting):
    def make_optimizer(self):
        self.optimizer = library("schedulefree:AdamWScheduleFree")(self.model.parameters(), 0.05)
        return self.optimizer

    def evaluate(self, batch, source):
        self.optimizer.eval()
        loss = self.loss(batch, source)
        self.optimizer.train()
        return loss
