"""What the GAN and the diffusion model share: the digits, and how drawn ones are judged."""

import torch
from sklearn.datasets import load_digits
from sklearn.svm import SVC
from torch.utils.data import TensorDataset

from trainer import Task


def digits() -> tuple[TensorDataset, TensorDataset]:
    """The 1,797 digits of Alpaydin and Kaynak, as 64 pixels from -1 to 1. Every fifth is held out."""
    data = load_digits()
    pixels, labels = torch.tensor(data.data / 8 - 1).float(), torch.tensor(data.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    return TensorDataset(pixels[~held_out], labels[~held_out]), TensorDataset(
        pixels[held_out], labels[held_out]
    )


def frechet_distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Between the Gaussians that fit two sets of pixels. It grows with poor quality and with low variety."""
    a, b = first.double().T.cov(), second.double().T.cov()
    overlap = torch.linalg.eigvals(a @ b).real.clamp(min=0).sqrt().sum()
    return (first.mean(0) - second.mean(0)).square().sum() + a.trace() + b.trace() - 2 * overlap


class DigitDrawing(Task):
    """A subclass draws one digit for each held-out label."""

    def __init__(self):
        self.train_data, self.val_data = digits()

    def draw(self, labels: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def evaluate(self, batch, source):
        return {"drawn": self.draw(batch[1]).float().clamp(-1, 1), "real": batch[0], "label": batch[1]}

    def summarize(self, columns, source):
        judge = SVC().fit(*self.train_data.tensors)
        return {
            "recognised": judge.score(columns["drawn"], columns["label"]),
            "frechet": frechet_distance(columns["drawn"], columns["real"]),
        }
