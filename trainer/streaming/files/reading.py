"""Ranges of a file in a folder or a bucket, as it was when it was listed."""

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from trainer.config.values import is_url
from trainer.errors import ConfigError
from trainer.storage import MissingObject, StorageError
from trainer.streaming import settings
from trainer.streaming.files.outages import outlast

if TYPE_CHECKING:
    from trainer.storage.s3.backend import S3Storage

LARGEST_READ = 16 * 2**20
"""Per request, so that one that breaks off loses little."""


class File(NamedTuple):
    url: str
    size: int
    version: str
    """The ETag or the time of the last write. Empty for a file whose name fixes its content."""
    touched: int = 0
    """A local file's ctime. Archives fake the other time, so nothing is reused once this one differs. But
    chown changes it too, and so it fails no run."""

    @property
    def as_written(self) -> tuple[str, int, str]:
        return self.url, self.size, self.version

    def changed(self) -> ConfigError:
        return ConfigError(
            f"{self.url} has changed since the run listed it. Put it back as it was and submit again, or go "
            "on with the new data with --set train.allow_new_data=true."
        )


def bucket_of(url: str) -> "tuple[S3Storage, str]":
    """And the key in it."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return cast("S3Storage", settings.current().storage(f"s3://{bucket}")), key


def read_range(file: File, start: int, stop: int) -> bytes:
    stop = min(stop, file.size)
    starts = range(start, stop, LARGEST_READ)
    return b"".join(_read_part(file, range(one, min(one + LARGEST_READ, stop))) for one in starts)


def _read_part(file: File, part: range) -> bytes:
    remote = is_url(file.url)
    read = _from_bucket if remote else _from_folder
    data, size, version = outlast(lambda: read(file.url, part), remote=remote)
    if size != file.size or len(data) != len(part) or file.version not in ("", version):
        raise file.changed()
    return data


def _from_bucket(url: str, part: range) -> tuple[bytes, int, str]:
    bucket, key = bucket_of(url)
    return bucket.read_range(key, part)


def _from_folder(path: str, part: range) -> tuple[bytes, int, str]:
    try:
        with Path(path).open("rb", buffering=0) as opened:
            data = os.pread(opened.fileno(), len(part), part.start)
            now = os.fstat(opened.fileno())
    except FileNotFoundError:
        raise MissingObject(f"{path} does not exist") from None
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
    return data, now.st_size, str(now.st_mtime_ns)


class FileReader(io.RawIOBase):
    """For libraries that want a file object. It ends at `stop`. A request takes `ahead` bytes at least."""

    def __init__(self, file: File, start: int = 0, stop: int | None = None, ahead: int = 0) -> None:
        self._ahead = ahead
        self._file, self._position, self._stop = file, start, file.size if stop is None else stop
        self._held, self._held_from = b"", 0

    def hold(self, start: int, stop: int) -> None:
        """Fetches a range at once, for the reads inside it."""
        self._held, self._held_from = read_range(self._file, start, stop), start

    def read_buffer(self, size: int) -> memoryview:
        """Without a copy. pyarrow prefers a method of this name to `read`."""
        start, stop = self._position, min(self._position + size, self._stop)
        if not self._held_from <= start <= stop <= self._held_from + len(self._held):
            self.hold(start, min(max(stop, start + self._ahead), self._stop))
        data = memoryview(self._held)[start - self._held_from : max(start, stop) - self._held_from]
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read_buffer(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (
            offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._stop}[whence]
        )
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
