"""`trainer.Shards`."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from trainer.streaming.files.listing import list_files
from trainer.streaming.formats.blocks import Record
from trainer.streaming.formats.records import RECORD_KINDS
from trainer.streaming.preparation.index import RecordIndex
from trainer.streaming.stream import Pattern, Stream


class Shards(Stream):
    """The records of Parquet, JSON Lines, text or WebDataset tar files, in a folder or under `s3://`.

    A record is a dict: a row, an object, `{"text": ...}`, or bytes by extension with `__key__`. `transform`
    makes a sample of it. With `columns` it has only those, and of Parquet no others are fetched.
    `full_shuffle` gives the order of any other dataset, for data that fits in each node's cache.
    """

    def __init__(
        self,
        pattern: Pattern,
        transform: Callable[[Record], Any] | None = None,
        *,
        columns: Sequence[str] | None = None,
        full_shuffle: bool = False,
    ) -> None:
        super().__init__(pattern, full_shuffle)
        self.transform = transform
        self.columns = None if columns is None else (columns,) if isinstance(columns, str) else tuple(columns)

    def _build_index(self) -> RecordIndex:
        return RecordIndex(list_files(self.patterns, RECORD_KINDS), self.columns)

    def _finish(self, stored: list[Any], places: list[tuple[int, int]]) -> list[Any]:
        if self.transform is None:
            return stored
        samples: list[Any] = []
        try:
            for record in stored:
                samples.append(self.transform(record))
        except Exception as error:
            number, position = places[len(samples)]
            error.add_note(f"That is {cast(RecordIndex, self._content.index).block(number).place(position)}.")
            raise
        return samples
