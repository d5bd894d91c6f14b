"""Where each record lies. All that decides the order of samples is here, and none of it is a file's name."""

import functools
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainer.streaming.files.listing import Listing, name_of
from trainer.streaming.files.reading import File
from trainer.streaming.formats.arrays import Array, TokenBlock
from trainer.streaming.formats.blocks import Block, Span, block_size
from trainer.streaming.formats.records import RecordBlock, scan
from trainer.streaming.preparation.sharing import Prepared, in_parts

_FORMAT = 1
"""Raise it when a scan's result changes. Stored runs must keep their blocks, which decide their order."""
_COST_OF_A_FILE = 2**17
_THREADS = 8


class Index(ABC):
    def __init__(self, listing: Listing, counts: Any, sizes: Any, checksums: Any, options: Any) -> None:
        self.listing = listing
        self.edges = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
        """The first record of each block, and then the number of records."""
        self.sizes = np.asarray(sizes, np.int64)
        content = np.concatenate([self.edges, np.asarray(checksums, np.int64)]).astype("<i8")
        self.digest = hashlib.sha256(content.tobytes()).hexdigest()[:12]
        """The same for a copy of the files, wherever it lies."""
        self.name = name_of(_FORMAT, self.digest, listing.files, options)
        """Of its blocks in the cache."""

    @abstractmethod
    def block(self, number: int) -> Block: ...


class RecordIndex(Index):
    def __init__(self, listing: Listing, columns: tuple[str, ...] | None) -> None:
        size = block_size(sum(file.size for file in listing.files))
        found = survey(listing.files, scan, size)
        self._spans = np.array(list(itertools.chain(*found)), np.int64).reshape(-1, len(Span._fields))
        self._file_edges = np.cumsum([0, *map(len, found)])
        self._columns = columns
        _, _, counts, sizes, checksums = self._spans.T
        super().__init__(listing, counts, sizes, checksums, columns)

    def block(self, number: int) -> RecordBlock:
        file = int(self._file_edges.searchsorted(number, "right")) - 1
        first = int(self.edges[number] - self.edges[self._file_edges[file]])
        return RecordBlock(
            self.listing.files[file], Span(*self._spans[number].tolist()), first, self._columns
        )


class TokenIndex(Index):
    """The arrays as one row, cut into sequences. What is left at its end, less than one, is dropped."""

    def __init__(self, listing: Listing, arrays: Sequence[Array], checksums: Any, length: int) -> None:
        self._arrays, self._length = arrays, length
        self._array_edges = np.cumsum([0, *(array.tokens for array in arrays)])
        self.dtype = np.result_type(np.uint8, *{array.dtype for array in arrays})
        self.dtype = self.dtype if self.dtype.kind != "f" else np.dtype(np.int64)
        sequences, each = int(self._array_edges[-1]) // length, length * self.dtype.itemsize
        starts = np.arange(0, sequences, max(1, block_size(sequences * each) // each))
        counts = np.diff(starts, append=sequences)
        super().__init__(listing, counts, counts * each, [length, *checksums], self.dtype.str)

    def block(self, number: int) -> TokenBlock:
        start, stop = (self.edges[number : number + 2] * self._length).tolist()
        first, last = (self._array_edges.searchsorted([start, stop - 1], "right") - 1).tolist()
        arrays = (
            array.cut(max(0, start - edge), min(array.tokens, stop - edge))
            for array, edge in zip(
                self._arrays[first : last + 1], self._array_edges[first : last + 1].tolist(), strict=True
            )
        )
        return TokenBlock(tuple(arrays), self._length, self.dtype.str)


def survey(files: Sequence[File], inspect: Callable[[File, Any], Any], option: int | str) -> list[Any]:
    """`inspect` of each file, from the store if anyone has done that before."""

    def inspect_all(part: Sequence[File]) -> list[Any]:
        return [inspect(file, option) for file in part]

    jobs = {
        name_of(_FORMAT, inspect.__name__, option, part): functools.partial(inspect_all, part)
        for part in in_parts(files, lambda file: file.size + _COST_OF_A_FILE)
    }
    return list(itertools.chain(*Prepared("index").results(jobs, "Indexing", _THREADS)))
