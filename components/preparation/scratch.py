"""A node's private temporary folder, which goes away even after its owner was killed."""

import contextlib
import fcntl
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "launcher-node-"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    sweep()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    try:
        with (folder / "new").open("w") as lock:
            with contextlib.suppress(OSError):  # A file system without locks is never swept.
                fcntl.flock(lock, fcntl.LOCK_EX)
                (folder / "new").rename(folder / _lock_name())
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def sweep() -> None:
    """Removes the folders whose owners are gone."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), (folder / _lock_name()).open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder, ignore_errors=True)


def _lock_name() -> str:
    # Machines may share a temporary folder without sharing its locks.
    return f"{socket.gethostname()}.lock"
