"""A cached block: a table, then each record by itself. So any one is one small read away, in any format.

A record is JSON or marshalled, which is quick and runs no code. Its checksum finds a file that a power cut
has left half written, which is then fetched again.
"""

import functools
import itertools
import marshal
import mmap
import os
import resource
import struct
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

from trainer.streaming import settings
from trainer.streaming.cache.folder import CacheFolder, Opened
from trainer.streaming.formats.arrow import pyarrow
from trainer.streaming.formats.blocks import Block, Json, decoded, parsed

_ENTRY = struct.Struct("<QII")
"""A record's offset, length and checksum."""
_MARSHAL_VERSION = 2
"""Later ones look for repeated objects, which takes longer than it saves."""
_JSON, _ARROW = ord("{"), 0xFF
"""How they start. What is marshalled here starts otherwise."""
_RECORDS_AT_ONCE = 256
_OPEN_FOR_SECONDS, _OPEN_FOR_READS = 1.0, 16384
"""Opening a block marks it as used, and an evicted one takes room until it is closed."""


class _CachedBlock:
    def __init__(self, file: Opened) -> None:
        self._file = file
        end_of_table = int.from_bytes(os.pread(file.descriptor, 8, 0), "little")
        is_sound = 0 < end_of_table <= file.size
        self._table = mmap.mmap(file.descriptor, end_of_table, prot=mmap.PROT_READ) if is_sound else b""

    def take(self, position: int) -> bytes | None:
        """None if it is damaged."""
        try:
            offset, length, checksum = _ENTRY.unpack_from(self._table, position * _ENTRY.size)
        except struct.error:
            return None
        data = os.pread(self._file.descriptor, length, offset) if offset + length <= self._file.size else b""
        return data if zlib.crc32(data) == checksum else None


class BlockCache:
    def __init__(self, folder: CacheFolder) -> None:
        self.folder = folder
        self._open: dict[tuple[str, int], _CachedBlock] = {}
        self._opened_at, self._reads = 0.0, 0
        # Each takes two descriptors.
        self._most_open = max(1, min(1024, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 6))

    def read(self, name: str, places: Sequence[tuple[int, int]], block: Callable[[int], Block]) -> list[Any]:
        """The record at each block number and position, of the blocks that are cached under that name."""
        found = []
        for start in range(0, len(places), self._most_open):
            some = places[start : start + self._most_open]
            blocks = self._opened(name, some, block)
            found += [
                blocks[at].take(position) or self._mend(name, at, block(at), position)
                for at, position in some
            ]
        return list(map(_unpacked, found))

    def fetch(self, name: str, number: int, block: Callable[[int], Block], *, wait: bool) -> Opened | None:
        """None if another process is at it, unless it is to `wait`."""
        if file := self.folder.open(key := f"{name}-{number}"):
            return file
        size = (whole := block(number)).records * _ENTRY.size + whole.size
        return self.folder.fill(key, size, functools.partial(_write, whole), wait=wait)

    def _opened(
        self, name: str, places: Sequence[tuple[int, int]], block: Callable[[int], Block]
    ) -> dict[int, _CachedBlock]:
        self._reads += len(places)
        is_old = self._reads > _OPEN_FOR_READS or time.monotonic() - self._opened_at > _OPEN_FOR_SECONDS
        if is_old or len(self._open) > self._most_open:
            self._open, self._opened_at, self._reads = {}, time.monotonic(), 0
        held, numbers = self._open, dict(places)
        # First what no other process is fetching, which is better than waiting for one that is.
        for wait in (False, True):
            for number in [number for number in numbers if (name, number) not in held]:
                if file := self.fetch(name, number, block, wait=wait):
                    held[name, number] = _CachedBlock(file)
        return {number: held[name, number] for number in numbers}

    def _mend(self, name: str, number: int, block: Block, position: int) -> bytes:
        self._open = {}
        for _ in range(2):  # Another reader may have mended it already.
            file = self.fetch(name, number, lambda _: block, wait=True)
            if data := file and _CachedBlock(file).take(position):
                return data
            self.folder.discard(f"{name}-{number}")
        raise OSError(f"{self.folder.path} does not give back what was written to it")


def block_cache() -> BlockCache:
    return _cache_for(settings.current())


@functools.lru_cache(maxsize=1)
def _cache_for(current: settings.Settings) -> BlockCache:
    return BlockCache(CacheFolder(current.streaming))


def _write(block: Block, file: BinaryIO) -> None:
    packed, written, offset = map(_packed, block.unpack()), 0, file.seek(block.records * _ENTRY.size)
    while some := list(itertools.islice(packed, _RECORDS_AT_ONCE)):
        *starts, offset = itertools.accumulate(map(len, some), initial=offset)
        table = b"".join(map(_ENTRY.pack, starts, map(len, some), map(zlib.crc32, some)))
        file.write(b"".join(some))
        written += os.pwrite(file.fileno(), table, written)


def _packed(record: Any) -> bytes:
    if type(record) is Json:
        return record
    try:
        return marshal.dumps(record if type(record) is tuple else (record, ()), _MARSHAL_VERSION)
    except ValueError:  # Parquet's times and decimals.
        arrow = pyarrow()
        row, sink = arrow.RecordBatch.from_pylist([decoded(*record)]), arrow.BufferOutputStream()
        with arrow.ipc.new_stream(sink, row.schema) as stream:
            stream.write(row)
        return bytes(sink.getvalue())


def _unpacked(data: Any) -> Any:
    if data[0] == _JSON:
        return parsed(data)
    if data[0] == _ARROW:
        return pyarrow().ipc.open_stream(data).read_next_batch().to_pylist()[0]
    return decoded(*marshal.loads(data))
