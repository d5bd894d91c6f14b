"""Whole-or-absent file operations that also hold on NFS. They fail with `OSError`."""

import errno
import io
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_RACE_ATTEMPTS = 100
_GONE = (errno.ENOENT, errno.ESTALE)
_NO_HARD_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK)


def replace(target: Path, data: bytes | memoryview, *, durable: bool) -> None:
    with _staged(target, data, durable) as staged:
        inode = staged.stat().st_ino
        try:
            staged.replace(target)
        except FileNotFoundError:
            # NFS repeats a request whose reply was lost, and the repeat finds the source gone.
            if target.stat().st_ino != inode:
                raise


def offer(target: Path, data: bytes, *, durable: bool) -> bool:
    """Puts `data` at `target` unless something is there. False means: read it to see who won."""
    with _staged(target, data, durable) as staged:
        try:
            os.link(staged, target)
        except OSError as error:
            if error.errno in _NO_HARD_LINKS:
                _offer_without_links(staged, target)
            # Over NFS, a link whose reply was lost reports an error although it was made.
            elif error.errno != errno.EEXIST and not target.exists():
                raise
            return False
        return True


def open_fresh(path: Path) -> io.FileIO:
    try:
        return io.FileIO(path)
    except OSError as error:
        if error.errno not in _GONE:
            raise
    # An NFS client caches that a name is absent. Opening the folder makes it ask the server again.
    with suppress(OSError):
        os.close(os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))
    return io.FileIO(path)


def sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder, and a folder above the root need not be readable.
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.EACCES, errno.EROFS, *_GONE):
            raise


def _unfinished(target: Path, token: str | None = None) -> Path:
    return target.with_name(f".{target.name}.{token or secrets.token_hex(8)}.partial")


@contextmanager
def _staged(target: Path, data: bytes | memoryview, durable: bool) -> Iterator[Path]:
    """A complete file beside `target`, which is removed afterwards whatever happens."""
    staged = _unfinished(target)
    try:
        with _create_with_folders(staged) as file:
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        yield staged
    finally:
        with suppress(OSError):
            staged.unlink()


def _create_with_folders(path: Path) -> io.BufferedWriter:
    # A concurrent delete removes folders that are empty, as ours is until the file exists.
    for _ in range(_RACE_ATTEMPTS):
        try:
            return path.open("wb")
        except OSError as error:
            if error.errno not in _GONE:
                raise
        with suppress(FileNotFoundError, FileExistsError):
            path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("wb")


def _offer_without_links(staged: Path, target: Path) -> None:
    """Put-if-absent from the rule that a folder cannot be renamed onto one that holds a file.

    So the claim folder holds one writer's file at a time. Any writer may move that file into place, which
    means that one who dies half-way blocks nobody, as a lock would.
    """
    claim, mine = _unfinished(target, "0" * 16), _unfinished(target)
    mine.mkdir()
    try:
        staged.rename(mine / staged.name)
        for _ in range(_RACE_ATTEMPTS):
            try:
                mine.rename(claim)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, *_GONE):
                    raise
            with suppress(FileNotFoundError):
                for claimed in claim.iterdir():
                    if target.exists():
                        claimed.unlink()
                    else:
                        claimed.rename(target)
            with suppress(OSError):
                claim.rmdir()
            if target.exists():
                return
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
    finally:
        with suppress(OSError):
            (mine / staged.name).unlink(missing_ok=True)
            mine.rmdir()
