"""A block of a file of records, whichever kind that is."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from trainer.errors import ConfigError
from trainer.streaming.files.listing import kind_of
from trainer.streaming.files.reading import File
from trainer.streaming.formats import parquet, sequential
from trainer.streaming.formats.blocks import Json, Record, Span, Undecoded, decoded, parsed

RECORD_KINDS = ("parquet", "json", "text", "tar")


def scan(file: File, block_size: int) -> list[Span]:
    return list((parquet if kind_of(file) == "parquet" else sequential).scan(file, block_size))


class RecordBlock(NamedTuple):
    file: File
    span: Span
    first: int
    """How many of the file's records come before it."""
    columns: tuple[str, ...] | None

    @property
    def records(self) -> int:
        return self.span.records

    @property
    def size(self) -> int:
        return self.span.size

    def place(self, position: int) -> str:
        return f"record {self.first + position + 1} of {self.file.url}"

    def unpack(self) -> Iterator[Any]:
        records: Iterator[Record | Json | Undecoded]
        if kind_of(self.file) == "parquet":
            records = parquet.unpack(self.file, self.span, self.columns)
        else:
            records = sequential.unpack(self.file, self.span)
        count, expected = 0, self.records
        for count, record in enumerate(records, start=1):
            if count > expected:
                break
            yield record if self.columns is None else self._narrowed(record, self.columns, count - 1)
        if count != expected:
            raise self.file.changed()

    def _narrowed(self, stored: Record | Json | Undecoded, columns: tuple[str, ...], position: int) -> Record:
        try:
            record = parsed(stored) if isinstance(stored, Json) else stored
        except ValueError:
            raise self.file.changed() from None
        record = decoded(*record) if isinstance(record, tuple) else record
        try:
            return {name: record[name] for name in columns}
        except KeyError as error:
            found = ", ".join(record) or "nothing"
            raise ConfigError(f"There is no {error} in {self.place(position)}, which has {found}.") from None
