"""A conditional GAN. Each step has two phases: the critic learns, and then the generator."""

import torch
from digit_drawing import DigitDrawing
from torch import nn
from torch.nn.functional import one_hot, softplus

NOISE = 32


def network(inputs: int, outputs: int) -> nn.Sequential:
    layers = [nn.Linear(inputs + 10, 256), nn.LeakyReLU(0.2), nn.Linear(256, 256), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Linear(256, outputs))


class Gan(DigitDrawing):
    def __init__(self):
        super().__init__()
        self.model = nn.ModuleDict({"critic": network(64, 1), "generator": network(NOISE, 64)})

    def make_optimizer(self):
        return {
            name: torch.optim.Adam(part.parameters(), 1e-3, (0.5, 0.99)) for name, part in self.model.items()
        }

    def draw(self, labels):
        noise = torch.randn(len(labels), NOISE, device=self.device)
        return self.model["generator"](torch.cat([noise, one_hot(labels, 10)], 1)).tanh()

    def realness(self, pixels, labels):
        # The noise hides that real pixels have only 17 levels.
        return self.model["critic"](
            torch.cat([pixels + 0.2 * torch.randn_like(pixels), one_hot(labels, 10)], 1)
        )

    def loss(self, batch, source):
        real, labels = batch
        if self.context.phase == "generator":
            return softplus(-self.realness(self.draw(labels), labels)).mean()
        fake = self.draw(labels).detach()
        return (softplus(self.realness(fake, labels)) + softplus(-self.realness(real, labels))).mean()
