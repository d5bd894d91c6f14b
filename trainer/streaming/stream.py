"""What `Shards` and `Tokens` have in common: a map-style dataset whose samples lie in cached blocks."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch.utils.data import Dataset

from trainer.errors import ConfigError
from trainer.streaming.cache.records import block_cache
from trainer.streaming.files.patterns import normalized
from trainer.streaming.preparation.index import Index

Pattern = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True)
class Content:
    """Where a stream's samples lie. It is kept apart since a stream's own names are public."""

    index: Index
    samples: range
    """Those of the index that are the stream's."""
    encoding: str
    """Names what else decides the samples, where that can be told."""

    def locate(self, indices: Sequence[int]) -> tuple[list[int], list[int]]:
        """Each sample's block, and its position in that."""
        own, edges = self.samples, self.index.edges
        wanted = np.asarray(indices)
        if wanted.dtype.kind != "i" or not 0 <= wanted.min(initial=0) <= wanted.max(initial=0) < len(own):
            # As a list takes them.
            wanted = np.array([own[index] - own.start for index in indices], np.int64)
        wanted = wanted + own.start
        blocks = edges.searchsorted(wanted, "right") - 1
        return blocks.tolist(), (wanted - edges[blocks]).tolist()


class Stream(Dataset[Any], ABC):
    """Nothing is listed or read until its length is asked for. So an export needs no data."""

    _encoding = ""

    def __init__(self, pattern: Pattern, full_shuffle: bool) -> None:
        given = [pattern] if isinstance(pattern, str | os.PathLike) else pattern
        self.patterns, self.full_shuffle = tuple(map(normalized, given)), full_shuffle
        self._whole: Stream | None = None
        self._share = (0.0, 1.0)

    def split(self, share: float) -> tuple[Self, Self]:
        """All but the last `share` of the samples, in the files' order, and that share."""
        if not 0 < share < 1:
            raise ConfigError(f"The share to split off must be between 0 and 1, not {share}.")
        low, high = self._share
        cut = high - share * (high - low)
        return self._part(low, cut), self._part(cut, high)

    def __len__(self) -> int:
        return len(self._content.samples)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        index, places = self._content.index, list(zip(*self._content.locate(indices), strict=True))
        return self._finish(block_cache().read(index.name, places, index.block), places)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.patterns)})"

    @cached_property
    def _content(self) -> Content:
        index = self._build_index() if self._whole is None else self._whole._content.index
        # Down, so that the smallest share to be split off still has a sample.
        samples = range(*(int(share * int(index.edges[-1]) + 1e-6) for share in self._share))
        return Content(index, samples, self._encoding)

    def _part(self, low: float, high: float) -> Self:
        part = copy.copy(self)
        vars(part).pop("_content", None)
        part._whole, part._share = self, (low, high)
        return part

    @abstractmethod
    def _build_index(self) -> Index: ...

    @abstractmethod
    def _finish(self, stored: list[Any], places: list[tuple[int, int]]) -> list[Any]:
        """Samples from what the cache holds."""


def content_of(stream: Stream) -> Content:
    return stream._content
