"""State that a validation keeps, where a plain loop is no measure."""

import pytest
import torch
from torch import nn

from tests.support.groups import fit_on
from tests.trainer.idioms import scoring
from tests.trainer.idioms.table import Fitting, rows
from trainer import offline
from trainer.run.catalog import Catalog
from trainer.standalone.borrowing import process_left_as_it_was


@pytest.mark.parametrize(("task", "alone"), [(scoring.MetricObject, 0), (scoring.ListOfPredictions, 1)])
def test_workers_share_a_metric_objects_work_and_say_when_they_cannot(make_run, task, alone):
    run = make_run(steps=2)
    assert fit_on(2, task, run.spec | {"args": {}}) == [0, 0]
    assert len(run.events("scored-alone")) == alone


class NeverClears(Fitting):
    def build(self):
        self.seen = []

    def evaluate(self, batch, source):
        self.seen += batch[1].tolist()
        return {}

    def summarize(self, columns, source):
        return {"samples": len(self.seen)}


def test_what_a_validation_left_does_not_reach_the_next(make_run):
    run = make_run(steps=3, validation={"every": "1 step"})
    run.fit_task(NeverClears)
    assert [row["scores"]["samples"] for row in run.history("validation")] == [23] * 3


class NearestNeighbour(Fitting):
    def build(self):
        self.val_data, self.bank = {"gallery": rows(30, seed=7), "queries": rows(23, seed=6)}, []

    def evaluate(self, batch, source):
        if source == "gallery":
            self.bank.append(batch[0])
            return self.loss(batch, source)
        return {"distance": torch.cdist(batch[0], torch.cat(self.bank)).amin(1)}

    def after_validation(self, scores):
        self.bank.clear()


class TunedThreshold(NearestNeighbour):
    threshold = 0.0

    def evaluate(self, batch, source):
        return {"distance": (batch[1] - self.threshold).abs()[:, 0]}

    def summarize(self, columns, source):
        self.threshold = float(columns["distance"].max())
        return super().summarize(columns, source)


GALLERY, QUERIES = rows(30, seed=7).tensors, rows(23, seed=6).tensors


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (NearestNeighbour, torch.cdist(QUERIES[0], GALLERY[0]).amin(1).mean()),
        (TunedThreshold, (QUERIES[1] - GALLERY[1].abs().max()).abs().mean()),
    ],
    ids=["from-evaluate", "from-summarize"],
)
def test_a_later_set_sees_all_that_an_earlier_one_left(make_run, task, expected):
    run = make_run(steps=2)
    assert fit_on(3, task, run.spec | {"args": {}}) == [0] * 3
    assert run.status().validation["queries/distance"] == pytest.approx(expected.item())


class TrainingMetric(Fitting):
    def build(self):
        from torchmetrics import SumMetric

        self.samples = SumMetric()

    def loss(self, batch, source):
        self.samples.update(len(batch[0]) * self.model.training)
        return super().loss(batch, source)

    def summarize(self, columns, source):
        samples = self.samples.compute()
        self.samples.reset()
        return {"samples": samples}


def test_a_metric_that_the_loss_updates_covers_all_workers_and_comes_with_a_warning(make_run):
    run = make_run(steps=5, validation={"every": "3 steps"})
    assert fit_on(2, TrainingMetric, run.spec | {"args": {}}) == [0, 0]
    assert [row["scores"]["samples"] for row in run.history("validation")] == [30, 20]
    assert any("SumMetric is updated outside evaluate()" in event["message"] for event in run.events("task"))


class Wrapping(Fitting):
    def build(self):
        self.process = nn.Sequential(self.model)


def test_a_stored_average_is_scored_again_although_an_attribute_holds_the_model(make_run):
    run = make_run(steps=8, train={"ema": 0.9})
    scores, catalog = run.fit_task(Wrapping).progress.validation, Catalog(run.folder.storage)
    with process_left_as_it_was():
        assert (
            offline.evaluate(run.folder.latest_submission().config, catalog, catalog.select("last")) == scores
        )
