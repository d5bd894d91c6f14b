"""Compares two runs' last weights: `python -m trainer.checkpoint.compare RUN RUN` prints JSON."""

import json
import sys

import torch
from torch import Tensor

from trainer.checkpoint.restore import read_state
from trainer.run.catalog import Catalog
from trainer.storage import open_storage


def compare(first: str, second: str) -> dict[str, bool | float]:
    ours, theirs = _last_weights(first), _last_weights(second)
    pairs = [
        (tensor.reshape(-1), theirs[name].reshape(-1)) for name, tensor in ours.items() if tensor.numel()
    ]
    return {
        "identical": all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs),
        "largest_difference": max(
            float((a.double() - b.double()).nan_to_num().abs().max()) for a, b in pairs
        ),
    }


def _last_weights(url: str) -> dict[str, Tensor]:
    catalog = Catalog(open_storage(url))
    weights = read_state(catalog, catalog.select("last"))["model"]
    return {name: value for name, value in weights.items() if isinstance(value, Tensor)}


if __name__ == "__main__":
    print(json.dumps(compare(*sys.argv[1:])))
