"""Images and texts in the records of Parquet or WebDataset files, which are streamed."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from trainer.errors import ConfigError
from trainer.recipes.files.decoding.images import EXTENSIONS, Embedded
from trainer.recipes.files.manifest import find_key
from trainer.streaming.formats.blocks import Record
from trainer.streaming.preparation.index import RecordIndex
from trainer.streaming.shards import Shards


def is_streamed(place: object) -> bool:
    pattern = r"s3://.*|.*\.(parquet|tar|tar\.gz|tgz|tar\.zst)"
    is_named_so = isinstance(place, str | Path) and re.fullmatch(pattern, str(place), re.IGNORECASE)
    return bool(is_named_so) and not Path(str(place)).is_dir()


class Fields:
    """A record's, under the names that a manifest's columns may have."""

    def __init__(self, record: Record, place: str) -> None:
        self._place, self._names = place, list(record)
        self._values: dict[str, Any] = {}
        for name, value in sorted(record.items()):
            # In a tar file, `a.jpg` is the image and `a.mask.png` the mask.
            role = (
                "image"
                if f".{name}" in EXTENSIONS
                else "caption"
                if name == "txt"
                else name.partition(".")[0]
            )
            if value is not None and (name == "txt" or role not in self._values):
                self._values[role.casefold()] = value
            elif value is not None and role == "image":
                raise ConfigError(f"There are two images in {place}. Name a mask NAME.mask.png, say.")

    def has(self, role: str) -> bool:
        return find_key(role, list(self._values)) is not None

    def images(self, role: str) -> tuple[Embedded, ...]:
        found: list[Any] = [one.get("bytes") if isinstance(one, dict) else one for one in self._all(role)]
        if not all(isinstance(one, bytes) for one in found):
            raise ConfigError(f"The {role} in {self._place} must be a file's bytes, and not a path.")
        return tuple(Embedded(f"the {role} in {self._place}", data) for data in found)

    def texts(self, role: str) -> tuple[str, ...]:
        try:
            if not self.has(role) and isinstance(self._values.get("json"), bytes):
                self._values = dict(json.loads(self._values["json"])) | self._values
            found = [one.decode("utf-8-sig") if isinstance(one, bytes) else one for one in self._all(role)]
        except (ValueError, TypeError) as error:
            raise ConfigError(f"The {role} in {self._place} cannot be read: {error}") from None
        texts = tuple(filter(None, (str(one).strip() for one in found if one is not None)))
        if not texts or any(isinstance(one, dict | list) for one in found):
            raise ConfigError(f"The {role} in {self._place} must be a text or a list of texts.")
        return texts

    def _all(self, role: str) -> list[Any]:
        value = self._values.get(find_key(role, list(self._values)) or "", [])
        if value == []:
            raise ConfigError(f"There is no {role} in {self._place}, which has {', '.join(self._names)}.")
        return value if isinstance(value, list) else [value]


class Records(Shards):
    """What `read` makes of each one's fields."""

    def __init__(self, place: object, read: Callable[[Fields], Any]) -> None:
        super().__init__(str(place))
        self._read = read

    def _finish(self, stored: list[Any], places: list[tuple[int, int]]) -> list[Any]:
        index = cast(RecordIndex, self._content.index)
        return [
            self._read(Fields(record, index.block(number).place(position)))
            for record, (number, position) in zip(stored, places, strict=True)
        ]
