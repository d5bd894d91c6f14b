"""The tensors of someone else's safetensors file, of which only the rows that are asked for get read."""

import json
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType

import torch
from torch import Tensor

from trainer.tensors.shards import DTYPES, as_bytes

Read = Callable[[range], bytes]
"""Gives the bytes that the file has there."""
_LARGEST_HEADER, _LARGEST_READ = 100_000_000, 16 * 2**20
"""The first is the format's own limit."""


class DamagedFile(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Stored:
    read: Read
    offset: int
    shape: torch.Size
    dtype: torch.dtype

    def __getitem__(self, rows: slice | EllipsisType) -> Tensor:
        shape, start = self.shape, self.offset
        if isinstance(rows, slice):
            span = range(shape[0])[rows]
            start += span.start * math.prod(shape[1:]) * self.dtype.itemsize
            shape = torch.Size([len(span), *shape[1:]])
        tensor = torch.empty(shape, dtype=self.dtype)
        memory = as_bytes(tensor.view(-1).view(torch.uint8))
        for done in range(0, len(memory), _LARGEST_READ):
            part = memory[done : done + _LARGEST_READ]
            part[:] = _exactly(self.read, start + done, len(part))
        return tensor


def tensors_in(read: Read) -> dict[str, Stored]:
    (length,) = struct.unpack("<Q", _exactly(read, 0, 8))
    if length > _LARGEST_HEADER:
        raise DamagedFile
    found = {}
    try:
        for name, entry in json.loads(_exactly(read, 8, length)).items():
            if name != "__metadata__":
                (begin, end), shape = entry["data_offsets"], torch.Size(entry["shape"])
                found[name] = Stored(read, 8 + length + begin, shape, DTYPES[entry["dtype"]])
                if begin < 0 or end - begin != shape.numel() * found[name].dtype.itemsize:
                    raise DamagedFile
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise DamagedFile from error
    return found


def _exactly(read: Read, start: int, length: int) -> bytes:
    if len(data := read(range(start, start + length))) != length:
        raise DamagedFile
    return data
