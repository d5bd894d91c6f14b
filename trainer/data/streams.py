"""The streams behind a dataset, and fetching their blocks before the loader asks for them."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from trainer.data.orders import Layout
from trainer.inspection.objects import reachable
from trainer.streaming import settings
from trainer.streaming.cache.prefetch import Prefetcher
from trainer.streaming.files.listing import name_of
from trainer.streaming.stream import Stream, content_of
from trainer.task import Task

T = TypeVar("T")

_MOST_JOBS_AHEAD, _MOST_SAMPLES_AHEAD, _JOBS_AT_ONCE = 1024, 2**16, 8
_SHARE_OF_THE_CACHE = 0.4
"""Below half, so that no block is evicted between its fetch and its use."""


class Streams:
    """A dataset may be a stream or wrap some."""

    def __init__(self, dataset: Any) -> None:
        walked = reachable([dataset], enters=lambda one: not issubclass(type(one), Stream | Task))
        found: list[Stream] = [one for one in walked if issubclass(type(one), Stream)]
        self.all = [content_of(one) for one in found]
        self.main, self._repeats = None, 1
        """The one that it follows, sample by sample or a few to each. A wrong guess costs only speed."""
        if len(found) == 1 and len(found[0]) and len(dataset) % len(found[0]) == 0:
            self.main, self._repeats = found[0], len(dataset) // len(found[0])

    @property
    def digest(self) -> str | None:
        facts = [(one.index.digest, one.samples.start, one.samples.stop, one.encoding) for one in self.all]
        return name_of(facts)[:12] if facts else None

    @property
    def layout(self) -> Layout | None:
        if self.main is None or self.main.full_shuffle:
            return None
        index, own = self.all[0].index, self.all[0].samples
        edges = np.unique(index.edges.clip(own.start, own.stop)) - own.start
        return Layout(
            edges * self._repeats, max(1, int(index.sizes.sum()) * len(own) // int(index.edges[-1]))
        )

    def blocks_of(self, indices: list[int]) -> list[int]:
        """Of the main one, in the order of their use."""
        wanted = indices if self._repeats == 1 else [index // self._repeats for index in indices]
        return list(dict.fromkeys(self.all[0].locate(wanted)[0]))


def changed_files(sources: Iterable[Streams]) -> str:
    """A sentence to append to another, or nothing."""
    listings = [stream.index.listing for source in sources for stream in source.all]
    changes = sorted({f"{url} was {how}" for one in listings for url, how in one.changes.items()})
    more = f", and {len(changes) - 3} more changed" * (len(changes) > 3)
    return f" Since the run began, {', '.join(changes[:3])}{more}." if changes else ""


class Lookahead:
    """The loader's jobs are known long before their turn, and so are the blocks that they will read."""

    def __init__(self, streams: Mapping[tuple[str, str], Streams], workers_on_node: int) -> None:
        self._streams, self._prefetcher = streams, Prefetcher()
        self._room = _SHARE_OF_THE_CACHE * settings.current().streaming.cache_size / workers_on_node

    def follow(self, jobs: Iterable[T]) -> Iterator[T]:
        """The same jobs. It draws a few at a time, so that the first one need not wait for a thousand."""
        self._prefetcher.forget()
        coming = iter(jobs)
        ahead: deque[tuple[T, list[tuple[Any, int]], int]] = deque()
        uses: Counter[tuple[Any, int]] = Counter()
        size = samples = 0
        while True:
            for _ in range(_JOBS_AT_ONCE):
                if ahead and (
                    size >= self._room or samples >= _MOST_SAMPLES_AHEAD or len(ahead) >= _MOST_JOBS_AHEAD
                ):
                    break
                for job in itertools.islice(coming, 1):
                    blocks, count = self._needs(job)
                    for index, number in (one for one in blocks if one not in uses):
                        size += int(index.sizes[number])
                        self._prefetcher.want(index.name, number, index.block(number))
                    uses.update(blocks)
                    ahead.append((job, blocks, count))
                    samples += count
            if not ahead:
                return
            job, blocks, count = ahead.popleft()
            yield job
            samples -= count
            for block in blocks:
                if (left := uses.pop(block) - 1) > 0:
                    uses[block] = left
                else:
                    size -= int(block[0].sizes[block[1]])

    def close(self) -> None:
        self._prefetcher.close()

    def _needs(self, job: Any) -> tuple[list[tuple[Any, int]], int]:
        streams = self._streams[job.split, job.source] if hasattr(job, "indices") else None
        if streams is None or streams.main is None:
            return [], 0
        index = streams.all[0].index
        return [(index, number) for number in streams.blocks_of(job.indices)], len(job.indices)
