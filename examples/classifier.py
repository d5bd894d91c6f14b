"""A small convolutional classifier, for handwritten digits and for Fashion-MNIST."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from trainer import Task
from trainer.errors import ConfigError


def convolution(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class Classifier(Task):
    def __init__(self, train: TensorDataset, test: TensorDataset, width: int):
        side = train.tensors[0].shape[-1] // 4
        self.model = nn.Sequential(
            convolution(1, width),
            nn.MaxPool2d(2),
            convolution(width, 2 * width),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(2 * width * side**2, 128),
            nn.ReLU(),
            nn.Linear(128, 10),
        )
        self.train_data, self.val_data = train, test

    def loss(self, batch, source):
        images, labels = batch
        return functional.cross_entropy(self.model(images), labels, label_smoothing=0.1)

    def evaluate(self, batch, source):
        images, labels = batch
        logits = self.model(images)
        return {
            "loss": functional.cross_entropy(logits, labels),
            "accuracy": (logits.argmax(1) == labels).float(),
        }


class Digits(Classifier):
    """The 1,797 digits of Alpaydin and Kaynak that scikit-learn ships. Every fifth is held out."""

    def __init__(self, width: int = 32):
        from sklearn.datasets import load_digits

        digits = load_digits()
        images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
        held_out = torch.arange(len(labels)) % 5 == 0
        train, test = (TensorDataset(images[part], labels[part]) for part in (~held_out, held_out))
        super().__init__(train, test, width)


class FashionMnist(Classifier):
    """Zalando's 70,000 pictures of clothes, from the four files of its release."""

    def __init__(self, root: str, width: int = 32):
        super().__init__(read_split(Path(root), "train"), read_split(Path(root), "t10k"), width)


def read_split(root: Path, split: str) -> TensorDataset:
    def read(name: str, header: int) -> torch.Tensor:
        path = root / f"{split}-{name}-ubyte.gz"
        if not path.is_file():
            raise ConfigError(
                f"{path} is missing. Install it with `apt-get install dataset-fashion-mnist`, or set "
                "args.root to a folder with the four files from github.com/zalandoresearch/fashion-mnist."
            )
        return torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header))

    return TensorDataset(read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long())
