"""Which samples make which step. It is all arithmetic on the step number, which is the only data state."""

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from trainer.config import Interval
from trainer.data.orders import FEISTEL, LANES, Lanes, Layout, Paged, permuted
from trainer.process import seeds

MIXING_BLOCK = 128
"""Sources take their turns in random order within blocks of this many steps, each in its exact share."""
_COUNTED = ("samples", "tokens")


class MicroBatch(NamedTuple):
    split: Literal["train", "val"]
    source: str
    indices: list[int]
    seed: int


@dataclass(frozen=True)
class SourceShape:
    length: int
    batch_size: int
    micro_batch_size: int
    weight: float = 1.0
    shuffle: bool = True
    drop_last: bool = False
    sampling: str | None = None
    """A digest of the samples' weights, if they have any."""
    cumulative_weights: Any = field(default=None, compare=False)
    files: str | None = None
    """A digest of the content of its streams, if it has any."""
    order: str | None = None
    """The name of its shuffle, unless that is a table."""
    layout: Layout | None = field(default=None, compare=False)
    tokens: int | None = None
    """Per sample."""

    @cached_property
    def samples_per_epoch(self) -> int:
        return self.length - self.length % self.batch_size if self.drop_last else self.length

    @cached_property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples_per_epoch / self.batch_size)

    @property
    def stream(self) -> tuple[Any, ...]:
        """What decides which samples a source's turns take."""
        return (
            self.length,
            self.batch_size,
            self.shuffle,
            self.drop_last,
            self.sampling,
            self.files,
            self.order,
        )

    def samples_after(self, turns: int) -> int:
        epochs, rest = divmod(turns, self.steps_per_epoch)
        return epochs * self.samples_per_epoch + rest * self.batch_size


class StepPlan(NamedTuple):
    step: int
    source: str
    epoch: int
    """Of that source, from 0."""
    cuts: list[int]
    """Where each micro-batch starts in the epoch's order, and where the last one ends."""

    @property
    def micro_batches(self) -> int:
        return len(self.cuts) - 1

    @property
    def samples(self) -> int:
        return self.cuts[-1] - self.cuts[0]


def share_of(items: int, rank: int, workers: int) -> range:
    """A worker's run of consecutive items. It may be empty, but rank 0's starts with the first."""
    return range(-(-items * rank // workers), -(-items * (rank + 1) // workers))


class DataPlan:
    """An epoch sees each sample once, so its last step may be short. Steps count from 1.

    After a change of data, the first `start` steps were those of an `earlier` plan.
    """

    def __init__(
        self,
        sources: Mapping[str, SourceShape],
        seed: int,
        duration: Interval | None = None,
        earlier: "DataPlan | None" = None,
        start: int = 0,
    ) -> None:
        self.sources = dict(sorted(sources.items()))
        self.seed, self._duration, self._earlier, self._start = seed, duration, earlier, start
        self.steps_per_epoch = sum(shape.steps_per_epoch for shape in sources.values())
        self._orders: dict[str, tuple[int, Any]] = {}
        self._block = lru_cache(maxsize=4)(self._mix_block)
        self.step = lru_cache(maxsize=16)(self._plan_step)
        """The loader asks for each step too, a little ahead of the loop."""
        self._first_turns = {name: self._first_turn(name) for name in self.sources}
        self._first_epoch = earlier.epochs_after(start) if earlier else Fraction(0)
        self._earlier_counts = {unit: earlier.count_after(start, unit) if earlier else 0 for unit in _COUNTED}

    @cached_property
    def total_steps(self) -> int:
        assert self._duration
        return self.steps_in(self._duration)

    def _first_turn(self, name: str) -> int:
        """A source that is as it was goes on where it stood. One that has changed begins its next epoch."""
        if self._earlier is None or name not in self._earlier.sources:
            return 0
        was, now = self._earlier.sources[name], self.sources[name]
        turns = self._earlier._turns(self._start)[name]
        return turns if was.stream == now.stream else -(-turns // was.steps_per_epoch) * now.steps_per_epoch

    def _plan_step(self, step: int) -> StepPlan:
        before, after = self._turns(step - 1), self._turns(step)
        name = next(name for name in self.sources if after[name] > before[name])
        shape = self.sources[name]
        epoch, turn = divmod(before[name], shape.steps_per_epoch)
        start = turn * shape.batch_size
        samples = min(shape.batch_size, shape.length - start)
        return StepPlan(step, name, epoch, [start + cut for cut in _cuts(samples, shape.micro_batch_size)])

    def micro_batch(self, plan: StepPlan, index: int) -> MicroBatch:
        indices = self._indices(plan.source, plan.epoch, *plan.cuts[index : index + 2])
        return MicroBatch("train", plan.source, indices, seeds.derive(self.seed, "load", plan.step, index))

    def samples_after(self, step: int) -> int:
        return self.count_after(step, "samples")

    def count_after(self, step: int, unit: str) -> int:
        """Of samples or of tokens."""
        if self._earlier and step < self._start:
            return self._earlier.count_after(step, unit)
        turns, first = self._turns(step), self._first_turns
        return self._earlier_counts[unit] + sum(
            (shape.samples_after(turns[name]) - shape.samples_after(first[name]))
            * (1 if unit == "samples" else shape.tokens or 0)
            for name, shape in self.sources.items()
        )

    def epochs_after(self, step: int) -> Fraction:
        if self._earlier and step < self._start:
            return self._earlier.epochs_after(step)
        return self._first_epoch + Fraction(step - self._start, self.steps_per_epoch)

    def epoch_of(self, step: int) -> int:
        """From 0."""
        before = max(0, step - 1)
        return int(self.epochs_after(before)) if self._earlier else before // self.steps_per_epoch

    def lone_sample(self, source: str, after: int = 0) -> MicroBatch | None:
        """A micro-batch of one sample, if the run will have such a one. It is the next after that step."""
        shape = self.sources[source]
        sizes = [min(shape.batch_size, shape.length)]
        if self._turns(max(self.total_steps, self._start))[source] >= shape.steps_per_epoch:
            sizes.append(shape.samples_per_epoch % shape.batch_size or sizes[0])
        smallest = min(size // math.ceil(size / shape.micro_batch_size) for size in sizes)
        epoch, turn = divmod(self._turns(max(after, self._start))[source], shape.steps_per_epoch)
        start = turn * shape.batch_size
        indices = self._indices(source, epoch, start, start + 1) if smallest == 1 else []
        return MicroBatch("train", source, indices, self.seed) if indices else None

    def steps_in(self, length: Interval) -> int:
        """The first step after which that much is done."""
        if length.unit == "percent":
            return math.ceil(length.amount * self.total_steps / 100)
        if length.unit == "epochs":
            if self._earlier and length.amount < self._first_epoch:
                return self._earlier.steps_in(length)
            return self._start + math.ceil((length.amount - self._first_epoch) * self.steps_per_epoch)
        amount = math.ceil(length.amount)
        if length.unit == "steps":
            return amount
        return bisect.bisect_left(
            range(self._start + amount + 1), amount, key=partial(self.count_after, unit=length.unit)
        )

    def is_due(self, step: int, every: Interval | None) -> bool:
        """Whether this step crosses a multiple of the interval."""
        if every is None or every.unit == "seconds" or step < 1:
            return False
        return self._periods(step, every) > self._periods(step - 1, every)

    def _periods(self, step: int, every: Interval) -> int:
        if every.unit == "epochs":
            return self.epochs_after(step) // every.amount
        if every.unit == "percent":
            return 100 * step // (every.amount * self.total_steps)
        done = self.count_after(step, every.unit) if every.unit in _COUNTED else step
        return done * every.amount.denominator // every.amount.numerator

    def _turns(self, step: int) -> Mapping[str, int]:
        """How many of the first `step` steps each source has had."""
        if len(self.sources) == 1:
            return {name: first + step - self._start for name, first in self._first_turns.items()}
        block, offset = divmod(step - self._start, MIXING_BLOCK)
        return self._block(block)[offset]

    def _mix_block(self, block: int) -> list[dict[str, int]]:
        weights = [shape.weight for shape in self.sources.values()]
        start, end = (_apportion(MIXING_BLOCK * edge, weights) for edge in (block, block + 1))
        names = [
            name for name, low, high in zip(self.sources, start, end, strict=True) for _ in range(low, high)
        ]
        turns = [
            {name: first + low for (name, first), low in zip(self._first_turns.items(), start, strict=True)}
        ]
        for position in seeds.permutation(MIXING_BLOCK, seeds.derive(self.seed, "mix", block)):
            turns.append(turns[-1] | {names[position]: turns[-1][names[position]] + 1})
        return turns

    def _indices(self, source: str, epoch: int, start: int, end: int) -> list[int]:
        if not self.sources[source].shuffle:
            return list(range(start, end))
        if self._orders.get(source, (None,))[0] != epoch:
            seed = seeds.derive(self.seed, "order", source, epoch)
            self._orders[source] = (epoch, _order(self.sources[source], seed))
        return list(self._orders[source][1][start:end].tolist())


def _order(shape: SourceShape, seed: int) -> Any:
    if shape.sampling:
        return seeds.weighted_draws(shape.cumulative_weights, seed)
    if shape.order == LANES:
        assert shape.layout
        return Paged(
            Lanes(shape.layout, shape.batch_size, shape.samples_per_epoch, seed), shape.samples_per_epoch
        )
    if shape.order == FEISTEL:
        return Paged(partial(permuted, lengths=shape.length, keys=np.uint64(seed)), shape.length)
    return seeds.permutation(shape.length, seed)


def validation_batches(source: str, length: int, size: int, cap: int | None, seed: int) -> list[MicroBatch]:
    return list(iter_validation_batches(source, length, size, cap, seed))


def iter_validation_batches(
    source: str, length: int, size: int, cap: int | None, seed: int
) -> Iterator[MicroBatch]:
    """A capped set is evenly spaced, since datasets are often sorted by class."""
    kept = min(length, cap or length)
    for start in range(0, kept, size):
        indices = [position * length // kept for position in range(start, min(start + size, kept))]
        yield MicroBatch("val", source, indices, seeds.derive(seed, "val", source, start))


@lru_cache
def _cuts(samples: int, most: int) -> tuple[int, ...]:
    """Even ones, because BatchNorm fails on a stray micro-batch of one sample."""
    pieces = math.ceil(samples / most)
    return (*(share_of(samples, piece, pieces).start for piece in range(pieces)), samples)


def _apportion(steps: int, weights: Sequence[float]) -> list[int]:
    """Whole shares by weight, of which none shrinks when `steps` grows."""
    exact = [Fraction(weight) for weight in weights]
    shares = []
    for position, weight in enumerate(exact):
        shares.append(int(steps * weight / sum(exact[position:])) if weight else 0)
        steps -= shares[-1]
    return shares
