"""Files of ready token numbers. They are one long row, so where a sequence lies is arithmetic."""

import io
import math
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from trainer.errors import ConfigError
from trainer.streaming.files.reading import File, read_range

_SAMPLE = 2**16
_LLM_C = {20240520: "<u2", 20240801: "<u4"}
"""The first four bytes of the 1024 that llm.c, and the datasets made for it, put before the tokens."""


class Array(NamedTuple):
    """Consecutive tokens in a file."""

    file: File
    offset: int
    dtype: str
    tokens: int

    def cut(self, start: int, stop: int) -> "Array":
        return Array(self.file, self.offset + start * np.dtype(self.dtype).itemsize, self.dtype, stop - start)

    def read(self) -> np.ndarray:
        stop = self.offset + self.tokens * np.dtype(self.dtype).itemsize
        return np.frombuffer(read_range(self.file, self.offset, stop), self.dtype)


class TokenBlock(NamedTuple):
    arrays: tuple[Array, ...]
    """Several, where it goes on into the next file."""
    length: int
    dtype: str

    @property
    def records(self) -> int:
        return sum(array.tokens for array in self.arrays) // self.length

    @property
    def size(self) -> int:
        return self.records * self.length * np.dtype(self.dtype).itemsize

    def unpack(self) -> Iterator[bytes]:
        tokens = np.concatenate([array.read().astype(self.dtype) for array in self.arrays])
        return (sequence.tobytes() for sequence in tokens.reshape(-1, self.length))


def describe(file: File, dtype: str) -> tuple[int, str, int, int]:
    """An `Array`'s fields, and a checksum of the file's two ends. `dtype` is for a file that names none."""
    head, tail = read_range(file, 0, _SAMPLE), read_range(file, max(_SAMPLE, file.size - _SAMPLE), file.size)
    offset, tokens = 0, None
    if head and file.url.lower().endswith(".npy"):
        offset, dtype, tokens = _npy_header(file, io.BytesIO(head))
    elif (magic := int.from_bytes(head[:4], "little")) in _LLM_C:
        offset, dtype, tokens = 1024, _LLM_C[magic], int.from_bytes(head[8:12], "little")
    else:
        _refuse_too_narrow(file, head, np.dtype(dtype))
    whole, rest = divmod(file.size - offset, np.dtype(dtype).itemsize)
    if rest or tokens not in (None, whole):
        raise ConfigError(f"{file.url} is cut off, or holds something else than tokens of {np.dtype(dtype)}.")
    return offset, dtype, whole, zlib.crc32(tail, zlib.crc32(head))


def _npy_header(file: File, head: io.BytesIO) -> tuple[int, str, int]:
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read(head)
    except ValueError as error:
        raise ConfigError(f"{file.url} is no .npy file: {error}") from None
    if dtype.kind not in "iu" or by_column:
        raise ConfigError(
            f"{file.url} must hold whole numbers, row by row, but has {dtype} or Fortran's order."
        )
    return head.tell(), dtype.str, math.prod(shape)


def _refuse_too_narrow(file: File, head: bytes, dtype: np.dtype) -> None:
    """Wider numbers would read as tokens too, every other one of them 0 or nearly so."""
    tokens = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
    if len(tokens) >= 256 and tokens[1::2].max() < 8 <= tokens[::2].max():
        raise ConfigError(
            f"Read as {dtype}, every other token of {file.url} is about 0. Give its real type, such as "
            f"dtype='uint{16 * dtype.itemsize}'."
        )
