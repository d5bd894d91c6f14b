"""A sharded run gives the unsharded run's bits, and its checkpoints load at any number of shards."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from tests.support.groups import fit_on
from tests.support.runs import assert_same_bits
from tests.support.tasks.probe import CLASSES, TOKENS, WIDTH, Probe, Transformer
from trainer import Source, Task
from trainer.checkpoint.compare import compare
from trainer.config.reading.reader import read_config
from trainer.offline.exporting import export
from trainer.offline.restoring import evaluate
from trainer.run.catalog import Catalog

TRANSFORMER = {"blocks": 3, "hidden": 22}
LONG = pytest.mark.long


class Recomputing(Probe):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.model.run_block = lambda block, hidden: checkpoint(block, hidden, use_reentrant=False)
        self.model.blocks[0].qkv.requires_grad_(False)
        self.model.blocks[2].down.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


def train_on(workers, shards, run, task=Probe):
    run.change(train={"shards": shards})
    assert fit_on(workers, task, run.spec) == [0] * workers
    return run


def assert_same_run(run, other):
    assert compare(run.folder.url, other.folder.url)["differing"] == []


@pytest.mark.parametrize(
    ("shards", "workers"), [(3, 3), (2, 4), pytest.param(2, 2, marks=LONG), pytest.param(3, 6, marks=LONG)]
)
def test_the_bits_are_the_unsharded_runs(make_run, shards, workers):
    run = train_on(workers, shards, make_run(steps=6, args=TRANSFORMER))
    assert_same_run(run, run.undisturbed())
    assert run.history()[0]["grad_norm"] == run.undisturbed().history()[0]["grad_norm"] > 1
    assert run.events("task") == run.events("scored-alone") == []


@pytest.mark.parametrize(
    "changes",
    [
        {"train": {"precision": "bf16", "ema": 0.9}, "recovery": {"audit_every": "2 steps"}},
        pytest.param(
            {"train": {"precision": "fp16", "optimizer": {"name": "sgd", "momentum": 0.9}}}, marks=LONG
        ),
        pytest.param(
            {"args": {"ballast": 9}, "checkpoint": {"every": "2 steps"}, "metrics": {"peak_tflops": 1}},
            marks=LONG,
        ),
    ],
    ids=["bf16", "fp16", "large"],
)
def test_so_they_are_with_activation_checkpointing_frozen_weights_and_a_gradient_hook(make_run, changes):
    whole, sharded = (make_run(steps=5, args=TRANSFORMER) for _ in range(2))
    for run in (whole, sharded):
        run.change(**changes)
    whole.fit_task(Recomputing, **whole.spec["args"])
    assert_same_run(train_on(2, 2, sharded, Recomputing), whole)


@LONG
def test_the_memory_estimate_gives_frozen_weights_no_gradients(make_run):
    """The 8 MiB are gathered into a buffer, and copied out of it."""
    run = train_on(2, 2, make_run(steps=3, args={"ballast": 8}))
    assert "16.0 MiB for what a pass gathers" in run.events("memory")[0]["message"]


def test_a_run_resumes_at_any_number_of_shards_and_can_be_exported_and_evaluated(make_run, tmp_path):
    run = make_run(args=TRANSFORMER, train={"schedule": {"name": "constant"}, "ema": 0.9})
    for steps, (workers, shards) in zip((2, 4, 6, 8), [(1, 1), (3, 3), (2, 2), (2, 2)], strict=True):
        run.change(train={"duration": f"{steps} steps"})
        train_on(workers, shards, run)
    assert [event["step"] for event in run.events("restored")] == [2, 4, 6]
    calm, catalog = run.undisturbed(), Catalog(run.folder.storage)
    assert_same_bits(run.state(), calm.state())
    assert (
        evaluate(read_config(run.path), catalog, catalog.select("last"))
        == calm.history("validation")[-1]["scores"]
    )
    for name, one in (("ours", catalog), ("calm", Catalog(calm.folder.storage))):
        export(one, one.select("last"), tmp_path / name)
    assert_same_bits(*(safetensors.torch.load_file(tmp_path / name) for name in ("ours", "calm")))

    run.change(train={"duration": "10 steps", "shards": 1})
    run.fit()
    assert_same_bits(run.state(), run.undisturbed().state())


@LONG
def test_a_damaged_shard_sends_all_workers_to_the_checkpoint_before(make_run):
    run = make_run(
        steps=4,
        args=TRANSFORMER,
        train={"schedule": {"name": "constant"}},
        checkpoint={"permanent_every": "2 steps"},
    )
    train_on(2, 2, run)
    for path in Path(run.folder.url).glob("checkpoints/step-000000004-*/part-1-of-2-*"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    run.change(train={"duration": "5 steps"})
    train_on(2, 2, run)
    assert [event["step"] for event in run.events("restored")] == [2]
    assert_same_bits(run.state(), run.undisturbed().state())


def test_a_stored_run_of_format_1_resumes_on_shards(make_run):
    run = make_run(steps=10, train={"schedule": {"name": "constant"}})
    shutil.copytree(Path(__file__).parents[1] / "checkpoint/format-1", run.folder.url)
    train_on(2, 2, run)
    assert [event["step"] for event in run.events("restored")] == [6]
    # Within rounding, since it was trained on other hardware.
    torch.testing.assert_close(run.state(), run.undisturbed().state(), rtol=1e-3, atol=1e-4)


def test_a_stored_run_of_format_3_opens_whole_and_resumes(make_run):
    """It was saved by three shards. The fixture may never be regenerated."""
    run = make_run(steps=10, train={"schedule": {"name": "constant"}})
    shutil.copytree(Path(__file__).parents[1] / "checkpoint/format-3", run.folder.url)
    assert (run.status().state, run.checkpoint_steps()) == ("succeeded", [6])
    run.fit()
    assert [event["step"] for event in run.events("restored")] == [6]
    torch.testing.assert_close(run.state(), run.undisturbed().state(), rtol=1e-3, atol=1e-4)


def test_a_model_of_twice_the_size_is_not_taken_for_two_shards_of_the_saved_one(make_run):
    run = make_run(steps=2, args={"hidden": 8})
    run.fit()
    run.change(args={"hidden": 16}, train={"duration": "3 steps", "shards": 2})
    assert fit_on(2, Probe, run.spec) == [1, 1]
    assert (
        "This would silently alter the run: the shape of"
        in run.folder.latest_submission().outcome().error.message
    )


class Plain(Task):
    """Without what a plain loop would do otherwise: dropout, and the statistics of a micro-batch."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = Transformer(22, 0, 3).eval()
        self.model.train = lambda mode=True: self.model
        self.train_data = Source(TensorDataset(torch.randn(40, TOKENS, WIDTH)), shuffle=False)

    def loss(self, batch, source):
        return (self.model(batch[0], "first") - batch[0][..., :CLASSES]).square().mean()


def test_without_bitwise_a_transformer_matches_a_plain_loop(make_run):
    settings = {"bitwise": False, "schedule": {"name": "constant", "warmup": None}, "clip_grad_norm": 0.5}
    run = make_run(steps=4, train=settings | {"optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.9}})
    run.spec["args"] = {}
    train_on(3, 3, run, Plain)

    optimizer = torch.optim.SGD((task := Plain()).model.parameters(), 0.1, momentum=0.9)
    for batch in task.train_data.dataset.tensors[0].split(10):
        optimizer.zero_grad()
        task.loss([batch], "default").backward()
        assert torch.nn.utils.clip_grad_norm_(task.model.parameters(), 0.5) > 0.5
        optimizer.step()
    torch.testing.assert_close(run.state()["model"], dict(task.model.state_dict()), rtol=1e-5, atol=1e-6)


class Hoarding(Task):
    """Notes the bytes of 16-bit weights that autograd holds once the forward pass is over."""

    def __init__(self):
        self.model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
        self.model[1].requires_grad_(False)
        self.train_data = TensorDataset(torch.randn(20, 64))

    def loss(self, batch, source):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
            loss = self.model(batch[0]).float().square().mean()
        return {
            "loss": loss,
            "held": sum(one.untyped_storage().nbytes() for one in saved if one.shape == (64, 64)),
        }


def test_autocasts_copies_of_a_blocks_weights_do_not_pile_up(make_run):
    whole, sharded = (make_run(steps=2, train={"precision": "bf16"}) for _ in range(2))
    whole.fit_task(Hoarding)
    sharded.spec["args"] = {}
    assert_same_run(train_on(2, 2, sharded, Hoarding), whole)
    assert [run.history()[0]["terms"]["held"] for run in (whole, sharded)] == [3 * 64 * 64 * 2, 0]


class WithTeachers(Task):
    """No state holds the one whose buffer cannot be written to, and a checkpoint may lack the other."""

    def __init__(self, added):
        self.model, self.constant = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
        self.constant.register_buffer("ones", torch.ones(1).expand(4))
        self.train_data = TensorDataset(torch.randn(20, 4))
        self.added = nn.Linear(4, 4).requires_grad_(False) if added else torch.tanh

    def loss(self, batch, source):
        return (self.model(batch[0]) - self.added(self.constant(batch[0]))).square().mean()


def test_a_module_that_the_incoming_state_lacks_keeps_the_weights_that_it_was_built_with(make_run):
    whole, sharded = (make_run(steps=2, train={"schedule": {"name": "constant"}}) for _ in range(2))
    for run in (whole, sharded):
        run.fit_task(WithTeachers, added=False)
        run.spec["args"] = {"added": True}
        run.change(train={"duration": "4 steps"})
    whole.fit_task(WithTeachers, added=True)
    assert_same_run(train_on(2, 2, sharded, WithTeachers), whole)


@LONG
def test_a_compiled_loss_matches_the_unsharded_run(make_run):
    whole, sharded = (
        make_run(steps=3, train={"bitwise": False, "optimizer": {"name": "sgd"}}) for _ in range(2)
    )
    whole.fit_task(Plain)
    sharded.spec["args"] = {}
    sharded.change(train={"compile": True})
    torch.testing.assert_close(train_on(2, 2, sharded, Plain).state(), whole.state(), rtol=1e-4, atol=1e-5)


@LONG
def test_a_fork_may_have_another_number_of_shards(make_run):
    run = make_run(steps=4, args=TRANSFORMER, train={"shards": 2}, resources={"workers": 2})
    run.change(checkpoint={"permanent_every": "2 steps"})
    run.submit()
    changes = ("--set", "train.shards=3", "--set", "resources.workers=3")
    run.launcher("fork", "--name", "fork", "--checkpoint", 2, *changes)
    assert compare(run.folder.url, f"{run.spec['storage']}/fork")["differing"] == []
