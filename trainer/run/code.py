"""A run's frozen code: a tar archive that is named after its SHA-256."""

import gzip
import hashlib
import io
import os
import zlib
from collections.abc import Container
from pathlib import Path

from backports import tarfile  # Debian 12's Python is older than tarfile's filters.

from trainer.errors import FatalError
from trainer.storage import MissingObject, Storage

PATH_VARIABLE = "LAUNCHER_CODE_PATH"
"""The folders of the unpacked copy that imports come from. The first stands for the spec's folder."""


def script_import_path() -> str:
    listed = (os.environ.get(name) for name in (PATH_VARIABLE, "LAUNCHER_USER_PATH", "PYTHONPATH"))
    return os.pathsep.join(filter(None, listed))


def digest_of(archive: bytes) -> str:
    return hashlib.sha256(archive).hexdigest()


def store(storage: Storage, archive: bytes) -> None:
    """Writes even what is there already, so that submitting again mends a damaged copy."""
    storage.write(_key(digest_of(archive)), gzip.compress(archive, compresslevel=1, mtime=0))


def fetch(storage: Storage, digest: str) -> bytes:
    where, remedy = f"The frozen code {storage.url}/{_key(digest)}", "Submit the spec again."
    try:
        archive = gzip.decompress(storage.read(_key(digest)))
    except MissingObject:
        raise FatalError(f"{where} is missing. {remedy}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise FatalError(f"{where} is damaged. {remedy}") from None
    if digest_of(archive) != digest:
        raise FatalError(f"{where} is damaged: it does not match its checksum. {remedy}")
    return archive


def unpack(archive: bytes, folder: Path, only: Container[Path] | None = None) -> None:
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:", encoding="utf-8") as members:
        chosen = [one for one in members if only is None or folder / one.name in only]
        try:
            members.extractall(folder, chosen, filter=_as_data_written_now)
        except tarfile.FilterError as error:
            raise FatalError(f"The frozen code is not safe to unpack: {error}") from error


def _as_data_written_now(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo:
    # The archive has no times, and files from 1970 upset zip and the cleaners of temporary folders.
    return tarfile.data_filter(member, folder).replace(mtime=None)


def _key(digest: str) -> str:
    return f"code/{digest}.tar.gz"
