"""Nested state as safetensors files that are built and read in place.

The safetensors library copies on both ways, which would double the memory and the stall of a save. So the
header is written here, and tensors are views of the very buffer that gets uploaded or was downloaded.
"""

import json
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from trainer.errors import ConfigError
from trainer.tensors.codec import flatten, unflatten
from trainer.tensors.pinning import pinned_bytes

LARGEST_SHARD = 64 * 2**20
"""Small enough that hashing one shard overlaps the transfer of others. One tensor is never split."""
SMALLEST_SHARD = 2**20

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


@dataclass(frozen=True)
class Shard:
    """One file's worth of live tensors, not yet copied."""

    header: bytes
    tensors: Mapping[str, Tensor]
    size: int

    def allocate(self, *, pinned: bool = False) -> Tensor:
        return pinned_bytes(self.size) if pinned else torch.empty(self.size, dtype=torch.uint8)

    def copy_into(self, buffer: Tensor) -> Tensor:
        """From a GPU into pinned memory the copy is asynchronous."""
        offset, pinned = len(self.header), buffer.is_pinned()
        as_bytes(buffer)[:offset] = self.header
        for tensor in self.tensors.values():
            view = buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            view.copy_(tensor, non_blocking=pinned)
            offset += tensor.nbytes
        return buffer

    def pack(self) -> Tensor:
        return self.copy_into(self.allocate())


class Contents(NamedTuple):
    skeleton: Any
    """None in all but a state's first shard."""
    tensors: dict[str, Tensor]
    rows: dict[str, list[int]]
    """Of each tensor that is a piece of a larger one: its first row in that one, and that one's rows."""


def rows_of(total: int, part: int, parts: int) -> range:
    """All parts are equally long, so the last ones may reach past the end."""
    each = -(-total // parts)
    return range(part * each, (part + 1) * each)


def split(state: Any, parts: int = 1, apart: Iterable[Sequence[str]] = ()) -> list[Shard]:
    """Shards for `parts` workers to share. The first is the skeleton alone, so the rest keep their size.

    Each list of names in `apart` gets a shard to itself, and those come last.
    """
    skeleton, tensors = flatten(state)
    last = [{name: tensors.pop(name) for name in names if name in tensors} for names in apart]
    return [_shard({}, {"state": skeleton}), *(_shard(one, None) for one in (*_even(tensors, parts), *last))]


def split_rows(
    state: Any, rows: Mapping[str, int], part: int, parts: int, sharers: int
) -> tuple[list[Shard], list[Shard]]:
    """Shards of what all parts have, and of this part's pieces. `rows` tells how long each whole one is."""
    skeleton, tensors = flatten(state)
    places = {name: (rows_of(rows[name], part, parts).start, rows[name]) for name in tensors if name in rows}
    pieces = {name: tensors.pop(name)[: max(0, total - first)] for name, (first, total) in places.items()}
    common = [_shard({}, {"state": skeleton}), *(_shard(one, None) for one in _even(tensors, sharers))]
    return common, [
        _shard(one, {"rows": {name: places[name] for name in one}}) for one in _even(pieces, sharers)
    ]


def grouped(tensors: Mapping[str, Tensor], limit: int) -> list[dict[str, Tensor]]:
    """In order, with up to `limit` bytes or one tensor in each."""
    groups: list[dict[str, Tensor]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if filled and filled + tensor.nbytes > limit:
            groups.append({})
            filled = 0
        groups[-1][name] = tensor
        filled += tensor.nbytes
    return groups


def pack(state: Any) -> Tensor:
    """All of `state` in one buffer. It is padded, so that several side by side keep their tensors aligned."""
    skeleton, tensors = flatten(state)
    shard = _shard(tensors, {"state": skeleton})
    buffer = torch.empty(shard.size + -shard.size % 64, dtype=torch.uint8)
    buffer[shard.size :] = 0
    return shard.copy_into(buffer)


def join(buffers: Iterable[Tensor]) -> Any:
    """The state in these shards, whose tensors are whole. They are views of the buffers."""
    skeleton, tensors = None, dict[str, Tensor]()
    for found, views, _ in map(read, buffers):
        skeleton = skeleton if found is None else found
        tensors |= views
    return unflatten(skeleton, tensors)


def read(buffer: Tensor) -> Contents:
    data, tensors = as_bytes(buffer), dict[str, Tensor]()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(bytes(data[8:start]))
    metadata = {key: json.loads(text) for key, text in header.pop("__metadata__", {}).items()}
    for name, entry in header.items():
        begin, end = (start + offset for offset in entry["data_offsets"])
        tensors[name] = buffer[begin:end].view(DTYPES[entry["dtype"]]).view(entry["shape"])
    return Contents(metadata.get("state"), tensors, metadata.get("rows", {}))


def write(tensors: dict[str, Tensor], file: BinaryIO) -> None:
    """An ordinary file of weights. It empties `tensors`, so that each can be freed once it is written."""
    header, names = _header(tensors, {"format": "pt"})
    file.write(header)
    for name in names:
        file.write(as_bytes(tensors.pop(name).reshape(-1).view(torch.uint8)))


def assign(sizes: Sequence[int], workers: int) -> list[int]:
    """The worker of each shard, with about equal bytes for each."""
    loads, owners = [0] * workers, [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    return owners


def as_bytes(buffer: Tensor) -> memoryview:
    return buffer.numpy().data


def _even(tensors: Mapping[str, Tensor], parts: int) -> list[dict[str, Tensor]]:
    total = sum(tensor.nbytes for tensor in tensors.values())
    return grouped(tensors, min(max(total // (4 * parts), SMALLEST_SHARD), LARGEST_SHARD))


def _shard(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any] | None) -> Shard:
    header, names = _header(tensors, {key: json.dumps(value) for key, value in (metadata or {}).items()})
    size = len(header) + sum(tensor.nbytes for tensor in tensors.values())
    return Shard(header, {name: tensors[name] for name in names}, size)


def _header(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> tuple[bytes, list[str]]:
    """And the order of the tensors after it."""
    # The format allows no gaps, so only the order can keep every tensor aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    offset = 0
    for name in names:
        if (tensor := tensors[name]).dtype not in _DTYPE_NAMES:
            raise ConfigError(f"'{name}' is of type {tensor.dtype}, which safetensors cannot store.")
        span = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        offset += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return struct.pack("<Q", len(text)) + text, names
