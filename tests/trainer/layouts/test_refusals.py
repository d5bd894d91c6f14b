"""What cannot give the unsharded result is refused by name."""

import io

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.support.groups import fit_on
from trainer import Source, Task, fit
from trainer.errors import ConfigError
from trainer.layouts.blocks import find_blocks
from trainer.layouts.elementwise import Rows


class Stack(Task):
    def __init__(self):
        self.model = nn.ModuleDict({"blocks": nn.ModuleList(nn.Linear(4, 4) for _ in range(3))})
        self.train_data = Source(TensorDataset(torch.arange(20), torch.randn(20, 4)), shuffle=False)

    def loss(self, batch, source):
        ids, hidden = batch
        for index, block in enumerate(self.model.blocks):
            hidden = self.through(index, block, hidden, int(ids[0]))
        return hidden.square().mean()

    def through(self, index, block, hidden, first_id):
        return block(hidden)


class Skipping(Stack):
    def through(self, index, block, hidden, first_id):
        return hidden if (index, first_id) == (1, 2) else block(hidden)


class Factoring(Stack):
    def make_optimizer(self):
        return torch.optim.Adafactor(self.model.parameters())


class Peeking(Stack):
    def through(self, index, block, hidden, first_id):
        return hidden @ block.weight


class Clamping(Stack):
    def through(self, index, block, hidden, first_id):
        block.weight.data = block.weight.data.clamp(-0.1, 0.1)
        return block(hidden)


class Measuring(Stack):
    def through(self, index, block, hidden, first_id):
        return block(hidden.to(block.weight.device)) * block.weight.detach().abs().sum().item()


class Penalizing(Stack):
    def through(self, index, block, hidden, first_id):
        output = block(hidden.requires_grad_())
        return output + torch.autograd.grad(output.square().sum(), hidden, create_graph=True)[0]


class Keeping(Stack):
    def __init__(self):
        super().__init__()
        self.first = [self.model.blocks[0].weight]

    def loss(self, batch, source):
        return super().loss(batch, source) + self.first[0].square().sum()


class Writing(Stack):
    def __init__(self):
        super().__init__()
        self.model.scale = nn.Embedding(2, 4, max_norm=0.1)

    def loss(self, batch, source):
        return super().loss(batch, source) * self.model.scale(torch.arange(2)).sum()


class Remembering(Stack):
    def after_step(self, step):
        self.last = self.model.blocks[0].weight.detach().clone()

    def state_dict(self):
        return {"last": getattr(self, "last", None)}


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (
            Skipping,
            "at self.model.blocks.1 and self.model.blocks.2. Under train.shards a block cannot be skipped",
        ),
        (Factoring, "The optimizer Adafactor uses `linalg_vector_norm`"),
        (Writing, "A forward pass writes into scale.weight"),
        (Measuring, "uses blocks.0.weight outside its block"),
        pytest.param(Peeking, "uses blocks.0.weight outside its block", marks=pytest.mark.long),
        pytest.param(Clamping, "uses blocks.0.weight outside its block", marks=pytest.mark.long),
        pytest.param(Penalizing, "a gradient of a gradient", marks=pytest.mark.long),
        pytest.param(Keeping, "The loss uses blocks.0.weight through a reference", marks=pytest.mark.long),
        pytest.param(Remembering, "a copy of sharded weights at task/last", marks=pytest.mark.long),
    ],
)
def test_a_task_that_would_come_out_otherwise_fails_in_its_first_step(make_run, task, words):
    run = make_run(steps=3, train={"shards": 2})
    assert fit_on(2, task, run.spec | {"args": {}}) == [1, 1]
    assert words in run.status().error.message and run.checkpoint_steps() == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"train": {"shards": 3}, "resources": {"workers": 2}},
            "train.shards is 3, but resources gives at most 2",
        ),
        ({"train": {"shards": 2, "optimizer": {"name": "muon"}}}, "muon needs whole matrices"),
        ({"train": {"shards": 2, "balance": True}}, "cannot go with `balance`"),
    ],
)
def test_a_spec_that_cannot_be_sharded_is_refused_at_submit(make_run, changes, words):
    run = make_run(**changes)
    assert words in run.submit(expect=2).stderr and run.folder.latest_submission() is None


def test_a_layout_without_redundancy_is_warned_of(make_run):
    run = make_run(train={"shards": 2}, resources={"nodes": 3})
    assert "no redundancy" in run.launcher("validate").stderr
    assert run.launcher("validate", "--set", "resources.nodes=4").stderr == ""


def test_shards_on_however_many_gpus_there_are_count_only_at_submit(make_run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run = make_run(train={"shards": 4}, resources={"gpus": "auto"})
    assert run.launcher("validate").stderr == ""
    assert "at most 2 workers" in run.launcher("validate", "--set", "resources.workers=2", expect=2).stderr
    assert "at most 1 worker." in run.submit(expect=2).stderr


def test_processes_that_cannot_wait_as_spares_must_come_in_whole_replicas(tmp_path):
    with pytest.raises(ConfigError, match=r"train\.shards is 2, but this job has 1 worker"):
        fit(
            Stack,
            name="run",
            storage=str(tmp_path),
            train={"duration": "1 step", "batch_size": 2, "shards": 2},
        )


def guarded(weight):
    return Rows().guarded({weight: 6}, "The hook", reads=True)


@pytest.mark.parametrize(
    "use",
    [
        lambda weight: weight.norm(),
        lambda weight: (2 * weight.data).abs().max(),
        lambda weight: weight.grad.sum(),
        lambda weight: weight.data[0].zero_(),
        lambda weight: weight.data.mul_(torch.ones(6, 4)),
        lambda weight: weight.data.normal_(),
        lambda weight: weight.data.tolist(),
        lambda weight: torch.save({"weight": weight.detach()}, io.BytesIO()),
        lambda weight: torch._foreach_norm([torch.zeros_like(weight)]),
    ],
)
def test_whatever_would_notice_that_rows_are_missing_is_refused(use):
    weight = nn.Parameter(torch.ones(3, 4))
    weight.grad = torch.ones(3, 4)
    with pytest.raises(ConfigError, match="The hook uses"), guarded(weight):
        use(weight)


def test_rows_of_unlike_tensors_do_not_meet():
    weight, factor = torch.ones(3, 4), torch.ones(1)
    with (
        pytest.raises(ConfigError, match="another shape"),
        Rows().guarded({weight: 6, factor: 1}, "", reads=True),
    ):
        weight.mul_(factor)


def test_elementwise_work_goes_through_and_sees_the_whole_shape():
    weight = nn.Parameter(torch.ones(3, 4))
    with guarded(weight):
        assert (weight.shape, (weight * 2).numel(), len(weight.data), weight.size(0)) == ((6, 4), 24, 6, 6)
        weight.data.mul_(torch.arange(4.0)).clamp_(max=2)
    assert weight.tolist() == [[0, 1, 2, 2]] * 3


def test_blocks_are_the_outermost_listed_layers_that_share_no_weights():
    def names(model, patterns=None):
        return [name.removeprefix("model.") for name in find_blocks({"model": model}, patterns).values()]

    pairs = nn.ModuleList(nn.ModuleList([nn.Linear(1, 1), nn.ReLU()]) for _ in range(3))
    model = nn.ModuleDict({"pairs": pairs, "head": nn.Linear(1, 1), "tail": nn.Sequential(nn.Linear(1, 1))})
    model.head.weight = pairs[2][0].weight
    assert names(model) == ["pairs.0.0", "pairs.1.0"]
    assert names(model.tail) == ["0"]
    assert names(model, ["Sequential", "pairs.1.*"]) == ["pairs.1.0", "tail"]
    model._no_split_modules = ["Sequential"]
    assert names(model)[-1] == "tail"
    with pytest.raises(ConfigError, match=r"'layers\.\*' matches no layer"):
        names(model, ["layers.*"])
    with pytest.raises(ConfigError, match=r"self\.model\.head shares weights"):
        names(model, ["head"])
