"""Reads batches, in this process or in others. One loader item is one whole, seeded micro-batch."""

import contextlib
import math
import signal
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from trainer import torch_private
from trainer.data.plan import MicroBatch
from trainer.data.sources import label_of
from trainer.data.streams import Lookahead, Streams
from trainer.inspection.changes import Watch
from trainer.inspection.generators import Generators
from trainer.process import seeds
from trainer.process.stop_signals import STOP_SIGNALS
from trainer.task import Source, Task
from trainer.tensors.batches import map_leaves
from trainer.tensors.codec import leaves
from trainer.tensors.digests import digest_of_sample, is_dense

_MOST_NAMED = 32


class Probe(NamedTuple):
    """Asks for the digest of a job's one sample, or None if that cannot be read."""

    job: MicroBatch


Job = MicroBatch | Probe | None


class _Fetcher(Dataset[Any]):
    def __init__(self, sources: Mapping[str, Mapping[str, Source]]) -> None:
        self._sources = sources
        self.generators = {
            (split, name): Generators([source.dataset, source.collate])
            for split, named in sources.items()
            for name, source in named.items()
        }

    def __getitem__(self, job: Job) -> Any:
        if job is None:
            return None
        if isinstance(job, Probe):
            try:
                return tuple(digest_of_sample(_read(self._seeded(job.job), job.job)))
            except Exception:  # Training meets it again if it matters, and saves first.
                return None
        source = self._seeded(job)
        if type(source.dataset) is TensorDataset and source.collate is None:
            return [tensor[job.indices] for tensor in source.dataset.tensors]
        samples = _read(source, job)
        with _naming(job, job.indices, "collating"):
            return (source.collate or default_collate)(samples)

    def _seeded(self, job: MicroBatch) -> Source:
        source = self._sources[job.split][job.source]
        self.generators[job.split, job.source].reseed(job.seed)
        if source.reseed:
            source.reseed(seeds.derive(job.seed, "reseed") >> 32)
        seeds.seed_globals(job.seed)
        return source


def _read(source: Source, job: MicroBatch) -> Any:
    dataset = source.dataset
    # A Subset has one whether or not its dataset does, and reading by it would not tell which sample failed.
    fetch_many = getattr(dataset, "__getitems__", None)
    if fetch_many and not (type(dataset) is Subset and not hasattr(dataset.dataset, "__getitems__")):
        with _naming(job, job.indices, "reading"):
            return fetch_many(job.indices)
    samples = []
    for index in job.indices:
        try:
            samples.append(dataset[index])
        except Exception:
            with _naming(job, [index], "reading"):
                raise
    return samples


@contextlib.contextmanager
def _naming(job: MicroBatch, indices: list[int], activity: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        listed = ", ".join(map(str, indices[:_MOST_NAMED])) + ", ..." * (len(indices) > _MOST_NAMED)
        what = f"sample{'s' * (len(indices) > 1)} {listed} of {label_of(job.split, job.source)}"
        error.add_note(f"It happened in {activity} {what}.")
        raise


class _Jobs:
    """A sampler whose content can be replaced while the loader's processes live on."""

    current: Iterable[Job] = ()

    def __iter__(self) -> Iterator[Job]:
        return iter(self.current)


class Loader:
    def __init__(
        self,
        sources: Mapping[str, Mapping[str, Source]],
        *,
        processes: int,
        prefetch: int,
        pinned: bool,
        streams: Mapping[tuple[str, str], Streams] | None = None,
        workers_on_node: int = 1,
    ) -> None:
        self._fetcher = _Fetcher(sources)
        self.generators = [one for some in self._fetcher.generators.values() for one in some.found]
        self._jobs = _Jobs()
        self._loader: DataLoader[Any] | None = None
        if processes:
            self._loader = DataLoader(
                self._fetcher,
                batch_size=None,
                sampler=self._jobs,
                collate_fn=lambda batch: _shared(map_leaves(batch, _pinnable) if pinned else batch),
                num_workers=processes,
                prefetch_factor=max(2, math.ceil(prefetch / processes)),
                pin_memory=pinned,
                persistent_workers=True,
                multiprocessing_context="fork",
                worker_init_fn=_ignore_stop_signals,
                generator=torch.Generator(),
            )
            # Forked now, they inherit no group's sockets, which must close when the group is dropped.
            iter(self._loader)
            data = {
                split: [(one.dataset, one.collate) for one in named.values()]
                for split, named in sources.items()
            }
            self._as_forked = Watch([(data, None)], skips=_is_bulk, numbers=False)
        is_streamed = streams and any(one.main is not None for one in streams.values())
        self._lookahead = Lookahead(streams, workers_on_node) if streams and is_streamed else None

    @property
    def reads_ahead(self) -> bool:
        """Otherwise a batch is read when its turn comes, and sees what `after_step` did to the dataset."""
        return self._loader is not None

    def catch_up(self) -> bool:
        """Loader processes have the data as it was at their fork. Returns whether they had to go."""
        if self._loader is None or not self._as_forked.changes():
            return False
        self._stop_processes()
        return True

    def load(self, jobs: Iterable[Job]) -> Iterator[Any]:
        """The batches, in order. A later call ends the iterator of an earlier one."""
        jobs = self._lookahead.follow(jobs) if self._lookahead else jobs
        if self._loader is None:
            return map(self._fetch_here, jobs)
        self._jobs.current = jobs
        return iter(self._loader)

    def close(self) -> None:
        self._stop_processes()
        if self._lookahead:
            self._lookahead.close()

    def _stop_processes(self) -> None:
        if self._loader is not None:
            torch_private.stop_loader_processes(self._loader)
            self._loader = None

    def _fetch_here(self, job: Job) -> Any:
        threads = torch.get_num_threads()
        if threads == 1:
            return self._fetcher[job]
        # Loader processes compute on one thread, and sums differ in their last bits by thread count.
        torch.set_num_threads(1)
        try:
            return self._fetcher[job]
        finally:
            torch.set_num_threads(threads)


def _is_bulk(value: Any) -> bool:
    """Too much to look through after every step, or no part of the data."""
    return isinstance(value, Task | torch.nn.Module) or (
        isinstance(value, dict | list | tuple | set) and len(value) > 100
    )


def _shared(batch: Any) -> Any:
    """The queue would do this in a thread, where a full /dev/shm loses the batch with no error."""
    for _, leaf in leaves(batch, "/"):
        if is_dense(leaf):
            leaf.share_memory_()
    return batch


def _pinnable(leaf: Any) -> Any:
    """Pinning copies into the same strides, which fails for the result of `expand`."""
    has_strides = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested
    return leaf.contiguous() if has_strides and 0 in leaf.stride() else leaf


def _ignore_stop_signals(_: int) -> None:
    # Terminals and schedulers signal every process, and the worker still has a step to finish.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
