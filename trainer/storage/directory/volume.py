"""What the file system says about a storage's place. For a bucket it says nothing."""

import errno
import os
from pathlib import Path

import psutil

from trainer.config.values import is_url
from trainer.storage.base import StorageError

_LEAST_ROOM_BYTES = 2**20


def mounts_above(url: str) -> set[tuple[str, str]]:
    """The device and mount point of each volume on the way to it."""
    if is_url(url):
        return set()
    path = Path(os.path.realpath(url))
    mounts = psutil.disk_partitions(all=True)
    return {(one.device, one.mountpoint) for one in mounts if path.is_relative_to(one.mountpoint)}


def inode(url: str) -> int | None:
    """The same under every mount path and link of a folder, and another in a copy."""
    try:
        return None if is_url(url) else Path(url).stat().st_ino
    except OSError:
        return None


def is_full(url: str) -> bool:
    try:
        disk = os.statvfs(url)
    except OSError:
        return False
    # A file system without a limit reports a total of 0.
    no_bytes = disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_ROOM_BYTES
    return bool(no_bytes or (disk.f_files and not disk.f_favail))


def lacked_room(error: StorageError) -> bool:
    return isinstance(error.__cause__, OSError) and error.__cause__.errno in (errno.ENOSPC, errno.EDQUOT)
