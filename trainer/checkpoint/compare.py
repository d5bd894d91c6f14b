"""Compares two runs' last states and all their scores: `python -m trainer.checkpoint.compare RUN RUN`."""

import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.checkpoint.restore import read_state
from trainer.run.catalog import Catalog
from trainer.run.journal import read_history
from trainer.storage import open_storage
from trainer.tensors.codec import leaves
from trainer.tensors.rooms import Spool

_NOT_COMPARED = ("scoreboard", "model_changes", "frozen")
"""Logged losses are summed in any order, `loss` may switch layers on the workers that run it, and the last
only tells how weights are stored."""


def compare(first: str, second: str) -> dict[str, Any]:
    """`differing` has the paths, and `largest_difference` is that of the weights."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        ours, theirs = (dict(leaves(_results(url, scratch), "/")) for url in (first, second))
    differing = [path for path in ours | theirs if not _same(ours.get(path), theirs.get(path))]
    weights = [(ours.get(path), theirs.get(path)) for path in differing if path.startswith("model/")]
    gaps = [
        float((a - b if a.is_complex() else a.double() - b.double()).abs().nan_to_num().max())
        for a, b in weights
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape
    ]
    return {"identical": not differing, "largest_difference": max(gaps, default=0.0), "differing": differing}


def _results(url: str, scratch: str) -> dict[str, Any]:
    catalog = Catalog(open_storage(url))
    state = read_state(catalog, catalog.select("last"), room=Spool(Path(tempfile.mkdtemp(dir=scratch))))
    rows = (row for row in read_history(catalog.storage) if row["kind"] == "validation")
    scores = {f"step {row['step']}": row["scores"] for row in rows}
    return {key: value for key, value in state.items() if key not in _NOT_COMPARED} | {"scores": scores}


def _same(a: Any, b: Any) -> bool:
    a, b = (torch.from_numpy(one) if isinstance(one, np.ndarray) else one for one in (a, b))
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and torch.equal(*(one.reshape(-1).view(torch.uint8) for one in (a, b)))
    if isinstance(a, float) and isinstance(b, float) and math.isnan(a):
        return math.isnan(b)
    return type(a) is type(b) and bool(a == b)


if __name__ == "__main__":
    print(json.dumps(compare(*sys.argv[1:])))
