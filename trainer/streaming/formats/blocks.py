"""A block is what a node fetches and caches as one: some consecutive records."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from pydantic_core import from_json

LARGEST_BLOCK, SMALLEST_BLOCK, FEWEST_BLOCKS = 8 * 2**20, 4096, 1024
"""Small data gets small blocks, so that those in use are a fair sample and still a small share of it."""

Record = dict[str, Any]


class Json(bytes):
    """A record that is still the text of a JSON object. Only who uses it pays for parsing it."""


Undecoded = tuple[Record, tuple[str, ...]]
"""A record, and those of its fields that are still UTF-8, for the same reason."""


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


def parsed(text: bytes) -> Any:
    try:
        return from_json(text, cache_strings="keys")
    except ValueError:
        # Several times slower, but it takes half characters and deep nesting, as Python's writers give them.
        return json.loads(text.decode())


def decoded(record: Any, texts: tuple[str, ...]) -> Any:
    for name in texts:
        if record[name] is not None:
            record[name] = record[name].decode()
    return record


def block_size(total: int) -> int:
    """A power of two, so that a few more files seldom change it."""
    fitting = 1 << max(0, (total // FEWEST_BLOCKS).bit_length() - 1)
    return min(LARGEST_BLOCK, max(SMALLEST_BLOCK, fitting))
