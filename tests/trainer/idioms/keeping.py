"""State outside the model, modes, freezing, and models from libraries."""

import copy
from collections import deque

import torch
from torch import nn, optim
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

from tests.trainer.idioms.table import RATE, Fitting, idiom, rows, seeded
from trainer import Source

ONE_MICRO_BATCH = {"micro_batch_size": 16}
"""For layers that keep statistics, which are a micro-batch's."""


@idiom()
class EmaCopy(Fitting):
    def build(self):
        self.ema = copy.deepcopy(self.model).requires_grad_(False)

    def after_step(self, step):
        for average, weight in zip(self.ema.parameters(), self.model.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.2)

    def evaluate(self, batch, source):
        return mse_loss(self.ema(batch[0]), batch[1])


@idiom()
class TorchsAveragedModel(EmaCopy):
    def build(self):
        self.ema = optim.swa_utils.AveragedModel(self.model)

    def after_step(self, step):
        self.ema.update_parameters(self.model)


@idiom()
class SecondOptimizer(Fitting):
    """It trains a loose parameter that the loss then reads."""

    def build(self):
        self.log_weight = nn.Parameter(torch.zeros(()))
        self.tuner = optim.Adam([self.log_weight], 0.1)

    def loss(self, batch, source):
        return self.log_weight.detach().exp() * super().loss(batch, source)

    def make_optimizer(self):
        return optim.SGD(self.model.parameters(), 0.05)

    def after_step(self, step):
        self.tuner.zero_grad()
        (self.log_weight - self.model[4].bias.detach().sum() - 1).square().backward()
        self.tuner.step()


class Window:
    def __init__(self):
        self.values = deque([0.0], maxlen=3)

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


@idiom()
class OwnObjectWithState(Fitting):
    def build(self):
        self.window = Window()

    def loss(self, batch, source):
        return mse_loss(self.model(batch[0]), batch[1] + sum(self.window.values))

    def after_step(self, step):
        self.window.values.append(self.model[4].bias.item())


@idiom()
class EvalBatchNorm(Fitting):
    def build(self):
        self.model.insert(0, nn.BatchNorm1d(4).eval())
        self.model.insert(2, nn.Dropout(0.5).eval())
        self.model[0].running_mean.fill_(3)


@idiom(train=ONE_MICRO_BATCH)
class LinearProbe(Fitting):
    def build(self):
        body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5)).requires_grad_(False)
        self.model = nn.Sequential(body, nn.Linear(8, 1)).eval()
        self.model[1].train()


@idiom(train=ONE_MICRO_BATCH, set_modes=nn.Module.train)
class ArrivesInEvalMode(Fitting):
    def build(self):
        self.model.insert(0, nn.BatchNorm1d(4))
        self.model.eval()


@idiom(train=ONE_MICRO_BATCH)
class StatisticsFixedMidRun(Fitting):
    def build(self):
        self.model.insert(0, nn.BatchNorm1d(4))

    def after_step(self, step):
        if step == 3:
            self.model[0].eval()


@idiom(train=ONE_MICRO_BATCH)
class TeacherWithStatistics(Fitting):
    def build(self):
        self.teacher = nn.BatchNorm1d(1, affine=False)

    def loss(self, batch, source):
        return mse_loss(self.model(batch[0]), self.teacher(batch[1]))


@idiom(train=ONE_MICRO_BATCH)
class LastBatchOfOneWithPixels(Fitting):
    def build(self):
        norm = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.BatchNorm1d(1), nn.Flatten())
        self.model.insert(0, norm)
        self.train_data = Source(rows(49), shuffle=False)


@idiom(train=ONE_MICRO_BATCH)
class QatObservers(Fitting):
    def build(self):
        from torch.ao import quantization

        model = nn.Sequential(quantization.QuantStub(), *self.model, quantization.DeQuantStub())
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        self.model = quantization.prepare_qat(model)


@idiom()
class CompiledModel(Fitting):
    def build(self):
        self.model = torch.compile(self.model, backend="eager")


@idiom()
class FreezingMidRun(Fitting):
    def after_step(self, step):
        if step == 3:
            self.model[0].requires_grad_(False)


@idiom(train={"ema": 0.8, "clip_grad_norm": 0.3})
class Unfreezing(Fitting):
    def build(self):
        self.model[:4].requires_grad_(False)

    def before_step(self, step):
        if step in (3, 9):
            self.model[2 if step == 3 else 0].requires_grad_(True)


@idiom()
class ParameterGroupAddedMidRun(Fitting):
    def make_optimizer(self):
        self.optimizer = optim.Adam(self.model[4].parameters(), RATE)
        return self.optimizer

    def after_step(self, step):
        if step == 3:
            self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 0.005})


@idiom(set_modes=nn.Module.train)
class PretrainedUnderPeft(Fitting):
    """Dropping all of the attention is a dropout that a plain loop can repeat."""

    def build(self):
        import tempfile

        from peft import LoraConfig, get_peft_model
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {
            "vocab_size": 11,
            "n_embd": 8,
            "n_layer": 2,
            "n_head": 2,
            "bos_token_id": 0,
            "eos_token_id": 0,
        }
        config = GPT2Config(**sizes, attn_pdrop=1.0, embd_pdrop=0, resid_pdrop=0, initializer_range=0.5)
        with tempfile.TemporaryDirectory() as folder:
            GPT2LMHeadModel(config).save_pretrained(folder)
            pretrained = GPT2LMHeadModel.from_pretrained(folder, attn_implementation="eager")
        pretrained.gradient_checkpointing_enable()
        self.model = get_peft_model(pretrained, LoraConfig(r=2, target_modules=["c_fc"], fan_in_fan_out=True))
        tokens = torch.randint(11, (81, 6), generator=seeded(1))
        self.train_data, self.val_data = (
            Source(TensorDataset(tokens[:58]), shuffle=False),
            TensorDataset(tokens[58:]),
        )

    def loss(self, batch, source):
        return self.model(batch[0], labels=batch[0], use_cache=False).loss


@idiom()
class GroupAddedInTheStepThatIsKilled(ParameterGroupAddedMidRun):
    added = False

    def before_step(self, step):
        if step == 7 and not self.added:
            self.added = True
            self.optimizer.add_param_group({"params": self.model[2].parameters()})


@idiom()
class EmaThatStartsLate(EmaCopy):
    def build(self):
        self.ema = None

    def after_step(self, step):
        if step == 2:
            self.ema = copy.deepcopy(self.model).requires_grad_(False)
        if self.ema:
            super().after_step(step)


@idiom()
class NoiseInAHook(Fitting):
    def build(self):
        self.generator = seeded(2)

    def after_step(self, step):
        self.model[4].bias.data += 0.1 * torch.randn(1, generator=self.generator)


class Merging(nn.Linear):
    """As in loralib, eval mode adds the adapter to the weights."""

    def __init__(self):
        super().__init__(4, 8)
        self.adapter, self.merged = nn.Parameter(torch.zeros(8, 4)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + (0 if self.merged else inputs @ self.adapter.T)


@idiom()
class LayerThatMergesInEvalMode(Fitting):
    def build(self):
        self.model[0] = Merging()


class Curriculum(TensorDataset):
    scale = 1

    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs, self.scale * target


@idiom(train={"loader_workers": 1}, is_warned_of=True)
class DatasetChangedByAHook(Fitting):
    def build(self):
        self.train_data = Source(Curriculum(*rows(58).tensors), shuffle=False)

    def before_step(self, step):
        self.train_data.dataset.scale = 1 + step // 5


@idiom()
class AverageSwappedInForEachBatch(EmaCopy):
    def evaluate(self, batch, source):
        self.backup = copy.deepcopy(self.model.state_dict())
        self.model.load_state_dict(self.ema.state_dict())
        loss = self.loss(batch, source)
        self.model.load_state_dict(self.backup)
        return loss
