"""A routine save of a large state, which is copied while the next step computes."""

import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.support.groups import fit_on
from tests.support.runs import PATIENCE, assert_same_bits, wait_until
from trainer import Task
from trainer.checkpoint.snapshot import HostMemory
from trainer.copying.background_save import BackgroundSave
from trainer.errors import NonFiniteError
from trainer.run.catalog import Catalog

ROUTINE = {"every": "3 steps", "keep": 99}


class Wide(Task):
    def __init__(self, ailment=None, folder=None):
        self.folder = folder and Path(folder)
        self.model = nn.Sequential(nn.Linear(4, 2**17), nn.BatchNorm1d(2**17))
        self.model.spare = nn.Parameter(torch.zeros(2**18))
        self.train_data, self.ailment = TensorDataset(torch.randn(40, 4)), ailment

    def loss(self, batch, source):
        return self.model(batch[0]).tanh().mean()

    def after_step(self, step):
        if step == 4 and self.folder:  # Or a later save could replace its upload.
            wait_until(lambda: list(self.folder.glob("checkpoints/*/manifest.json")), "the save of step 3")
        if step == 3 and self.ailment == "infinite":
            self.model.spare.data[0] = torch.inf
        if step == 6 and self.ailment == "flipped bit" and torch.distributed.get_rank():
            self.model.spare.data[0] = 1


@pytest.fixture
def outcomes(monkeypatch):
    """Of each background save. The copy of step 3 is made only after the forward pass of step 4."""
    found, passes = [], threading.Event()

    def commit(save, real=BackgroundSave.commit):
        found.append(real(save))
        return found[-1]

    def fill(memory, *arguments, real=HostMemory.fill):
        if threading.current_thread() is not threading.main_thread():
            assert passes.wait(PATIENCE)
        real(memory, *arguments)

    def loss(task, *arguments, real=Wide.loss):
        if task.ailment == "writes":
            task.model.spare.data += 1
        result = real(task, *arguments)
        if task.context.step == 4:
            passes.set()
        return result

    monkeypatch.setattr(BackgroundSave, "commit", commit)
    monkeypatch.setattr(HostMemory, "fill", fill)
    monkeypatch.setattr(Wide, "loss", loss)
    return found


@pytest.mark.parametrize("ailment", [None, "writes"])
def test_it_holds_the_state_of_its_own_step_even_if_the_next_writes_to_weights(make_run, outcomes, ailment):
    batches = {"batch_size": 2}
    run = make_run(steps=5, train=batches, checkpoint=ROUTINE)
    run.fit_task(Wide, ailment=ailment, folder=None if ailment else run.folder.url)
    waited = make_run(steps=5, train=batches, checkpoint={"permanent_every": "1 step"})
    waited.fit_task(Wide, ailment=ailment)

    assert outcomes == [ailment is None] and (3 in run.checkpoint_steps()) == (ailment is None)
    for step in run.checkpoint_steps():
        assert_same_bits(run.state(str(step)), waited.state(str(step)))


def test_a_state_that_is_not_finite_is_not_saved(make_run):
    run = make_run(steps=9, train={"batch_size": 2}, checkpoint=ROUTINE)
    with pytest.raises(NonFiniteError, match="model/spare is not finite"):
        run.fit_task(Wide, ailment="infinite")
    assert not Catalog(run.folder.storage).committed()


@pytest.mark.services
def test_a_state_that_the_workers_dispute_is_not_saved(make_run):
    run = make_run(steps=9, train={"batch_size": 4}, checkpoint=ROUTINE)
    assert fit_on(2, Wide, run.spec | {"args": {"ailment": "flipped bit", "folder": run.folder.url}}) == [
        1,
        1,
    ]
    assert (run.status().error.finding, run.checkpoint_steps()) == ("model/spare", [3])
