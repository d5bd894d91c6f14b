"""The sources' shapes as a checkpoint's manifest records them. The keys are stored format."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from trainer.data.plan import SourceShape
from trainer.run.identity import (
    CONTENT_OF,
    LENGTH_OF,
    MICRO_BATCH_OF,
    ORDER_OF,
    SAMPLING_OF,
    SHUFFLING_OF,
    TOKENS_OF,
    WEIGHT_OF,
)
from trainer.task import DEFAULT_SOURCE

_KEYS = {
    "length": LENGTH_OF,
    "batch_size": "the batch size of",
    "micro_batch_size": MICRO_BATCH_OF,
    "weight": WEIGHT_OF,
    "shuffle": SHUFFLING_OF,
    "sampling": SAMPLING_OF,
    "files": CONTENT_OF,
    "order": ORDER_OF,
    "tokens": TOKENS_OF,
}
_ONLY = "train_data"


def facts_of(sources: Mapping[str, SourceShape]) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for name, shape in sources.items():
        label = _ONLY if len(sources) == 1 else f"{_ONLY}['{name}']"
        plain = dataclasses.replace(shape, weight=float(shape.weight), shuffle=bool(shape.shuffle))
        values = {key: getattr(plain, field) for field, key in _KEYS.items()}
        facts |= {f"{key} {label}": value for key, value in values.items() if value is not None}
    return facts


def shapes_in(identity: Mapping[str, Any], now: Mapping[str, SourceShape]) -> dict[str, SourceShape]:
    """A single source is recorded without its name, and takes that of the one in `now` that continues it."""
    shapes = {}
    for label in (key.removeprefix(f"{LENGTH_OF} ") for key in identity if key.startswith(LENGTH_OF)):
        fields: dict[str, Any] = {field: identity.get(f"{key} {label}") for field, key in _KEYS.items()}
        shape = SourceShape(**fields, drop_last=identity["train.drop_last"])
        heirs = (name for name, one in now.items() if len(now) == 1 or one.stream == shape.stream)
        name = next(heirs, DEFAULT_SOURCE) if label == _ONLY else label[len(_ONLY) + 2 : -2]
        shapes[name] = shape
    return shapes
