"""What a spec's settings do, on one worker."""

import json
import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.support.groups import fit_on
from tests.support.runs import assert_same_bits
from tests.support.tasks.probe import Probe
from tests.support.tasks.small import Regression, Scripted, Tokens
from trainer import Source
from trainer.errors import ConfigError, NonFiniteError


@pytest.mark.parametrize(
    ("name", "precision"),
    [("sgd", "fp16"), ("adam", "fp32"), ("adamw", "bf16"), ("adamw", "fp16"), ("adamax", "fp32")],
)
def test_every_optimizer_and_precision_learns_and_resumes_to_the_same_bits(make_run, name, precision):
    optimizer = {"name": name, "lr": 0.02} | ({"momentum": 0.9, "nesterov": True} if name == "sgd" else {})
    settings = {"precision": precision, "channels_last": True, "bitwise": False, "optimizer": optimizer}
    settings["schedule"] = {"name": "constant"}
    whole = make_run(steps=24, train=settings, validation={"at_start": True})
    whole.fit_task(Regression)
    parts = make_run(steps=9, train=settings)
    parts.fit_task(Regression)
    parts.change(train={"duration": "24 steps"})
    parts.fit_task(Regression)

    assert_same_bits(parts.state(), whole.state())
    first, last = (row["scores"]["loss"] for row in whole.history("validation"))
    assert last < 0.7 * first


def test_an_fp16_overflow_skips_the_update_on_every_worker_and_the_scale_is_saved(make_run):
    settings = {"precision": "fp16", "schedule": {"name": "constant"}}
    whole, parts = (make_run(steps=steps, train=settings, logging={"every": "1 step"}) for steps in (20, 3))
    whole.fit_task(Regression, scale=1e3)
    parts.fit_task(Regression, scale=1e3)
    parts.change(train={"duration": "20 steps"})
    assert fit_on(6, Regression, parts.spec | {"args": {"scale": 1e3}}) == [0] * 6

    rows = whole.history()
    assert 3 < rows[-1]["skipped_updates"] < 20
    assert rows[-1]["loss_scale"] == 65536 / 2 ** rows[-1]["skipped_updates"]
    assert [row["loss_scale"] for row in parts.history()] == [row["loss_scale"] for row in rows]
    assert_same_bits(parts.state(), whole.state())


def test_fp16_gradients_that_no_scale_makes_finite_fail_the_run(make_run):
    class RootOfZero(Regression):
        def loss(self, batch, source):
            return (0 * super().loss(batch, source)).sqrt()

    with pytest.raises(NonFiniteError, match="gradient norm became nan"):
        make_run(steps=40, train={"precision": "fp16"}).fit_task(RootOfZero)


@pytest.mark.long
def test_a_compiled_loss_gives_the_same_result_within_rounding(make_run):
    runs = [make_run(steps=4, train={"bitwise": False, "compile": flag}) for flag in (False, True)]
    for run in runs:
        assert fit_on(1, Regression, run.spec | {"args": {"samples": 40}}) == [0]
    torch.testing.assert_close(runs[0].state(), runs[1].state(), rtol=1e-3, atol=1e-5)


def test_intervals_count_in_steps_epochs_or_samples_and_fall_mid_epoch(make_run):
    run = make_run(
        train={"duration": "100 samples"},
        validation={"every": "0.5 epochs", "at_start": True},
        logging={"every": "25 samples"},
        checkpoint={"every": "3 steps", "permanent_every": "1 epoch", "keep": 1},
    )
    run.fit_task(Regression)

    # An epoch of 32 samples is four steps: three of 10 and one of 2.
    assert [row["step"] for row in run.history("validation")] == [0, 2, 4, 6, 8, 10, 12, 13]
    assert [(row["step"], row["samples"]) for row in run.history()] == [(3, 30), (6, 52), (10, 84), (13, 106)]
    assert run.checkpoint_steps() == [4, 8, 12, 13]


def test_each_tracked_score_keeps_its_strictly_best_checkpoint_and_nan_never_wins(make_run):
    best = [{"metric": "score", "mode": "max"}, {"metric": "loss", "mode": "min"}]
    run = make_run(steps=7, validation={"every": "1 step", "best": best}, checkpoint={"keep": 1})
    run.fit_task(Scripted, scores=[0, "nan", 0.2, 0.9, 0.9, "nan", 0.1, 0.3])

    lowest = min(run.history("validation"), key=lambda row: row["scores"]["loss"])["step"]
    assert {name: best.step for name, best in run.status().best.items()} == {"score": 3, "loss": lowest}
    assert run.checkpoint_steps() == sorted({3, lowest, 7})
    assert (run.state("best")["step"], run.state("best:loss")["step"]) == (3, lowest)
    assert json.loads(run.folder.storage.read("summary.json"))["best"]["score"] == {"value": 0.9, "step": 3}


@pytest.mark.parametrize(("earliest", "stops_at"), [(None, 5), ("7 steps", 7)])
def test_early_stopping_survives_a_resume_and_a_stopped_run_stays_stopped(make_run, earliest, stops_at):
    scores = [0, 1, 2] + [1] * 40
    early_stop = {"patience": 3, "min_duration": earliest}
    validation = {"every": "1 step", "best": [{"metric": "score", "mode": "max"}], "early_stop": early_stop}
    run = make_run(steps=4, validation=validation)
    assert not run.fit_task(Scripted, scores=scores).progress.stopped_early
    for duration in ("20 steps", "9 epochs"):
        run.change(train={"duration": duration})
        progress = run.fit_task(Scripted, scores=scores).progress
        assert (progress.step, progress.stopped_early) == (stops_at, True)


@pytest.mark.parametrize(("place", "step", "last_good"), [("loss", 13, 12), ("evaluate", 15, 15)])
def test_a_non_finite_loss_stops_every_worker_and_keeps_the_last_good_checkpoint(
    make_run, place, step, last_good
):
    run = make_run(
        args={
            "faults": [{"at": place, "step": step, "do": "nan", "times": 99 if place == "evaluate" else 1}]
        },
        validation={"every": "5 steps"},
        checkpoint={"permanent_every": "5 steps"},
    )
    assert fit_on(3, Probe, run.spec) == [1, 1, 1]

    status = run.status()
    assert run.faults_fired()
    assert (status.state, status.error.kind, status.error.step) == ("failed", "fatal", step)
    assert run.checkpoint_steps()[-1] == last_good
    assert all(tensor.isfinite().all() for tensor in run.state()["model"].values())


def test_a_non_finite_gradient_never_reaches_the_weights(make_run):
    class Steep(Regression):
        def loss(self, batch, source):
            return (0 * self.model(batch[0])).abs().sqrt().mean()

    with pytest.raises(NonFiniteError, match="gradient norm"):
        make_run().fit_task(Steep)


def test_named_sets_report_apart_and_a_cap_spreads_over_the_set(make_run):
    class Named(Regression):
        def __init__(self):
            super().__init__()
            self.val_data = {"a": TensorDataset(torch.arange(100.0)), "b": Source(range(3), collate=list)}

        def evaluate(self, batch, source):
            assert not self.model.training and not torch.is_grad_enabled()
            return {"value": batch[0] if source == "a" else batch}

        def preview(self, batch, source):
            return {"first.txt": f"of {source}"}

    run = make_run(steps=2, validation={"max_samples": 4})
    assert run.fit_task(Named).progress.validation == {"a/value": (0 + 25 + 50 + 75) / 4, "b/value": 1.0}
    assert run.folder.storage.read("previews/step-000000002/b/first.txt") == b"of b"


def test_a_tasks_own_optimizer_follows_the_schedule_and_resumes(make_run):
    class Own(Regression):
        def make_optimizer(self):
            groups = [
                {"params": self.model[0].parameters(), "lr": 0.1},
                {"params": self.model[3].parameters()},
            ]
            return torch.optim.RMSprop(groups, lr=0.01, momentum=0.5)

    settings = {"schedule": {"name": "constant", "warmup": "10 steps"}}
    whole, parts = make_run(steps=20, train=settings), make_run(steps=11, train=settings)
    whole.fit_task(Own)
    parts.fit_task(Own)
    parts.change(train={"duration": "20 steps"})
    parts.fit_task(Own)

    assert whole.history()[0]["lr"] == {"0": 0.05, "1": 0.005}
    assert_same_bits(parts.state(), whole.state())


def test_window_means_weigh_by_count_and_moving_averages_are_logged(make_run):
    each, windows = (
        make_run(steps=4, train={"batch_size": 8}, logging={"every": f"{n} steps"}) for n in (1, 4)
    )
    each.fit_task(Tokens)
    windows.fit_task(Tokens)

    task = Tokens()
    counts = [float(task.count(task.train_data.dataset[8 * i : 8 * i + 8], "")) for i in range(4)]
    total = sum(
        count * row["terms"].get("loss", 0) for count, row in zip(counts, each.history(), strict=True)
    )
    (row,) = windows.history()
    assert row["terms"]["loss"] == pytest.approx(total / sum(counts))
    assert math.isfinite(row["moving_averages"]["loss"]) and row["grad_norm"] > 0


def test_a_parameter_that_would_silently_never_be_trained_is_refused(make_run):
    class Outside(Regression):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(1, 1)

        def loss(self, batch, source):
            return self.head(self.model(batch[0])).mean()

    class Thawing(Regression):
        def __init__(self):
            super().__init__()
            self.model[0].requires_grad_(False)

        def loss(self, batch, source):
            self.model[0].requires_grad_(True)
            return super().loss(batch, source)

    for task, name in ((Outside, "head.weight"), (Thawing, "model.0.weight")):
        with pytest.raises(ConfigError, match=f"self.{name} gets a gradient, but would never be trained"):
            make_run().fit_task(task)


def test_an_optimizer_of_some_parameters_clips_by_those_and_takes_new_settings_on_a_resume(make_run):
    class Head(Regression):
        def __init__(self, decay=0.0, kind="SGD"):
            super().__init__()
            self.build = lambda: getattr(torch.optim, kind)(
                self.model[3].parameters(), 0.1, weight_decay=decay
            )

        def make_optimizer(self):
            return self.build()

    full, half = (make_run(steps=5, train={"precision": name}) for name in ("fp32", "fp16"))
    full.fit_task(Head)
    half.fit_task(Head)
    assert half.history()[0]["grad_norm"] == pytest.approx(full.history()[0]["grad_norm"], rel=0.2)

    before = full.state()["model"]["3.weight"].norm()
    full.change(train={"duration": "30 steps"})
    with pytest.raises(ConfigError, match="the optimizer was SGD and is now Adam"):
        full.fit_task(Head, kind="Adam")
    full.fit_task(Head, decay=5.0)
    assert full.state()["model"]["3.weight"].norm() < 0.2 * before


def test_a_frozen_layer_that_the_task_put_in_eval_mode_stays_so(make_run):
    task = Regression()
    task.model.insert(1, nn.BatchNorm2d(4).requires_grad_(False))
    task.model.eval()
    make_run(steps=3).fit_task(task)
    assert [layer.training for layer in task.model] == [True, False, True, True, True]


def test_drop_last_spares_batch_norm_a_last_step_of_one_sample(make_run):
    def normed():
        task = Regression(samples=21)
        task.model.insert(3, nn.BatchNorm1d(16))
        return task

    run = make_run(train={"duration": "2 epochs"})
    with pytest.raises(ConfigError, match=r"leave one sample alone.*train\.drop_last"):
        run.fit_task(normed())
    assert run.history() == []
    run.change(train={"drop_last": True})
    progress = run.fit_task(normed()).progress
    assert (progress.step, progress.samples) == (4, 40)


def test_a_mistake_that_only_the_last_validation_shows_costs_no_training(make_run):
    run = make_run(validation={"best": [{"metric": "acuracy", "mode": "max"}]})
    with pytest.raises(ConfigError, match="tracks 'acuracy', but validation gives: loss"):
        run.fit_task(Regression)
    assert run.checkpoint_steps() == [30]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": None}, "must set self.model"),
        ({"model": nn.SyncBatchNorm(2)}, "SyncBatchNorm would tie"),
        ({"model": nn.LazyLinear(2)}, "lazy layers"),
        ({"model": nn.Identity()}, "no parameter to train"),
        ({"train_data": Stream()}, "An iterable dataset"),
        ({"train_data": DataLoader([1])}, "is a DataLoader"),
        ({"train_data": {"a": []}}, r"train_data\['a'\] is empty"),
        ({"train_data": None}, "must set self.train_data"),
        ({"loss": lambda batch, source: torch.zeros(3)}, r"'loss' has shape \[3\]"),
        ({"loss": lambda batch, source: {"total": torch.zeros(())}}, 'under "loss"'),
        ({"state_dict": lambda: {"it": object()}}, "'task/it' is a object"),
        ({"evaluate": lambda batch, source: (torch.ones(()), torch.ones(()))}, "not a tuple"),
        ({"summarize": lambda columns, source: 1.0}, "must return a dict of scores, not a float"),
        ({"make_optimizer": lambda: torch.optim.SGD([nn.Parameter(torch.ones(1))])}, "outside self.model"),
    ],
)
def test_a_task_that_cannot_keep_the_promises_is_refused_with_the_reason(make_run, change, message):
    task = Regression()
    vars(task).update(change)
    with pytest.raises(ConfigError, match=message):
        make_run(steps=2).fit_task(task)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": {"seed": 1}}, "train.seed was 0 and is now 1"),
        ({"train": {"batch_size": 12}}, "train.batch_size was 10 and is now 12"),
        ({"train": {"micro_batch_size": 5}}, "train.micro_batch_size was 2 and is now 5"),
        ({"args": {"samples": 51}}, r"the length of train_data\['first'\] was 50 and is now 51"),
        ({"args": {"hidden": 9}}, r"embed.weight was \[8, 6\] and is now \[9, 6\]"),
    ],
)
def test_a_change_that_would_alter_the_run_is_refused_by_name_and_nothing_is_lost(make_run, change, message):
    run = make_run(steps=4)
    run.fit()
    original, saved = run.spec, run.state()
    run.change(train={"duration": "8 steps"})
    run.change(**change)
    with pytest.raises(ConfigError, match=message):
        run.fit()

    assert_same_bits(run.state(), saved)
    run.change(**original | {"args": original["args"] | {"samples": 50, "hidden": 8}})
    run.change(train={"duration": "8 steps", "seed": 0})
    assert run.fit().progress.step == 8


def test_the_default_micro_batch_is_fixed_at_the_first_submit(make_run):
    run = make_run(steps=3, train={"micro_batch_size": None}, resources={"nodes": "1-4"})
    run.fit()
    run.change(train={"duration": "5 steps"}, resources={"nodes": 1})
    run.fit()
    assert run.folder.latest_submission().config.train.micro_batch_size == 3
