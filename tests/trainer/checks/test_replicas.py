"""No checkpoint holds state that the workers dispute, or that is not finite."""

import copy

import pytest
import torch

from tests.support.groups import fit_on, train_ailing
from tests.support.runs import assert_same_bits
from tests.support.tasks.ailing import Ailing
from trainer import Task
from trainer.checkpoint.restore import read_state
from trainer.errors import NonFiniteError
from trainer.run.catalog import Catalog

SAVED = {"every": "5 steps"}


def test_a_hook_with_unseeded_noise_is_refused_after_the_first_step(make_run):
    train_ailing(run := make_run(train={"bitwise": False}), 3, "unseeded noise")
    status = run.status()
    assert (status.state, status.error.step, run.checkpoint_steps()) == ("failed", 1, [])
    assert "differ in model/2.weight, and no majority" in status.error.message


def test_a_flipped_bit_in_one_of_two_fails_the_run_and_is_in_no_checkpoint(make_run):
    train_ailing(run := make_run(checkpoint=SAVED), 2, "flipped bit", ["node1"])
    assert run.status().error.finding == "model/2.weight"
    # The bit flips after step 12. The save of step 10 slips to 11 or beyond if that of step 5 is slow.
    assert 5 <= max(run.checkpoint_steps()) < 12


def test_a_difference_of_rounding_is_mended(make_run):
    run = make_run(steps=20, checkpoint={"permanent_every": "4 steps"}, train={"bitwise": False})
    assert train_ailing(run, 2, "last bit", ["node1"]) == []
    assert [(event["step"], event["tensor"]) for event in run.events("mended")] == [(12, "model/2.weight")]
    assert run.status().state == "succeeded"


@pytest.mark.long
def test_under_bitwise_no_difference_is_rounding(make_run):
    (failure,) = train_ailing(make_run(checkpoint={"permanent_every": "4 steps"}), 3, "last bit", ["node1"])
    assert (failure.fault, failure.step) == ("replica", 12) and "node1" in failure.message


def test_a_plain_number_that_differs_gets_a_warning(make_run):
    run = make_run(steps=2)
    assert train_ailing(run, 2, "counts samples") == []
    assert any("different values for task/seen" in event["message"] for event in run.events("task"))


def test_an_infinite_running_variance_fails_the_run_and_keeps_the_last_good_checkpoint(make_run):
    run = make_run(checkpoint={"permanent_every": "5 steps"}, train={"micro_batch_size": 10})
    with pytest.raises(NonFiniteError, match=r"model/norm\.running_var is not finite after step 15"):
        run.fit_task(Ailing, ailment="outlier")
    assert (run.status().state, run.checkpoint_steps()) == ("failed", [5, 10])
    saved = run.state()["model"]
    assert saved["norm.running_var"].isfinite().all() and saved["mask"].eq(-torch.inf).all()


def test_the_statistics_of_a_module_in_a_list_are_kept_alike(make_run):
    run = make_run(steps=2)
    assert train_ailing(run, 2, "helper in a list") == []
    (alone := make_run(steps=2)).fit_task(Ailing, ailment="helper in a list")
    assert_same_bits(run.state(), alone.state())


class WithoutHooks(Ailing):
    after_step = Task.after_step


def test_a_task_that_saves_the_global_generator_only_gets_a_warning(make_run):
    run = make_run(steps=2)
    assert fit_on(2, WithoutHooks, run.spec | {"args": {"ailment": "saves its generator"}}) == [0, 0]
    assert any("different values for task/rng" in event["message"] for event in run.events("task"))


class LateCopy(Ailing):
    state_dict, load_state_dict = Task.state_dict, Task.load_state_dict

    def after_step(self, step):
        self.average = copy.deepcopy(self.model).requires_grad_(False)


def test_a_late_copy_of_the_model_may_have_its_infinite_mask(make_run):
    (run := make_run(steps=2)).fit_task(LateCopy)
    catalog = Catalog(run.folder.storage)
    assert read_state(catalog, catalog.select("last"))["attributes"]["average"]["mask"].eq(-torch.inf).all()
