"""Files that are read from front to back. One scan checks every record and notes where blocks end."""

import io
from collections.abc import Iterator

from trainer.errors import ConfigError
from trainer.streaming.files.listing import compression_of, kind_of
from trainer.streaming.files.reading import LARGEST_READ, File, FileReader
from trainer.streaming.formats import lines, tar
from trainer.streaming.formats.arrow import pyarrow
from trainer.streaming.formats.blocks import Json, Record, Span

_MODULUS = 2**61 - 1


def scan(file: File, block_size: int) -> Iterator[Span]:
    """A compressed file is one block, since reading cannot start in its middle. So is one in UTF-16."""
    start = end = records = checksum = 0
    try:
        stream = _opened(file, 0, file.size)
        is_one_block = bool(compression_of(file)) or lines.is_utf16(stream)
        for _, own, end in _parsed(file, stream, whole=True):
            records, checksum = records + 1, _folded(checksum, own)
            if end - start >= block_size and not is_one_block:
                yield Span(start, end, records, end - start, checksum)
                start, records, checksum = end, 0, 0
    except ValueError as error:
        raise ConfigError(f"{file.url}: {error}. Mend the file, or leave it out.") from None
    except OSError as error:
        raise ConfigError(
            f"{file.url} cannot be unpacked beyond byte {end} of its content ({error}). Mend the file, or "
            "leave it out."
        ) from None
    if records:
        yield Span(start, file.size if is_one_block else end, records, end - start, checksum)


def unpack(file: File, span: Span) -> Iterator[Record | Json]:
    """The scan has passed these records, so whatever is wrong with them has happened since."""
    checksum = 0
    try:
        for record, own, _ in _parsed(file, _opened(file, span.start, span.stop), whole=False):
            checksum = _folded(checksum, own)
            yield record
    except (ValueError, OSError):
        raise file.changed() from None
    if checksum != span.checksum:
        raise file.changed()


def _opened(file: File, start: int, stop: int) -> io.BufferedReader:
    stream: io.BufferedReader = io.BufferedReader(FileReader(file, start, stop, ahead=LARGEST_READ), 2**16)
    if compression := compression_of(file):
        return io.BufferedReader(pyarrow().CompressedInputStream(stream, compression), 2**20)
    return stream


def _parsed(
    file: File, stream: io.BufferedReader, *, whole: bool
) -> Iterator[tuple[Record | Json, int, int]]:
    if kind_of(file) == "tar":
        return tar.tar_records(stream, whole=whole)
    return lines.json_records(stream, check=whole) if kind_of(file) == "json" else lines.text_records(stream)


def _folded(checksum: int, own: int) -> int:
    return (checksum * 1_000_003 + own + 1) % _MODULUS
