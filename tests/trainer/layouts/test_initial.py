"""A model that is built on the meta device starts from the same weights at any number of shards."""

import copy
import json

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.support.groups import fit_on
from tests.support.runs import assert_same_bits
from trainer import Task
from trainer.checkpoint.compare import compare
from trainer.checkpoint.weights import start_from
from trainer.config.model import S3
from trainer.errors import ConfigError
from trainer.tensors import stored
from trainer.tensors.rooms import Room

STILL = {"optimizer": {"lr": 0}}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(101, 32), nn.BatchNorm1d(32), nn.Linear(32, 101)
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(2))
        self.head.weight = self.embed.weight
        self.register_buffer("ramp", torch.empty(32), persistent=False)

    def reset_parameters(self):
        self.ramp.copy_(torch.linspace(1, 2, 32))
        for block in self.blocks:
            nn.init.constant_(block.bias, 0.5)

    def forward(self, ids):
        return self.head(self.blocks[1](self.blocks[0](self.norm(self.embed(ids)) * self.ramp)))


class OnMeta(Task):
    def __init__(self):
        with torch.device("meta"):
            self.model = Network()
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)
        self.train_data = TensorDataset(torch.arange(40))

    def loss(self, batch, source):
        gap = (self.model(batch[0]) - self.teacher(batch[0])).abs().max()
        return {"loss": self.model(batch[0]).square().mean(), "gap": gap, "ramp": self.model.ramp.sum()}


def train_on(shards, run):
    run.change(train={"shards": shards})
    assert fit_on(shards, OnMeta, run.spec | {"args": {}}) == [0] * shards
    return run


def test_the_weights_are_each_layers_own_and_the_same_at_any_number_of_shards(make_run):
    whole, sharded = (make_run(steps=2, train=STILL) for _ in range(2))
    whole.fit_task(OnMeta)
    assert compare(whole.folder.url, train_on(3, sharded).folder.url)["differing"] == []

    weights, terms = sharded.state()["model"], sharded.history()[0]["terms"]
    assert (
        weights["embed.weight"].std().item() == pytest.approx(1, abs=0.05)
        and weights["blocks.1.bias"].eq(0.5).all()
    )
    assert len(torch.cat([weights[f"blocks.{index}.weight"] for index in range(2)]).unique(dim=0)) == 64
    assert (terms["gap"], terms["ramp"]) == (0, pytest.approx(48))


@pytest.mark.parametrize(
    "origin", ["folder", *(pytest.param(one, marks=pytest.mark.long) for one in ("file", "run"))]
)
def test_init_from_fills_the_shards_and_the_models_copy(make_run, tmp_path, origin):
    weights = {name: torch.rand_like(one.float()).to(one) for name, one in Network().state_dict().items()}
    del weights["head.weight"]
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for file in set(files.values()):
        safetensors.torch.save_file(
            {n: one for n, one in weights.items() if files[n] == file}, tmp_path / file
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    safetensors.torch.save_file(weights, tmp_path / "all.safetensors")
    (first := make_run(steps=2, train=STILL | {"init_from": str(tmp_path)})).fit_task(OnMeta)
    place = {"folder": tmp_path, "file": tmp_path / "all.safetensors", "run": first.folder.url}[origin]

    run = train_on(2, make_run(steps=2, train=STILL | {"init_from": str(place)}))
    trained = [name for name, _ in Network().named_parameters()]
    assert_same_bits(*({name: some[name] for name in trained} for some in (run.state()["model"], weights)))
    assert run.history()[0]["terms"]["gap"] == 0


def test_a_worker_reads_only_its_rows_of_a_file(tmp_path, monkeypatch):
    weight, sizes = torch.randn(1000, 8), []
    safetensors.torch.save_file({"weight": weight}, tmp_path / "w.safetensors")
    monkeypatch.setattr(
        stored, "_exactly", lambda *asked, real=stored._exactly: sizes.append(asked[2]) or real(*asked)
    )
    start_from(
        model := nn.Embedding(250, 8), str(tmp_path / "w.safetensors"), S3(), Room(lambda *_: range(500, 750))
    )
    assert model.weight.equal(weight[500:750]) and sum(sizes) < weight.nbytes / 4 + 200


class Unfilled(OnMeta):
    def __init__(self):
        super().__init__()
        self.model.blocks[0].gain, self.teacher = nn.Parameter(torch.ones(3, device="meta")), None


class WithAStranger(OnMeta):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(2, 2, device="meta")


@pytest.mark.parametrize(
    ("task", "words"),
    [(Unfilled, r"blocks\.0\.gain is on the meta device"), (WithAStranger, r"self\.teacher is on")],
)
def test_a_tensor_that_nothing_would_fill_is_refused(make_run, task, words):
    with pytest.raises(ConfigError, match=words):
        make_run(steps=2).fit_task(task)
