"""Scores that `evaluate` keeps instead of returning them."""

import dataclasses

import torch
from torch import nn

from tests.trainer.idioms.table import Fitting, idiom

COLLECTED = []


class Classifying(Fitting):
    def guesses(self, batch):
        return self.model(batch[0]).sigmoid(), (batch[1] > 0).long()


@idiom()
class MetricObject(Classifying):
    def build(self):
        from torchmetrics.classification import BinaryAccuracy

        self.metric = BinaryAccuracy()

    def evaluate(self, batch, source):
        self.metric(*self.guesses(batch))
        return {}

    def summarize(self, columns, source):
        scores = self.metric.compute()
        self.metric.reset()
        return scores if isinstance(scores, dict) else {"score": scores}


@idiom()
class MetricCollectionInTheModel(Classifying):
    def build(self):
        from torchmetrics import MeanSquaredError, MetricCollection, classification

        metrics = [classification.BinaryAUROC(), classification.BinaryAveragePrecision(), MeanSquaredError()]
        self.model[1].metrics = MetricCollection(
            [*metrics, classification.BinaryF1Score(), classification.BinaryRecall()]
        )

    def evaluate(self, batch, source):
        self.model[1].metrics.update(*self.guesses(batch))

    def summarize(self, columns, source):
        scores = self.model[1].metrics.compute()
        self.model[1].metrics.reset()
        return scores


@idiom()
class MetricThatCannotBeAddedUp(MetricObject):
    def build(self):
        from torchmetrics import PearsonCorrCoef

        self.metric = PearsonCorrCoef()

    def evaluate(self, batch, source):
        self.metric.update(self.model(batch[0])[:, 0], batch[1][:, 0])
        return self.loss(batch, source)


@idiom()
class MonaiMetric(Fitting):
    def build(self):
        from monai.metrics import MAEMetric

        self.metric = MAEMetric()

    def evaluate(self, batch, source):
        self.metric(self.model(batch[0]), batch[1])
        return self.loss(batch, source)

    def summarize(self, columns, source):
        error = self.metric.aggregate()
        self.metric.reset()
        return {"error": error}


@idiom()
class ListOfPredictions(Fitting):
    def build(self):
        self.outputs, self.largest = [], torch.zeros(())

    def evaluate(self, batch, source):
        self.outputs.append(self.model(batch[0]))
        self.largest.copy_(self.largest.max(self.outputs[-1].abs().max()))
        return self.loss(batch, source)

    def summarize(self, columns, source):
        scores = {"median": self.pop_outputs().median(), "largest": self.largest.item()}
        self.largest.zero_()
        return scores

    def pop_outputs(self):
        outputs, self.outputs = torch.cat(self.outputs), []
        return outputs


@dataclasses.dataclass(slots=True)
class Meter:
    total: float = 0


@idiom()
class MeterAndGlobal(Fitting):
    def build(self):
        self.meters = {"error": Meter()}

    def evaluate(self, batch, source):
        COLLECTED.extend(batch[1].flatten().tolist())
        self.meters["error"].total += nn.functional.l1_loss(self.model(batch[0]), batch[1], reduction="sum")
        return self.loss(batch, source)

    def summarize(self, columns, source):
        scores = {"error": self.meters["error"].total / len(COLLECTED), "samples": len(COLLECTED)}
        self.meters["error"].total = 0
        COLLECTED.clear()
        return scores
