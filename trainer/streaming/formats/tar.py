"""WebDataset: neighbouring members of a tar file that differ only in their extension are one record.

The headers are read here because `tarfile` takes a damaged one for the archive's end, and so would drop
records in silence.
"""

import io
import zlib
from collections.abc import Iterator

from trainer.streaming.formats.blocks import Record

_HEADER = 512
_END = bytes(_HEADER)
_FILES, _LINKS = b"0\x007", b"12S"


def tar_records(stream: io.BufferedReader, *, whole: bool) -> Iterator[tuple[Record, int, int]]:
    """Each with its checksum and the byte at which it ends."""
    record: Record = {}
    checksum = end = 0
    seen = set()
    for path, data, stop in _members(stream, whole):
        folder, slash, name = path.rpartition("/")
        stem, _, extension = name.partition(".")
        if not stem or not extension:
            continue  # Hidden, as macOS's ._ files are, or a LICENSE.
        key, extension = folder + slash + stem, extension.lower()
        if key != record.get("__key__"):
            if record:
                yield record, checksum, end
            if key in seen:
                raise ValueError(
                    f"{path}, at byte {end}, is apart from the other files of its record. Pack the archive "
                    "with tar --sort=name"
                )
            seen.add(key)
            record, checksum = {"__key__": key}, 0
        if extension in record:
            raise ValueError(f"{path}, at byte {end}, is there twice")
        record[extension] = data
        checksum, end = zlib.crc32(data, zlib.crc32(path.encode(errors="surrogateescape"), checksum)), stop
    if record:
        yield record, checksum, end


def _members(stream: io.BufferedReader, whole: bool) -> Iterator[tuple[str, bytes, int]]:
    position, has_ended = 0, False
    extended: dict[bytes, bytes] = {}
    while header := stream.read(_HEADER):
        start, position, has_ended = position, position + _HEADER, _END.startswith(header)
        if has_ended:
            continue  # Another archive may have been appended.
        try:
            # Adding up a header takes longer than all the rest, and a block has a checksum of its own.
            if whole and sum(header) - sum(header[148:156]) + 8 * ord(" ") != _number(header[148:156]):
                raise ValueError
            size, kind = int(extended.get(b"size") or _number(header[124:136])), header[156]
        except (ValueError, IndexError):
            raise ValueError(f"there is no tar header at byte {start}") from None
        data = stream.read(size)
        position += len(data) + len(stream.read(-size % _HEADER))
        if len(data) < size:
            raise ValueError(f"it ends within the member at byte {start}")
        if kind == ord("x"):
            extended |= _pax_fields(data)
        elif kind == ord("L"):
            extended[b"path"] = data.rstrip(b"\0")
        elif kind != ord("K"):
            path = (extended.get(b"path") or _name(header)).decode(errors="surrogateescape")
            extended = {}
            if kind in _LINKS:
                raise ValueError(
                    f"{path}, at byte {start}, is a link or a sparse file. Pack the archive with "
                    "tar --dereference --hard-dereference"
                )
            if kind in _FILES:
                yield path, data, position
    if whole and position and not has_ended:
        raise ValueError(f"it is cut off at byte {position}")


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:]) if field[0] == 0x80 else int(field.strip(b"\0 ") or b"0", 8)


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    prefix = header[345:500].partition(b"\0")[0] if header[257:263] == b"ustar\0" else b""
    return prefix + b"/" + name if prefix else name


def _pax_fields(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each is `<its length> <key>=<value>\\n`."""
    while data:
        length, _, rest = data.partition(b" ")
        key, _, value = rest[: int(length) - len(length) - 2].partition(b"=")
        yield key, value
        data = data[max(1, int(length)) :]
