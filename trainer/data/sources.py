"""A task's datasets as named sources, checked, and their shapes for the plan."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from trainer.config.model import Train
from trainer.data.plan import SourceShape
from trainer.errors import ConfigError
from trainer.task import DEFAULT_SOURCE, Source


def named_sources(data: Any, attribute: str) -> dict[str, Source]:
    """Any of the forms that `train_data` and `val_data` may take, checked."""
    if data is None:
        return {}
    sources = {}
    for name, item in (data if isinstance(data, Mapping) else {DEFAULT_SOURCE: data}).items():
        source = item if isinstance(item, Source) else Source(item)
        label = f"{attribute}[{name!r}]" if isinstance(data, Mapping) else attribute
        if problem := _problem_with(source) if isinstance(name, str) else "needs text for a name":
            raise ConfigError(f"The task's {label} {problem}.")
        sources[name] = source
    return sources


def label_of(split: str, name: str) -> str:
    """As the task's author would write it."""
    return f"{split}_data" if name == DEFAULT_SOURCE else f"{split}_data[{name!r}]"


def _problem_with(source: Source) -> str | None:
    dataset = source.dataset
    if isinstance(dataset, DataLoader):
        return "is a DataLoader. Give its dataset instead, in a Source if it needs a collate function"
    if isinstance(dataset, IterableDataset) or not all(
        hasattr(dataset, m) for m in ("__len__", "__getitem__")
    ):
        return (
            "needs __len__ and __getitem__. An iterable dataset cannot give the same samples at every "
            "number of workers, nor resume mid-epoch"
        )
    if len(dataset) == 0:
        return "is empty"
    if not 0 <= source.weight < math.inf:
        return f"has the weight {source.weight}, which must be 0 or more"
    if any(size is not None and size < 1 for size in (source.batch_size, source.micro_batch_size)):
        return "has a batch size below 1"
    return None if source.sample_weights is None else _problem_with_sample_weights(source)


def _problem_with_sample_weights(source: Source) -> str | None:
    try:
        weights = np.asarray(source.sample_weights, dtype=np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        return f"has sample_weights that are no numbers on the CPU: {error}"
    if weights.shape != (len(source.dataset),):
        return f"has {len(source.dataset)} samples, but sample_weights of the shape {list(weights.shape)}"
    if not (weights.min() >= 0 and 0 < weights.sum() < math.inf):
        return "needs sample_weights that are finite, 0 or more, and not all 0"
    return None if source.shuffle else "has sample_weights, which draw at random, and also shuffle=False"


def shape_of(source: Source, train: Train) -> SourceShape:
    batch_size = source.batch_size or train.batch_size
    micro_batch_size = source.micro_batch_size or train.micro_batch_size or batch_size
    length = len(source.dataset)
    if train.drop_last and length < batch_size:
        raise ConfigError(f"train.drop_last leaves nothing of {length} samples in batches of {batch_size}.")
    shape = SourceShape(length, batch_size, micro_batch_size, source.weight, source.shuffle, train.drop_last)
    if source.sample_weights is None:
        return shape
    cumulative = np.asarray(source.sample_weights, dtype=np.float64).cumsum()
    digest = hashlib.sha256(cumulative.tobytes()).hexdigest()[:12]
    return dataclasses.replace(shape, sampling=digest, cumulative_weights=cumulative)
