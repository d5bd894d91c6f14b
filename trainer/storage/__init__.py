"""Where run folders live: a directory or an S3 bucket, behind one interface. Nothing here imports torch."""

import os
from importlib import import_module
from pathlib import Path

from trainer.config.model import S3
from trainer.config.values import is_url
from trainer.errors import ConfigError
from trainer.storage.base import Entry, MissingObject, Storage, StorageError
from trainer.storage.check import check_storage
from trainer.storage.directory.backend import DirectoryStorage

__all__ = ["Entry", "MissingObject", "Storage", "StorageError", "check_storage", "open_storage"]


def open_storage(url: str, s3: S3 | None = None) -> Storage:
    """The storage at a path or at `s3://bucket/prefix`. Nothing is read or written until it is used."""
    scheme, separator, location = url.partition("://")
    if separator and scheme.lower() == "s3":
        from trainer.storage.s3.backend import S3Storage  # Importing boto3 is slow.

        return S3Storage.at(location, s3 or S3.inherited())
    if separator and "/" not in scheme:
        raise ConfigError(f"storage must be a directory or s3://bucket/prefix; {scheme}:// is not supported")
    if url.lower().startswith("s3:/"):
        raise ConfigError("storage on S3 is written with two slashes: s3://bucket/prefix")
    if not url or "\0" in url:
        raise ConfigError(f"storage must be a directory or s3://bucket/prefix, not {url!r}")
    # Unlike Path's methods, these keep symbolic links and a `~` that names no user as they are.
    return DirectoryStorage(Path(os.path.abspath(os.path.expanduser(url))))  # noqa: PTH100, PTH111


def preload(url: str) -> None:
    """Imports the back end that `url` needs and connects to nothing, for a process that is about to fork."""
    if is_url(url):
        import_module("trainer.storage.s3.backend")
