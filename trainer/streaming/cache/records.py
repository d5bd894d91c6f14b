"""A cached block: a table, then each record by itself. So any one is two small reads away, in any format.

Records are marshalled, which is quick and runs no code. Their checksums find a file that a power cut has
left half written, which is then fetched again.
"""

import functools
import itertools
import marshal
import os
import struct
import zlib
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

from trainer.streaming import settings
from trainer.streaming.cache.folder import CacheFolder
from trainer.streaming.formats.arrow import pyarrow
from trainer.streaming.formats.blocks import Block

_ENTRY = struct.Struct("<QII")
"""A record's offset, length and checksum."""
_MARSHAL_VERSION = 4
_ARROW = b"\xff"
"""How an Arrow stream starts, and nothing that is marshalled."""
_RECORDS_AT_ONCE = 256


def read(name: str, positions: Iterable[tuple[int, int]], block: Callable[[int], Block]) -> list[Any]:
    """The record at each block number and position, of the blocks that are cached under that name."""
    cache, records = folder(), []
    for number, position in positions:
        key = f"{name}-{number}"
        if (descriptor := cache.open(key)) is None or (data := _take(descriptor, position)) is None:
            if descriptor is not None:
                cache.discard(key)
            if (data := _take(_fill(key, block(number)), position)) is None:
                raise OSError(f"The cache does not give back what was written to it: {key}")
        records.append(_from_arrow(data) if data[:1] == _ARROW else marshal.loads(data))
    return records


def fetch(name: str, number: int, block: Block) -> None:
    descriptor = folder().open(key := f"{name}-{number}")
    os.close(_fill(key, block) if descriptor is None else descriptor)


def folder() -> CacheFolder:
    return _folder_for(settings.current())


@functools.lru_cache(maxsize=1)
def _folder_for(current: settings.Settings) -> CacheFolder:
    return CacheFolder(current.streaming)


def _take(descriptor: int, position: int) -> bytes | None:
    try:
        entry = os.pread(descriptor, _ENTRY.size, position * _ENTRY.size)
        offset, length, checksum = _ENTRY.unpack(entry.ljust(_ENTRY.size, b"\0"))
        data = os.pread(descriptor, length, offset % 2**62)
    finally:
        os.close(descriptor)
    return data if data and zlib.crc32(data) == checksum else None


def _fill(key: str, block: Block) -> int:
    table_size = block.records * _ENTRY.size

    def write(file: BinaryIO) -> None:
        packed, written, offset = map(_packed, block.unpack()), 0, file.seek(table_size)
        while some := list(itertools.islice(packed, _RECORDS_AT_ONCE)):
            *starts, offset = itertools.accumulate(map(len, some), initial=offset)
            table = b"".join(map(_ENTRY.pack, starts, map(len, some), map(zlib.crc32, some)))
            file.write(b"".join(some))
            written += os.pwrite(file.fileno(), table, written)

    return folder().fill(key, table_size + block.size, write)


def _packed(record: Any) -> bytes:
    try:
        return marshal.dumps(record, _MARSHAL_VERSION)
    except ValueError:  # Parquet's times and decimals.
        return _to_arrow(record)


def _to_arrow(record: Any) -> bytes:
    arrow = pyarrow()
    row, sink = arrow.RecordBatch.from_pylist([record]), arrow.BufferOutputStream()
    with arrow.ipc.new_stream(sink, row.schema) as stream:
        stream.write(row)
    return bytes(sink.getvalue())


def _from_arrow(data: bytes) -> Any:
    return pyarrow().ipc.open_stream(data).read_next_batch().to_pylist()[0]
