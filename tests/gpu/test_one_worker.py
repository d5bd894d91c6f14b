"""What only a device can show of one worker."""

import subprocess
import warnings
from pathlib import Path

import pytest
import torch

from tests.gpu.device import ON_GPU, RESOURCES, assert_is_the_device
from tests.support.groups import fit_on
from tests.support.runs import LAUNCH, assert_same_bits, merged
from tests.support.tasks.small import Tokens, plain_pytorch
from tests.trainer.copying.test_handover import LARGE
from tests.trainer.idioms.plain_loop import train_plainly
from tests.trainer.idioms.test_idioms import IDIOMS, assert_like_the_plain_loop, spec_of
from trainer.tensors import shards

needs_cuda = pytest.mark.skipif(not ON_GPU, reason="has no counterpart on a CPU")


class Watched(Tokens):
    """Notes how often torch made the host wait for the device, from the end of each step to the next."""

    def __init__(self, notes):
        super().__init__()
        self.path, self.waits = Path(notes, "waits"), warnings.catch_warnings(record=True)
        self.caught = self.waits.__enter__()
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")

    def after_step(self, step):
        with self.path.open("a") as file:
            file.write(f"{sum('synchronizing' in str(warning.message) for warning in self.caught)}\n")
        self.caught.clear()


def test_it_matches_a_plain_loop_on_a_cpu(make_run):
    train = {"duration": "3 epochs", "batch_size": 8, "bitwise": False, "precision": "fp32", "tf32": False}
    run = make_run(train=train | {"optimizer": {"lr": 0.05, "weight_decay": 0.1}}, resources={"gpus": "auto"})
    assert fit_on(1, Tokens, run.spec | {"args": {}} | ({} if ON_GPU else {"resources": RESOURCES})) == [0]
    assert_is_the_device(run.status().device)
    torch.testing.assert_close(
        run.state()["model"], dict(plain_pytorch(12)[0].state_dict()), rtol=1e-3, atol=1e-4
    )


def test_a_killed_worker_resumes_to_the_same_bits(make_run):
    """The state is large enough for its routine saves to be copied beside a step."""
    settings = {
        "train": {"precision": "fp16", "loader_workers": 2},
        "checkpoint": {"every": "5 steps"},
    }
    calm, run = (
        make_run(resources=RESOURCES, args=LARGE | {"faults": faults}, **settings)
        for faults in ([], [{"at": "loss", "step": 17, "do": "kill"}])
    )
    calm.submit()
    run.submit()
    assert (run.faults_fired(), len(run.events("restored"))) == (1, 1)
    assert_same_bits(run.state(), calm.state())


def test_the_doctor_finds_nothing_wrong():
    done = subprocess.run([*LAUNCH, "doctor"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not ON_GPU or "ran a kernel" in done.stdout


@needs_cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_waits_for_the_device_once(make_run, precision):
    run = make_run(steps=10, train={"bitwise": False, "precision": precision}, resources=RESOURCES)
    assert fit_on(1, Watched, run.spec | {"args": {"notes": str(run.notes)}}) == [0]
    # The first two also agree on the terms' names and count the FLOPs.
    assert run.noted("waits")[2:] == ["1"] * 8


@needs_cuda
def test_a_snapshot_is_pinned_without_torchs_rounding():
    weights = torch.rand(2**22 + 1, device="cuda")
    piece = shards.split({"weights": weights})[1]
    before = torch.cuda.host_memory_stats()
    buffer = piece.copy_into(piece.allocate(pinned=True))
    torch.cuda.synchronize()
    assert buffer.is_pinned() and torch.cuda.host_memory_stats() == before
    assert torch.equal(buffer[len(piece.header) :].view(torch.float32), weights.cpu())


@pytest.mark.parametrize("name", ["Gan", "JointLossInPhases"])
def test_phases_an_average_and_a_joint_loss_match_a_plain_loop_on_a_cpu(tmp_path, name):
    idiom = IDIOMS[name]
    spec = merged(
        spec_of(idiom, tmp_path, "run", bitwise=False), {"train": {"precision": "fp32", "tf32": False}}
    )
    assert fit_on(1, idiom.task, spec | {"resources": RESOURCES}) == [0]
    plain = train_plainly(task := idiom.task(), idiom)
    assert_like_the_plain_loop(tmp_path / "run", task, plain, tolerance=1e-3)
