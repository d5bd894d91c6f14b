"""How a step treats its device. It is the same code on a CPU, so it can be watched here."""

import dataclasses
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

from tests.support.groups import fit_on
from tests.support.runs import assert_same_bits
from tests.support.tasks import simulated_nccl
from tests.support.tasks.small import Regression
from trainer import Task, fit, torch_private
from trainer.config.model import Train
from trainer.config.reading.reader import config_from
from trainer.data.feed import Feed
from trainer.devices import runtime
from trainer.devices.runtime import Runtime
from trainer.distributed.group import Group
from trainer.errors import ConfigError
from trainer.training.buffers import Buffers
from trainer.training.update.loss_scale import LossScale
from trainer.training.workload import Workload

READS = {"item", "tolist", "cpu", "numpy", "__float__", "__int__", "__bool__", "__index__", "__format__"}


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in READS
        return function(*args, **(kwargs or {}))


class Watched(Task):
    """Notes the reads from the end of each step to the end of the next."""

    def __init__(self, notes):
        self.model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.train_data = TensorDataset(torch.randn(200, 4))
        self.path, self.reads = Path(notes, f"reads-{os.getpid()}"), Reads().__enter__()

    def loss(self, batch, source):
        outputs = self.model(batch[0]).float()
        return {"loss": 0.01 * outputs.square().mean(), "largest": outputs.max(), "constant": 3}

    def after_step(self, step):
        with self.path.open("a") as file:
            file.write(f"{self.reads.count}\n")
        self.reads.count = 0


class WatchedAndCounting(Watched):
    def count(self, batch, source):
        return 3 * len(batch[0])


def over_nccl():
    simulated_nccl.install_as_default(None)


@pytest.mark.parametrize(
    ("task", "workers", "train", "prepare"),
    [
        (Watched, 1, {"bitwise": False}, None),
        (WatchedAndCounting, 1, {"precision": "fp16"}, None),
        (WatchedAndCounting, 2, {"bitwise": False, "precision": "fp16"}, None),
        (WatchedAndCounting, 3, {"bitwise": False, "loader_workers": 1}, over_nccl),
        (WatchedAndCounting, 3, {"bitwise": True}, over_nccl),
    ],
)
def test_a_step_reads_from_its_device_once(make_run, task, workers, train, prepare):
    run = make_run(steps=8, train=train | {"balance": False}, logging={"every": "1 step"})
    assert fit_on(workers, task, run.spec | {"args": {"notes": str(run.notes)}}, prepare) == [0] * workers
    # The first step also agrees on the names of the terms, and replicas are compared after it and the third.
    assert [run.noted(path.name)[4:] for path in run.notes.glob("reads-*")] == [["1"] * 4] * workers


def test_buffers_are_copied_with_one_call_for_each_dtype(monkeypatch):
    model = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(3)))
    model[1].register_buffer("as_wide_as_float", torch.ones(2, dtype=torch.int32))
    calls = []
    monkeypatch.setattr(
        torch_private, "foreach_copy_", lambda targets, _: calls.append([t.dtype for t in targets])
    )
    Buffers(model, Group()).begin_step()
    assert calls == [[torch.int64] * 3, [torch.float32] * 6, [torch.int32]]


@dataclasses.dataclass(frozen=True)
class Pair:
    image: torch.Tensor
    name: str

    def __post_init__(self):
        object.__setattr__(self, "image", self.image + 1)


def test_a_batch_is_copied_ahead_and_its_error_waits_for_its_turn():
    def batches():
        for name in "ab":
            loaded.append(name)
            yield {"pair": Pair(torch.zeros(1, 2, 2, 2), name)}
        raise OSError("unreadable")

    loaded, feed = [], Feed(batches(), Runtime(torch.device("cpu"), None, channels_last=True, cores=1))
    assert (feed.take()["pair"].name, loaded) == ("a", ["a"])
    feed.copy_ahead()
    assert loaded == ["a", "b"] and feed.peek(1)[0]["pair"].image.is_contiguous()
    image = feed.take()["pair"].image
    assert image.is_contiguous(memory_format=torch.channels_last) and image.unique().tolist() == [1]
    feed.copy_ahead()
    with pytest.raises(OSError, match="unreadable"):
        feed.take()


def test_a_transform_that_the_task_shares_with_its_dataset_stays_on_the_loaders_cpu():
    class Transformed(list):
        def __getitem__(self, index):
            return task.transform(torch.ones(2)).detach()

    task = Regression()
    task.transform, task.train_data = nn.Linear(2, 2), Transformed(range(4))
    expected = task.train_data[0]
    train = {"duration": "1 step", "batch_size": 4, "loader_workers": 1}
    config = config_from({"name": "run", "task": "any:Task", "train": train})
    workload = Workload(task, config, Runtime(torch.device("meta"), None, channels_last=False, cores=1))
    (batch,) = workload.loader.load([workload.plan.micro_batch(workload.plan.step(1), 0)])
    workload.loader.close()
    assert task.transform.weight.is_meta and torch.equal(batch[0], expected)


def test_the_loss_scale_follows_grad_scaler_and_is_stored_as_it_is():
    ours, theirs = LossScale(enabled=True), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(1))])
    theirs.scale(weight)
    for step in range(4100):
        overflowed = step in (3, 4, 2050)
        weight.grad = torch.tensor([torch.inf if overflowed else 0.0])
        theirs.unscale_(optimizer)
        theirs.update()
        ours.update(overflowed=overflowed)
        assert ours.state_dict() == theirs.state_dict()


def test_fp16_gives_the_bits_of_a_plain_loop_with_grad_scaler(make_run):
    def built():
        torch.manual_seed(0)
        return Regression(scale=1e3, samples=1)

    plain, scaler = built(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(plain.model.parameters(), 1e-5)
    for _ in range(20):
        with torch.autocast("cpu", torch.float16):
            loss = plain.loss(plain.train_data[:], "")
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    train = {
        "duration": "20 steps",
        "batch_size": 1,
        "precision": "fp16",
        "optimizer": {"name": "sgd", "lr": 1e-5},
    }
    fit(task := built(), name="run", storage=str(make_run().root), train=train)
    assert 2**16 > scaler.get_scale() > 1
    assert_same_bits(task.model.state_dict(), plain.model.state_dict())


def like_a_t4_on_rank_1():
    runtime._half = lambda *_: torch.float16 if os.environ["RANK"] == "1" else torch.bfloat16


def test_a_start_takes_the_precision_that_all_its_gpus_have(make_run):
    mixed, alike = make_run(steps=12), make_run(steps=12, train={"precision": "fp16"})
    assert fit_on(3, Regression, mixed.spec | {"args": {}}, like_a_t4_on_rank_1) == [0] * 3
    assert fit_on(1, Regression, alike.spec | {"args": {}}) == [0]
    assert (mixed.status().precision, len(mixed.events("precision"))) == ("fp16", 2)
    assert_same_bits(mixed.state(), alike.state())


def test_a_newcomer_takes_the_precision_that_the_run_has(make_run):
    faults = [{"at": "loss", "step": 5, "do": "kill"}]
    run = make_run(held=True, steps=30, resources={"workers": 2}, args={"faults": faults})
    run.append_to_task(
        f"""
        import dataclasses
        from trainer.training.workload import Workload

        def build(job, task, config, runtime, real=Workload.__init__):
            is_newcomer = Path({str(run.notes)!r}, "steps").exists()
            half = torch.float16 if is_newcomer else torch.bfloat16
            real(job, task, config, dataclasses.replace(runtime, half=half))

        Workload.__init__ = build
        """
    )
    run.start()
    run.wait_for(lambda: run.events("precision"), "the newcomer")
    run.wait_for_workers(2)
    run.finish()
    assert run.faults_fired() == 1
    assert_same_bits(run.state(), run.undisturbed(train={"precision": "bf16"}).state())


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (True, False, None)),
        ({"cudnn_benchmark": True, "tf32": True}, (False, True, True)),
        ({"tf32": False}, (True, False, False)),
    ],
)
def test_tf32_and_cudnn_follow_their_keys(monkeypatch, keys, expected):
    cudnn, matmul = SimpleNamespace(benchmark=False, allow_tf32=None), SimpleNamespace(allow_tf32=None)
    monkeypatch.setattr(
        runtime,
        "torch",
        SimpleNamespace(backends=SimpleNamespace(cudnn=cudnn, cuda=SimpleNamespace(matmul=matmul))),
    )
    runtime.choose_gpu_kernels(Train(duration="1 step", batch_size=1, **keys))
    assert (cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32) == expected
    assert matmul.allow_tf32 == cudnn.allow_tf32


def test_timed_kernels_are_refused_beside_bitwise(make_run):
    with pytest.raises(ConfigError, match=r"cudnn_benchmark.*cannot go with `bitwise`"):
        make_run(train={"cudnn_benchmark": True}).fit()
