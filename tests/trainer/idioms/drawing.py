"""Data with random generators of its own."""

import functools
import os
import random
from pathlib import Path

import numpy as np
import torch

from tests.trainer.idioms.table import Fitting, idiom, rows
from trainer import Source

HIDDEN = random.Random()


class Noisy:
    def __init__(self, transform):
        self.rows, self.transform = rows(64), transform

    def __len__(self):
        return 64

    def __getitem__(self, index):
        inputs, target = self.rows[index]
        noise = float(self.transform())
        return inputs + noise, target, index, noise


class Recording(Fitting):
    def loss(self, batch, source):
        if self.model.training and len(batch[0]) < 16:
            torch.save(batch, Path(os.environ["IDIOM_NOTES"], f"{self.context.step}-{batch[2][0]:02d}.pt"))
        return super().loss(batch, source)


@idiom(draws=True, train={"loader_workers": 2})
class MonaiAugmentation(Recording):
    def build(self):
        from monai.transforms import Compose, RandShiftIntensity

        shift, alone = Compose([RandShiftIntensity(1.0, prob=1.0)]), RandShiftIntensity(0.1, prob=1.0)
        self.train_data = Source(Noisy(lambda: alone(shift(torch.zeros(1, 1)))), shuffle=False)


@idiom(draws=True)
class OwnGenerators(Recording):
    def build(self):
        from_torch = functools.partial(torch.rand, (), generator=torch.Generator())
        draws = [
            np.random.default_rng().random,
            np.random.RandomState(1).rand,
            random.Random(2).random,
            from_torch,
        ]
        image, mask = np.random.default_rng(3), np.random.default_rng(3)

        def transform():
            assert image.random() == mask.random()
            return sum(draw() for draw in draws) / 4

        self.train_data = Source(torch.utils.data.Subset(Noisy(transform), range(64)), shuffle=False)


@idiom(draws=True)
class GeneratorBehindTheHook(Recording):
    def build(self):
        self.train_data = Source(Noisy(lambda: HIDDEN.random()), shuffle=False, reseed=HIDDEN.seed)
