"""A folder of bounded size that a node's processes share. What was used longest ago goes first.

A file appears by a rename, so it is whole. Locks only keep processes from fetching the same block, and from
counting at the same time: the kernel frees them when their holder dies.
"""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from string import Template
from typing import BinaryIO

from trainer.config.model import Streaming
from trainer.errors import ConfigError
from trainer.storage.retry import backoff
from trainer.streaming.files.outages import pause

_SUFFIXES = _BLOCK, _DRAFT = ".block", ".draft"
_LONGEST_WAIT = 120.0
"""For another process that fetches a block. It may be frozen."""
_ABANDONED_AFTER = 3600.0
_EVICT_DOWN_TO = 0.9
_PAGE = 4096
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"
"""Of the Cache Directory Tagging Specification. It keeps the folder out of frozen code and backups."""

log = logging.getLogger(__name__)


class Opened:
    """A file that stays readable after its eviction, for as long as anyone holds this."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.size = descriptor, os.fstat(descriptor).st_size

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)


class CacheFolder:
    def __init__(self, settings: Streaming) -> None:
        self._limit = settings.cache_size
        # Machines may share a temporary folder without sharing its locks.
        usual = Path(tempfile.gettempdir(), f"launcher-cache-{os.getuid()}-{socket.gethostname()}")
        given = Template(settings.cache_dir or "")
        if unset := [name for name in given.get_identifiers() if not os.environ.get(name)]:
            log.warning(
                "streaming.cache_dir names $%s, which is not set here. Data is cached in %s.", unset[0], usual
            )
        self._is_private = bool(unset) or not settings.cache_dir
        self.path = usual if self._is_private else Path(given.safe_substitute(os.environ)).expanduser()
        self._prefix = f"{self.path.absolute()}/"
        self._make()

    def open(self, name: str) -> Opened | None:
        try:
            descriptor = os.open(f"{self._prefix}{name}{_BLOCK}", os.O_RDONLY)
        except FileNotFoundError:
            return None
        os.utime(descriptor)
        return Opened(descriptor)

    def fill(self, name: str, size: int, write: Callable[[BinaryIO], None], *, wait: bool) -> Opened | None:
        """Writes the file, even one above the limit. If another process is at it, waits or gives None."""
        draft, pauses = self.path / f"{name}{_DRAFT}", backoff(0.001, 0.02)
        deadline = time.monotonic() + _LONGEST_WAIT
        while not (opened := self.open(name)):
            self._make()  # Someone may have emptied the temporary folder.
            with _created(draft) as file:
                if _has_locked(file, draft):
                    try:
                        return self.open(name) or self._publish(name, file, draft, size, write)
                    finally:
                        if _has_locked(file, draft):
                            draft.unlink()
            if not wait:
                return None
            if time.monotonic() > deadline:
                draft = self.path / f"{name}-{secrets.token_hex(4)}{_DRAFT}"
            pause(next(pauses))
        return opened

    def discard(self, name: str) -> None:
        (self.path / f"{name}{_BLOCK}").unlink(missing_ok=True)

    def _make(self) -> None:
        try:
            if not self.path.is_dir():  # One that was there may hold the user's own files.
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                (self.path / "CACHEDIR.TAG").write_text(_TAG)
            if self._is_private and self.path.lstat().st_uid != os.getuid():
                raise PermissionError(0, "it belongs to another user")
        except OSError as error:
            raise ConfigError(
                f"Data cannot be cached in {self.path}: {error.strerror}. Set streaming.cache_dir."
            ) from None

    def _publish(
        self, name: str, file: BinaryIO, draft: Path, size: int, write: Callable[[BinaryIO], None]
    ) -> Opened:
        self._resize(file, size)
        write(file)
        self._resize(file, file.tell(), counted=size)
        with contextlib.suppress(FileNotFoundError):
            draft.rename(self.path / f"{name}{_BLOCK}")
        return Opened(os.dup(file.fileno()))

    def _resize(self, file: BinaryIO, size: int, counted: int | None = None) -> None:
        """Makes room first. The total is kept in a file, since adding it up for each block is too slow."""
        growth = _on_disk(size) - (0 if counted is None else _on_disk(counted))
        with _created(self.path / "total") as total:
            fcntl.flock(total, fcntl.LOCK_EX)
            known = total.read()
            used = int.from_bytes(known)
            if not known or (growth > 0 and used + growth > self._limit_beside(used)):
                used = self._evict(growth)
            file.truncate(size)
            os.pwrite(total.fileno(), max(0, used + growth).to_bytes(8), 0)

    def _limit_beside(self, used: int) -> int:
        """Never more than half of the room that others have left."""
        return min(self._limit, (used + shutil.disk_usage(self.path).free) // 2)

    def _evict(self, needed: int) -> int:
        """Returns the bytes that are left."""
        files = []
        for entry in os.scandir(self.path):
            with contextlib.suppress(FileNotFoundError):
                if entry.name.endswith(_SUFFIXES):
                    files.append((entry.stat().st_mtime, _on_disk(entry.stat().st_size), entry.name))
        used = sum(size for _, size, _ in files)
        goal = _EVICT_DOWN_TO * self._limit_beside(used) - needed
        for last_used, size, name in sorted(files):
            if used > goal and (name.endswith(_BLOCK) or time.time() - last_used > _ABANDONED_AFTER):
                (self.path / name).unlink(missing_ok=True)
                used -= size
        return used


def _created(path: Path) -> BinaryIO:
    """Or opened as it is."""
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")


def _has_locked(file: BinaryIO, path: Path) -> bool:
    """And whether it is still the file at that path, which its last holder may have renamed."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except (BlockingIOError, FileNotFoundError):
        return False


def _on_disk(size: int) -> int:
    return -(-size // _PAGE) * _PAGE
