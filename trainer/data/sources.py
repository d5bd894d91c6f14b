"""A task's datasets as named sources, checked, and their shapes for the plan."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from trainer.config import Interval
from trainer.config.model import Config, Section, Train
from trainer.data.orders import FEISTEL, LANES, LONGEST_TABLE
from trainer.data.plan import SourceShape
from trainer.data.streams import Streams
from trainer.errors import ConfigError
from trainer.streaming.tokens import Tokens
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
            "number of workers, nor resume mid-epoch. To stream files from a folder or a bucket, use "
            "trainer.Shards or trainer.Tokens"
        )
    if len(dataset) == 0:
        return "is empty"
    if not 0 <= source.weight < math.inf:
        return f"has the weight {source.weight}, which must be 0 or more"
    if any(size is not None and size < 1 for size in (source.batch_size, source.micro_batch_size)):
        return "has a batch size below 1"
    if source.tokens_per_sample is not None and source.tokens_per_sample < 1:
        return "has tokens_per_sample below 1"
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


def shape_of(source: Source, train: Train, streams: Streams | None = None) -> SourceShape:
    streams = streams or Streams(source.dataset)
    batch_size = source.batch_size or train.batch_size
    micro_batch_size = source.micro_batch_size or train.micro_batch_size or batch_size
    length = len(source.dataset)
    if train.drop_last and length < batch_size:
        raise ConfigError(f"train.drop_last leaves nothing of {length} samples in batches of {batch_size}.")
    shape = SourceShape(length, batch_size, micro_batch_size, source.weight, source.shuffle, train.drop_last)
    tokens = source.tokens_per_sample or (streams.main.length if isinstance(streams.main, Tokens) else None)
    shape = dataclasses.replace(shape, files=streams.digest, tokens=tokens)
    if source.sample_weights is None:
        layout = streams.layout
        order = LANES if layout else FEISTEL if length > LONGEST_TABLE else None
        return dataclasses.replace(shape, order=order, layout=layout) if source.shuffle else shape
    cumulative = np.asarray(source.sample_weights, dtype=np.float64).cumsum()
    digest = hashlib.sha256(cumulative.tobytes()).hexdigest()[:12]
    return dataclasses.replace(shape, sampling=digest, cumulative_weights=cumulative)


def refuse_uncounted_tokens(config: Config, shapes: Mapping[str, SourceShape]) -> None:
    for key in _lengths_in_tokens(config):
        for name in (name for name, shape in shapes.items() if not shape.tokens):
            raise ConfigError(
                f"{key} is in tokens, but the samples of {label_of('train', name)} have no fixed number of "
                "them. Count steps or samples, or use trainer.Tokens or Source(tokens_per_sample=...)."
            )


def _lengths_in_tokens(section: Section, path: str = "") -> Iterator[str]:
    for key, value in section:
        if isinstance(value, Section):
            yield from _lengths_in_tokens(value, f"{path}{key}.")
        elif isinstance(value, Interval) and value.unit == "tokens":
            yield path + key


def slow_streaming(name: str, shape: SourceShape, streams: Streams, config: Config) -> str | None:
    """A warning, if the source would fetch its blocks again and again."""
    label, room = label_of("train", name), config.streaming.cache_size
    if shape.layout:
        needed = 2 * shape.layout.open_bytes(shape.batch_size) // config.resources.nodes.min
        needed = min(needed, shape.layout.size)
        cause = f"{label} is read from many blocks at a time, and a compressed file or a row group is one"
    else:
        needed = sum(int(one.index.sizes.sum()) for one in streams.all) if shape.shuffle else 0
        cause = (
            f"{label} is shuffled as a whole, as a stream is with full_shuffle or sample_weights, or inside "
            "a Subset or a ConcatDataset"
        )
    if needed <= room:
        return None
    return (
        f"{cause}. That takes a cache of {needed >> 20:,} MiB on each node, but streaming.cache_size is "
        f"{room >> 20:,} MiB. So the same data will be fetched many times."
    )
