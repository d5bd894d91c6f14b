"""A block is what a node fetches and caches as one: some consecutive records."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

LARGEST_BLOCK, SMALLEST_BLOCK, FEWEST_BLOCKS = 8 * 2**20, 4096, 2048
"""Small data gets small blocks, so that those in use are a fair sample and still a small share of it."""

Record = dict[str, Any]


class Block(Protocol):
    @property
    def records(self) -> int: ...

    @property
    def size(self) -> int:
        """In the cache, roughly."""

    def unpack(self) -> Iterator[Any]: ...


class Span(NamedTuple):
    """A block's place in its file."""

    start: int
    """A byte, or in Parquet a row group."""
    stop: int
    records: int
    size: int
    checksum: int


def block_size(total: int) -> int:
    """A power of two, so that a few more files seldom change it."""
    fitting = 1 << max(0, (total // FEWEST_BLOCKS).bit_length() - 1)
    return min(LARGEST_BLOCK, max(SMALLEST_BLOCK, fitting))
