"""A conditional diffusion model. The spec's `train.ema` averages its weights."""

import math

import torch
from digit_drawing import DigitDrawing
from torch import nn
from torch.nn.functional import mse_loss, one_hot

SAMPLING_STEPS = 50


class Diffusion(DigitDrawing):
    """At the angle a, a digit x with noise e is x·cos a + e·sin a. The model predicts its derivative."""

    def __init__(self, width: int = 256):
        super().__init__()
        hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.SiLU())]
        self.model = nn.Sequential(nn.Linear(64 + 10 + 8, width), nn.SiLU(), *hidden, nn.Linear(width, 64))

    def velocity(self, noisy, labels, angle):
        waves = (angle * torch.arange(1, 9, device=self.device)).cos()
        return self.model(torch.cat([noisy, one_hot(labels, 10), waves], 1))

    def loss(self, batch, source):
        clean, labels = batch
        noise, angle = torch.randn_like(clean), math.pi / 2 * torch.rand(len(clean), 1, device=self.device)
        noisy = clean * angle.cos() + noise * angle.sin()
        return mse_loss(self.velocity(noisy, labels, angle), noise * angle.cos() - clean * angle.sin())

    def draw(self, labels):
        pixels, turn = torch.randn(len(labels), 64, device=self.device), math.pi / 2 / SAMPLING_STEPS
        for step in range(SAMPLING_STEPS, 0, -1):
            angle = torch.full((len(labels), 1), step * turn, device=self.device)
            pixels = pixels * math.cos(turn) - self.velocity(pixels, labels, angle) * math.sin(turn)
        return pixels
