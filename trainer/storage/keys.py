"""The rules for keys, which are the same on every backend so that a run can move between them."""

import re

from trainer.storage.base import StorageError

UNFINISHED = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{16}\.partial", re.DOTALL)
"""The name under which a directory holds an object that is still being written."""


def checked_key(key: str) -> str:
    """`key` itself, unless it could leave the root or be mistaken for an unfinished write."""
    for part in key.split("/"):
        if part in ("", ".", "..") or "\0" in part:
            raise StorageError(f"{key!r} is not a valid key: it must be a relative path without '.' or '..'")
        if UNFINISHED.fullmatch(part):
            raise StorageError(f"{key!r} is not a valid key: such names are kept for unfinished writes")
    return key


def folder_prefix(folder: str) -> str:
    """What every key below `folder` starts with. The final slash keeps `run` from matching `run2`."""
    return checked_key(folder.removesuffix("/")) + "/" if folder else ""
