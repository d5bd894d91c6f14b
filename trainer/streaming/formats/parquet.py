"""Parquet. Its footer is its index, and a block is one row group, or several small ones."""

import contextlib
import functools
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from trainer.errors import ConfigError
from trainer.streaming.files.reading import File, FileReader, read_range
from trainer.streaming.formats.arrow import pyarrow
from trainer.streaming.formats.blocks import Span, Undecoded

_FOOTERS_PER_BLOCK = 16
"""Reading a block may take its file's footer too, which must stay a small share of the traffic."""
_ROWS_AT_ONCE = 512


def scan(file: File, block_size: int) -> Iterator[Span]:
    if not file.size:
        return
    metadata, checksum = _footer(file)
    start = rows = size = stored = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        rows, size = rows + group.num_rows, size + group.total_byte_size
        stored += sum(map(len, _column_ranges(group)))
        is_full = stored >= max(block_size, _FOOTERS_PER_BLOCK * metadata.serialized_size)
        if rows and (is_full or number + 1 == metadata.num_row_groups):
            yield Span(start, number + 1, rows, size, checksum)
            start, rows, size, stored = number + 1, 0, 0, 0


def unpack(file: File, span: Span, columns: Sequence[str] | None) -> Iterator[Undecoded]:
    metadata, checksum = _footer(file)
    if checksum != span.checksum:
        raise file.changed()
    groups = [number for number in range(span.start, span.stop) if metadata.row_group(number).num_rows]
    reader = FileReader(file)
    table = pyarrow().parquet.ParquetFile(
        reader, metadata=metadata, pre_buffer=False, page_checksum_verification=True
    )
    # The caller explains a missing column, with all that there are.
    if columns is None or not set(columns) < set(table.schema_arrow.names):
        ranges = [one for number in groups for one in _column_ranges(metadata.row_group(number))]
        reader.hold(min(one.start for one in ranges), max(one.stop for one in ranges))
        columns = None
    for number in groups:
        with _explained(file, f"row group {number}"):
            for batch in table.iter_batches(_ROWS_AT_ONCE, [number], columns, use_threads=False):
                yield from _rows_of(batch)


def _rows_of(batch: Any) -> Iterator[Undecoded]:
    arrow = pyarrow()
    batch.validate(full=True)
    binary = {arrow.string(): arrow.binary(), arrow.large_string(): arrow.large_binary()}
    columns = [
        column.view(binary[column.type]) if column.type in binary else column for column in batch.columns
    ]
    texts = tuple(dict.fromkeys(field.name for field in batch.schema if field.type in binary))
    return zip(arrow.record_batch(columns, batch.schema.names).to_pylist(), itertools.repeat(texts))


@functools.lru_cache(maxsize=128)
def _footer(file: File) -> tuple[Any, int]:
    end = read_range(file, max(0, file.size - 8), file.size)
    if not end.endswith(b"PAR1"):
        raise ConfigError(
            f"{file.url} does not end as a Parquet file does. It is cut off, or something else."
        )
    footer = read_range(file, max(0, file.size - 8 - int.from_bytes(end[:4], "little")), file.size)
    with _explained(file, "its footer"):
        return pyarrow().parquet.read_metadata(pyarrow().BufferReader(footer)), zlib.crc32(footer)


def _column_ranges(group: Any) -> Iterator[range]:
    for column in map(group.column, range(group.num_columns)):
        start = column.dictionary_page_offset or column.data_page_offset
        yield range(start, start + column.total_compressed_size)


@contextlib.contextmanager
def _explained(file: File, place: str) -> Iterator[None]:
    try:
        yield
    except (pyarrow().ArrowInvalid, pyarrow().ArrowNotImplementedError, OSError, UnicodeError) as error:
        raise ConfigError(f"{file.url}: {place} cannot be read ({error}). Mend the file.") from None
