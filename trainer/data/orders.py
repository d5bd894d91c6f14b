"""Which sample stands at a position of an epoch, worked out for that position alone.

Stored runs depend on every number here: a change needs a new name for the order.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from trainer.process import seeds

LONGEST_TABLE = 2**29
"""Up to here a plain dataset's order is a table of 8 bytes a sample, as in the first release."""
FEISTEL, LANES = "feistel", "lanes"

MOST_LANES, MOST_OPEN_BLOCKS, MOST_OPEN_BYTES = 64, 512, 4 * 2**30
_OPEN_SHARE = 1 / 16
"""Of all blocks. A node that takes over a lane fetches its open blocks again."""
_PAGE = 8192
_ROUNDS = 8


class Layout(NamedTuple):
    """Of a streamed dataset."""

    edges: np.ndarray
    """The first sample of each block, and then the number of samples."""
    size: int
    """In bytes."""

    def lanes(self, batch_size: int) -> int:
        """If it can, a divisor of the batch, so that workers' shares of a step seldom cut through a lane."""
        most = min(batch_size, MOST_LANES)
        return next((lanes for lanes in range(most, most // 2, -1) if batch_size % lanes == 0), most)

    def window(self, batch_size: int) -> int:
        """How many blocks a lane has open, and shuffles together."""
        blocks = len(self.edges) - 1
        wanted = min(max(blocks * _OPEN_SHARE, MOST_LANES), MOST_OPEN_BLOCKS)
        return max(1, round(min(wanted, MOST_OPEN_BYTES * blocks / self.size) / self.lanes(batch_size)))

    def open_bytes(self, batch_size: int) -> int:
        """On all nodes together."""
        blocks = self.lanes(batch_size) * self.window(batch_size)
        return min(self.size, blocks * self.size // (len(self.edges) - 1))


class Lanes:
    """A shuffle in which few blocks are open at a time, and each is read by one node.

    The blocks are laid end to end in random order, and that row is cut into lanes. A lane fills the same
    slots of every step, from a window of a few blocks that it shuffles together.
    """

    def __init__(self, layout: Layout, batch_size: int, samples: int, seed: int) -> None:
        self._layout, self._batch_size, self._seed = layout, batch_size, seed
        self._blocks = seeds.permutation(len(layout.edges) - 1, seed)
        self._edges = np.concatenate([[0], np.diff(layout.edges)[self._blocks].cumsum()])
        self._whole_steps, rest = divmod(samples, batch_size)
        lanes = layout.lanes(batch_size)
        # A short last step takes from all lanes in proportion, and so leaves them with their nodes.
        self._slots = -(-np.outer([batch_size, rest], np.arange(lanes + 1)) // lanes)
        self._starts = self._whole_steps * self._slots[0] + self._slots[1]
        self._windows = np.union1d(self._edges[:: layout.window(batch_size)], self._starts)

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        step, slot = np.divmod(positions, self._batch_size)
        is_short = (step == self._whole_steps).astype(int)
        lane = np.where(is_short, *(edges.searchsorted(slot, "right") - 1 for edges in self._slots[::-1]))
        taken = step * np.diff(self._slots[0])[lane] + slot - self._slots[is_short, lane]
        # Every other lane runs backward, so that two neighbours need the block between them at one time.
        place = np.where(lane % 2, self._starts[lane + 1] - 1 - taken, self._starts[lane] + taken)
        window, offset = _shuffled_within(self._windows, place, seeds.derive(self._seed, "windows"))
        # A lane may have only a part of a block, which must not be its first classes, say.
        block, offset = _shuffled_within(self._edges, self._windows[window] + offset, self._seed)
        return np.asarray(self._layout.edges[self._blocks[block]] + offset)


class Paged:
    """Slices of such an order. It is worked out a page at a time, since NumPy is slow on few numbers."""

    def __init__(self, order: Callable[[np.ndarray], np.ndarray], length: int) -> None:
        self._page = lru_cache(4)(
            lambda page: order(np.arange(page * _PAGE, min(length, (page + 1) * _PAGE)))
        )

    def __getitem__(self, part: slice) -> np.ndarray:
        pages = range(part.start // _PAGE, math.ceil(part.stop / _PAGE))
        return np.concatenate(
            [self._page(page)[max(0, part.start - page * _PAGE) : part.stop - page * _PAGE] for page in pages]
        )


def permuted(positions: np.ndarray, lengths: Any, keys: Any) -> np.ndarray:
    """Each position's image under its key's permutation of `range(length)`.

    A Feistel network permutes the next power of four, and is applied again to what falls outside.
    """
    values, lengths, keys = (
        np.array(one, np.uint64) for one in np.broadcast_arrays(positions, lengths, keys)
    )
    half_bits = np.maximum(2, (np.frexp(lengths.astype(float))[1] + 1) // 2).astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        bits, key = half_bits[outside], keys[outside]
        mask = (np.uint64(1) << bits) - np.uint64(1)
        high, low = values[outside] >> bits, values[outside] & mask
        for _ in range(_ROUNDS):
            key = key + np.uint64(0x9E3779B97F4A7C15)
            high, low = low, (high + _mixed(key ^ low)) & mask
        values[outside] = high << bits | low
        outside = outside[values[outside] >= lengths[outside]]
    return values.astype(np.int64)


def _shuffled_within(edges: np.ndarray, places: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The stretch between two edges that each place is in, and its new offset there."""
    stretch = edges.searchsorted(places, "right") - 1
    keys = _mixed(stretch.astype(np.uint64) + np.uint64(seed))
    return stretch, permuted(places - edges[stretch], edges[stretch + 1] - edges[stretch], keys)


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray(values ^ values >> np.uint64(31))
