"""Weights that never change are stored once for a run."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.support.runs import assert_same_bits, wait_until
from tests.support.tasks.probe import Probe
from trainer.run.catalog import Catalog
from trainer.tensors.frozen import signature

CONSTANT = {"schedule": "constant"}


def shared_files(run):
    return sorted(Path(run.folder.url, "checkpoints", "frozen").glob("*"))


def written(run):
    """Whole MiB, by step."""
    return {event["step"]: event["written"] // 2**20 for event in run.events("checkpoint")}


def test_they_are_written_once_and_outlive_retention_and_a_resume(make_run):
    saves = {"permanent_every": "2 steps"}
    run = make_run(steps=4, train=CONSTANT, args={"ballast": 2}, checkpoint=saves)
    run.fit()
    (stored,) = shared_files(run)
    for steps in (5, 7, 9):
        run.change(train={"duration": f"{steps} steps"}, checkpoint={"permanent_every": None, "keep": 1})
        run.fit()

    assert (shared_files(run), written(run)) == ([stored], {2: 2, 4: 0, 5: 0, 7: 0, 9: 0})
    assert run.checkpoint_steps() == [2, 4, 9]
    run.assert_ended_as_if_undisturbed()
    built = make_run(steps=2, args={"ballast": 2})
    built.fit()
    assert_same_bits(run.state("2")["model"]["ballast.1"], built.state()["model"]["ballast.1"])


class Patterned(Probe):
    """Its frozen weights take little room in git."""

    def __init__(self):
        super().__init__(ballast=1)
        self.model.ballast[0].copy_(torch.arange(2**18) % 7)


def test_a_stored_run_of_format_2_opens_whole_and_resumes(make_run):
    """The fixture may never be regenerated. It also pins how a signature is computed."""
    run, calm = (make_run(steps=10, train=CONSTANT) for _ in range(2))
    shutil.copytree(Path(__file__).parent / "format-2", run.folder.url)
    assert (run.status().state, run.checkpoint_steps()) == ("succeeded", [3, 6])
    assert run.state("3")["model"]["ballast.0"][:9].tolist() == [0, 1, 2, 3, 4, 5, 6, 0, 1]
    for one in (run, calm):
        one.fit_task(Patterned)

    assert [event["step"] for event in run.events("restored")] == [6]
    assert (written(run)[10], len(shared_files(run))) == (0, 1)
    # Within rounding, since it was trained on other hardware.
    torch.testing.assert_close(run.state(), calm.state(), rtol=1e-3, atol=1e-4)


class Reordering(Probe):
    def after_step(self, step):
        super().after_step(step)
        if step == 3:
            self.model.ballast[0].data[:2] = self.model.ballast[0].data[:2].flip(0)


def test_those_that_a_hook_changes_are_saved_like_any_others_from_then_on(make_run):
    run = make_run(steps=6, checkpoint={"permanent_every": "2 steps"})
    run.fit_task(Reordering, ballast=2)
    before, after, last = (run.state(step)["model"]["ballast.0"] for step in "246")
    assert before[:2].tolist() == after[:2].flip(0).tolist() != after[:2].tolist() and after.equal(last)
    assert (written(run), len(shared_files(run))) == ({2: 2, 4: 2, 6: 2}, 1)


def shorten(path):
    path.write_bytes(b"short")


def overwrite(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("damage", [Path.unlink, shorten, overwrite])
def test_a_live_run_stores_them_again_if_they_are_lost(make_run, damage):
    run = make_run(steps=4, args={"ballast": 2}, checkpoint={"every": "2 steps"})

    class Losing(Probe):
        def after_step(self, step):
            super().after_step(step)
            if step == 4:
                wait_until(lambda: run.events("checkpoint"), "the first save")
                damage(*shared_files(run))

    run.fit_task(Losing, ballast=2)
    run.assert_ended_as_if_undisturbed()
    assert run.events("checkpoint-lost")


def test_a_signature_sees_any_two_values_trade_places_and_not_the_layout():
    generator = torch.Generator().manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16, torch.uint8):
        tensor = (255 * torch.rand(301, 307, generator=generator)).to(dtype)
        known = signature({"w": tensor})
        unaligned = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)
        assert known == signature({"w": tensor.t().contiguous().t()}) == signature({"w": unaligned})
        for places in torch.randint(tensor.numel(), (50, 2), generator=generator):
            swapped = tensor.clone()
            swapped.view(-1)[places] = tensor.view(-1)[places.flip(0)]
            assert (signature({"w": swapped}) == known) == swapped.equal(tensor)


@pytest.mark.services
def test_a_fork_has_its_own_copy(make_run):
    run = make_run(steps=6, args={"ballast": 2}, checkpoint={"permanent_every": "3 steps"})
    run.submit()
    run.launcher("fork", "--name", "child", "--checkpoint", 3)
    expected = run.state()
    shutil.rmtree(run.folder.url)
    run.change(name="child")
    assert_same_bits(run.state(), expected)
    assert (len(shared_files(run)), written(run)) == (1, {6: 0})
    assert len(Catalog(run.folder.storage).newest().frozen) == 1
