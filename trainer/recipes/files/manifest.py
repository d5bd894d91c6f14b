"""Reads JSON-lines, JSON and CSV manifests, whichever program saved them."""

import ast
import contextlib
import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.errors import ConfigError
from trainer.text import decode

_ALIASES = {
    "image": ("images", "frames", "file", "file_name", "filename", "path", "image_path"),
    "mask": ("masks", "label", "mask_path"),
    "caption": ("captions", "text"),
    "answer": ("answers",),
    "lr": ("lq",),
    "hr": ("gt",),
}
_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20


@dataclass(frozen=True, slots=True)
class Row:
    """One record. Each column holds one or more texts."""

    manifest: Path
    place: str
    cells: Mapping[str, tuple[str, ...]]

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.manifest}, {self.place}: {problem}")

    def paths(self, column: str, root: Path | None = None) -> list[Path]:
        """What the column names, relative to `root` or else to the manifest."""
        base = root or self.manifest.parent
        paths = []
        for name in self.cells[column]:
            spellings = (base / name, base / name.replace("\\", "/"))
            if not (path := next(filter(_exists, spellings), None)):
                raise self.error(f"{spellings[0]} does not exist")
            paths.append(path)
        return paths

    def file(self, column: str) -> Path:
        path, *others = self.paths(column)
        if others or path.is_dir():
            raise self.error(f"{column} must name one file")
        return path

    def text(self, column: str) -> str:
        text, *others = self.cells[column]
        if others:
            raise self.error(f"{column} must be one text, not a list")
        return text


def read_manifest(path: Path, columns: Sequence[str]) -> list[Row]:
    """The rows, each with a value in every one of `columns`. Other columns are left out."""
    rows = [_row(path, place, record, columns) for place, record in _records(path, columns)]
    if not rows:
        raise ConfigError(f"{path} has no rows")
    return rows


def has_columns(path: Path, columns: Sequence[str]) -> bool:
    """Whether `path` is a manifest whose first row has them all."""
    try:
        _, record = next(_records(path, columns))
    except (ConfigError, StopIteration):
        return False
    return isinstance(record, dict) and all(find_key(name, list(map(_plain, record))) for name in columns)


def _records(path: Path, columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    text = _read_text(path)
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith("{")
    return _json_records(text, path) if is_json else _csv_records(text, path, columns)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise ConfigError(f"The manifest {path.absolute()} cannot be read: {error.strerror}") from None
    with contextlib.suppress(UnicodeDecodeError):
        text = decode(data, otherwise="cp1252")  # What Excel on Windows means by plain "CSV".
        if "\0" not in text:
            return re.sub(r"\r+\n|\r", "\n", text).removesuffix("\x1a")
    raise ConfigError(f"{path} is not a text file. Save it as CSV or JSON lines, in UTF-8.")


def _json_records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Takes one object after another, on one line or several, or a list of them."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s\ufeff]*")
    position, line = 0, 1
    while (blank := gap.match(text, position)) and (start := blank.end()) < len(text):
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
        if isinstance(value, list):
            yield from ((f"entry {number}", entry) for number, entry in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, position)


def _csv_records(text: str, path: Path, columns: Sequence[str]) -> Iterator[tuple[str, Any]]:
    lines = list(io.StringIO(text))
    skipped, delimiter, header = _find_header(lines, path, columns)
    for column in columns:
        if header.count(find_key(column, header) or column) > 1:
            raise ConfigError(f"{path}, line {skipped}: two columns are called {column}")
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"line {skipped + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"more cells than the header has. Put quotes around text with {delimiter!r}")
            if any(map(str.strip, cells)) and list(map(_plain, cells)) != header:
                yield place, dict(zip(header, map(_csv_value, cells), strict=False))
            place = f"line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        raise ConfigError(f"{path}, {place}: not valid CSV: {error}") from None


def _csv_value(cell: str) -> Any:
    """pandas writes a list into a cell as Python would print it."""
    if cell.startswith(("['", '["')) and cell.endswith("]"):
        with contextlib.suppress(SyntaxError, ValueError, TypeError):
            return ast.literal_eval(cell)
    return cell


def _find_header(lines: list[str], path: Path, columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The delimiter is the one that splits an early line into the expected names."""
    for number, line in enumerate(lines[:_MOST_TITLE_ROWS], 1):
        splits = {
            mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in _DELIMITERS
        }
        for delimiter, cells in splits.items():
            header = list(map(_plain, cells))
            if all(find_key(column, header) for column in columns):
                return number, delimiter, header
    first = next((line.strip() for line in lines if line.strip()), "")
    raise ConfigError(f"{path} needs a header row with {', '.join(columns)}, but starts with {first[:80]!r}")


def _row(path: Path, place: str, record: Any, columns: Sequence[str]) -> Row:
    cells: dict[str, tuple[str, ...]] = {}
    row = Row(path, place, cells)
    if not isinstance(record, dict):
        raise row.error(f"expected an object with {', '.join(columns)}")
    record = {_plain(key): value for key, value in record.items()}
    for column in columns:
        value = record.get(find_key(column, list(record)))
        items = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
        if any(isinstance(item, list | dict) for item in items):
            raise row.error(f"{column} must be a text or a list of texts")
        cells[column] = tuple(filter(None, (str(item).strip() for item in items)))
        if not cells[column]:
            raise row.error(f"{column} is missing or empty")
    return row


def find_key(column: str, keys: list[str]) -> str | None:
    return next((name for name in (column, *_ALIASES.get(column, ())) if name in keys), None)


def _plain(key: str) -> str:
    return re.sub(r"[\s\-]+", "_", key.replace("\ufeff", "").strip().casefold())


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):  # Text in the wrong column can be too long for a file name.
        return False
