"""Files of predictions. Workers encode their batches, and one process writes them in order."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from trainer.errors import ConfigError, extra
from trainer.offline.outputs import Columns
from trainer.run.journal import finite_or_none

_ROW_GROUP_BYTES = 32 * 2**20
_MOST_BATCHES_IN_A_GROUP = 2000


class Format(NamedTuple):
    encode: Callable[[Columns], Any]
    write: Callable[[Iterable[Any], BinaryIO], None]


def format_of(path: Path) -> Format:
    if path.suffix.lower() == ".parquet":
        with extra("streaming"):
            import pyarrow.parquet  # noqa: F401

        return Format(_as_table, _write_tables)
    return Format(_as_lines, lambda lines, file: file.writelines(lines))


def _as_lines(columns: Columns) -> bytes:
    lists = [column.tolist() if isinstance(column, np.ndarray) else column for column in columns.values()]
    rows = (finite_or_none(dict(zip(columns, row, strict=True))) for row in zip(*lists, strict=True))
    try:
        return "".join(f"{json.dumps(row)}\n" for row in rows).encode()
    except TypeError as error:
        raise ConfigError(f"A prediction must be made of numbers, text, lists and dicts: {error}.") from None


def _as_table(columns: Columns) -> Any:
    import pyarrow as pa

    def as_array(column: Any) -> Any:
        if not isinstance(column, np.ndarray) or column.ndim == 1:
            return pa.array(column)
        # Lists of any length, since batches may be padded to different ones.
        offsets = np.arange(len(column) + 1, dtype=np.int32) * column.shape[1]
        inner = column.reshape(len(column) * column.shape[1], *column.shape[2:])
        return pa.ListArray.from_arrays(offsets, as_array(inner))

    try:
        return pa.table({name: as_array(column) for name, column in columns.items()})
    except pa.ArrowException as error:
        raise ConfigError(f"A column must hold one kind of number, text, list or dict: {error}") from None


def _write_tables(tables: Iterable[Any], file: BinaryIO) -> None:
    """The first row group decides the columns' types."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    writer: Any = None
    try:
        for group in _row_groups(tables):
            known = [writer.schema.empty_table()] if writer else []
            table = pa.concat_tables([*known, *group], promote_options="permissive")
            writer = writer or pq.ParquetWriter(file, table.schema)
            writer.write_table(table.cast(writer.schema))
    except (pa.ArrowException, ValueError) as error:
        raise ConfigError(
            f"The batches' columns differ, which Parquet cannot hold: {error}\n"
            "Write a .jsonl file, or one set at a time with --data val_data/NAME."
        ) from None
    finally:
        if writer:
            writer.close()


def _row_groups(tables: Iterable[Any]) -> Iterable[list[Any]]:
    group, size = [], 0
    for table in tables:
        group.append(table)
        if (size := size + table.nbytes) >= _ROW_GROUP_BYTES or len(group) == _MOST_BATCHES_IN_A_GROUP:
            yield group
            group, size = [], 0
    if group:
        yield group
