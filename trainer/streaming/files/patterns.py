"""Which files a pattern names. The rules are a shell's, in a folder and in a bucket alike."""

import fnmatch
import glob
import itertools
import math
import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from trainer.config.values import check_location, is_url
from trainer.errors import ConfigError
from trainer.storage import StorageError
from trainer.streaming.files.outages import outlast
from trainer.streaming.files.reading import File, bucket_of

MOST_EXPANSIONS = 1_000_000
_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?[]")


class Match(NamedTuple):
    files: list[File]
    is_loose: bool
    """Whether it says nothing of their kind, as a folder does, and so may take in a README."""


def normalized(pattern: str | os.PathLike[str]) -> str:
    try:
        checked = check_location(os.fspath(pattern).replace("?", "*"))
    except ValueError as error:
        raise ConfigError(f"A pattern of data files {error}.") from None
    return "s3://" + os.fspath(pattern)[len("s3://") :] if is_url(checked) else os.fspath(pattern)


def find(pattern: str, patience: float) -> Match:
    """Sorted by name. Every alternative in braces must exist, since a missing shard would go unnoticed."""
    place = _Bucket(pattern, patience) if is_url(pattern) else _Folder()
    if not is_url(pattern):
        pattern = str(Path(pattern).expanduser().absolute())
    matches = []
    for one in [pattern] if place.exactly(pattern).files else _expanded(pattern):
        found = place.exactly(one)
        if not found.files and _WILDCARD.search(one):
            found = Match(place.matching(one), is_loose=one.endswith("*"))
        if not found.files:
            raise ConfigError(f"No file matches {one}")
        matches.append(found)
    return Match(
        [file for one in matches for file in sorted(one.files)], all(one.is_loose for one in matches)
    )


class _Folder:
    def exactly(self, path: str) -> Match:
        if os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
            return Match(self.matching(f"{glob.escape(path)}/**"), is_loose=True)
        return Match(self.matching(glob.escape(path)), is_loose=False)

    def matching(self, pattern: str) -> list[File]:
        files = []
        for path in glob.iglob(pattern, recursive=True):  # noqa: PTH207 (Path's follows no links)
            try:
                found = Path(path).stat()
                if stat.S_ISDIR(found.st_mode):
                    os.scandir(path).close()  # glob passes over a folder that it may not read.
            except OSError as error:
                raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
            if stat.S_ISREG(found.st_mode):
                files.append(File(path, found.st_size, str(found.st_mtime_ns), found.st_ctime_ns))
        return files


class _Bucket:
    def __init__(self, pattern: str, patience: float) -> None:
        start = re.split(r"[*?[{]", pattern)[0]
        bucket, prefix = bucket_of(start if start.count("/") > 2 else pattern)
        try:
            objects = outlast(lambda: bucket.objects(prefix), remote=True, patience=patience)
        except StorageError as error:
            if error.is_passing:
                raise
            raise ConfigError(f"The data cannot be found: {error}") from None
        self._files = {(url := f"{bucket.url}/{key}"): File(url, size, tag) for key, size, tag in objects}
        self._folders = {url[: slash.start()] for url in self._files for slash in re.finditer("/", url)}

    def exactly(self, url: str) -> Match:
        if url in self._files:
            return Match([self._files[url]], is_loose=False)
        folder = url.rstrip("/")
        return Match(self.matching(f"{glob.escape(folder)}/**") if folder in self._folders else [], True)

    def matching(self, pattern: str) -> list[File]:
        return [file for url, file in self._files.items() if _matches(url.split("/"), pattern.split("/"))]


def _matches(names: Sequence[str], patterns: Sequence[str]) -> bool:
    if not names or not patterns:
        return not names and not patterns
    is_hidden = names[0].startswith(".") and not patterns[0].startswith(".")
    if patterns[0] == "**":
        deeper = not is_hidden and (_matches(names[1:], patterns) or len(names) == len(patterns) == 1)
        return deeper or _matches(names, patterns[1:])
    return not is_hidden and fnmatch.fnmatchcase(names[0], patterns[0]) and _matches(names[1:], patterns[1:])


def _expanded(pattern: str) -> Iterator[str]:
    """`{000..127}` and `{train,extra}`."""
    pieces = _BRACES.split(pattern)
    ranges = {piece: piece.split("..") for piece in pieces[1::2] if "," not in piece}
    counts = [abs(int(last) - int(first)) + 1 for first, last in ranges.values()]
    if math.prod(counts) > MOST_EXPANSIONS:
        raise ConfigError(f"{pattern} names more than {MOST_EXPANSIONS:,} files")

    def alternatives(braced: str) -> list[str]:
        if braced not in ranges:
            return braced.split(",")
        first, last = sorted(ranges[braced], key=int)
        return [str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)]

    choices = [alternatives(piece) if position % 2 else [piece] for position, piece in enumerate(pieces)]
    return map("".join, itertools.product(*choices))
