"""The rules for keys, which are the same on every backend so that a run can move between them."""

import re

from trainer.storage.base import StorageError

UNFINISHED = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{16}\.partial", re.DOTALL)
"""The name under which a directory holds an object that is still being written."""


def is_key(text: str) -> bool:
    """False for what could leave the root or be mistaken for an unfinished write."""
    return not any(
        part in ("", ".", "..") or "\0" in part or UNFINISHED.fullmatch(part) for part in text.split("/")
    )


def checked_key(key: str) -> str:
    if not is_key(key):
        raise StorageError(
            f"{key!r} is not a valid key: no part between slashes may be empty, '.', '..' "
            "or the name of an unfinished write"
        )
    return key


def folder_prefix(folder: str) -> str:
    """What every key below `folder` starts with. The final slash keeps `run` from matching `run2`."""
    return checked_key(folder.removesuffix("/")) + "/" if folder else ""
