"""A node's private temporary folders, which go away even after their owner was killed."""

import contextlib
import fcntl
import multiprocessing
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

_PREFIX = "launcher-node-"
_locks: dict[Path, IO[str]] = {}
"""Of this process's folders."""


@contextlib.contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[Path]:
    sweep()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).resolve()
    try:
        claim(folder)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if lock := _locks.pop(folder, None):
            lock.close()


@contextlib.contextmanager
def sockets_kept_apart() -> Iterator[None]:
    """Gives `multiprocessing`, here and in the processes that it starts, a folder outside TMPDIR.

    The sockets of the fork server and of loader processes cannot be made again once TMPDIR has been emptied,
    and their paths may have only about 100 characters.
    """
    process: Any = multiprocessing.current_process()
    earlier = process._config.get("tempdir")
    with scratch_folder(_home_of_sockets()) as folder:
        process._config["tempdir"] = str(folder)
        try:
            yield
        finally:
            process._config["tempdir"] = earlier


def claim(folder: Path) -> None:
    """Keeps `sweep` away from a folder, and makes it again if it is gone."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.is_symlink() or not _is_own(folder):
        raise PermissionError(f"{folder} now belongs to someone else")
    earlier, _locks[folder] = _locks.get(folder), (folder / "new").open("w")
    with contextlib.suppress(OSError):  # A file system without locks is never swept.
        fcntl.flock(_locks[folder], fcntl.LOCK_EX)
        (folder / "new").rename(folder / _lock_name())
    if earlier:
        earlier.close()


def remove_own() -> None:
    """For a process that is about to kill itself."""
    for folder in list(_locks):
        shutil.rmtree(folder, ignore_errors=True)


def sweep() -> None:
    """Removes the folders whose owners are gone."""
    for parent in {tempfile.gettempdir(), _home_of_sockets()}:
        for folder in Path(parent).glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError), (folder / _lock_name()).open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)


def _is_own(folder: Path) -> bool:
    # By a new file's owner and not by this process's, since a file system may map users.
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno()).st_uid == folder.stat().st_uid


def _home_of_sockets() -> str:
    usual = tempfile.gettempdir()
    return next((one for one in ("/dev/shm", "/tmp") if one != usual and os.access(one, os.W_OK)), usual)


def _lock_name() -> str:
    # Machines may share a temporary folder without sharing its locks.
    return f"{socket.gethostname()}.lock"
