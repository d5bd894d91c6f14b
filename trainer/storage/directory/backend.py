"""Storage in a directory, on a local disk or on NFS."""

import builtins
import errno
import io
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from trainer.storage.base import Entry, MissingObject, Storage, StorageError
from trainer.storage.directory import files
from trainer.storage.keys import UNFINISHED, checked_key, folder_prefix

T = TypeVar("T")

_STALE_ATTEMPTS = 5
# What an NFS client renames a deleted file to while a process still has it open.
_NFS_LEFTOVER = re.compile(r"\.nfs[0-9a-f]{16,}")


class DirectoryStorage(Storage):
    def __init__(self, root: Path) -> None:
        self._root = root
        self.url = str(root)

    def child(self, name: str) -> "DirectoryStorage":
        return DirectoryStorage(self._root / folder_prefix(name))

    def read(self, key: str) -> bytes:
        return self._read(key, io.FileIO.readall)

    def read_into(self, key: str, buffer: memoryview) -> int:
        def fill(file: io.FileIO) -> int:
            size = os.fstat(file.fileno()).st_size
            if size != buffer.nbytes or size == 0:
                return size
            view, filled = buffer.cast("B"), 0
            while filled < size and (count := file.readinto(view[filled:])):
                filled += count
            return filled

        return self._read(key, fill)

    def write(self, key: str, data: bytes | memoryview, *, durable: bool = True) -> None:
        with self._writing(key, durable) as path:
            files.replace(path, data, durable=durable)

    def create(self, key: str, data: bytes, *, durable: bool = True) -> bool:
        with self._writing(key, durable) as path:
            if files.offer(path, data, durable=durable):
                return True
        try:
            return self.read(key) == data
        except MissingObject:
            return False  # Another writer won, and its object has been deleted since.

    def list(self, prefix: str = "") -> list[Entry]:
        entries = []
        with _explained("list", self._root / prefix):
            for folder, found in self._walk(folder_prefix(prefix)):
                if _is_hidden(found.name):
                    continue
                with _unless_gone():
                    status = found.stat()
                    if stat.S_ISREG(status.st_mode):
                        entries.append(Entry(folder + found.name, status.st_size, status.st_mtime))
        return sorted(entries, key=lambda entry: entry.key)

    def folders(self, prefix: str = "") -> tuple[str, ...]:
        with _explained("list", self._root / prefix):
            return tuple(
                sorted(found.name for found in self._scan(folder_prefix(prefix)) if _is_folder(found))
            )

    def delete(self, keys: Iterable[str]) -> None:
        for path in [self._root / checked_key(key) for key in keys]:
            with _explained("delete", path):
                self._refuse_escape(path)
                with _unless_gone(), suppress(IsADirectoryError):
                    path.unlink()
            self._remove_emptied(path.parent)

    def delete_all(self) -> None:
        """A link inside goes without its target. If the root is a link, both go."""
        with _explained("delete", self._root), _unless_gone():
            shutil.rmtree(self._root.resolve())
            self._root.unlink()

    def clear_unfinished(self, prefix: str, abandoned: Callable[[str], bool]) -> None:
        with _explained("clear unfinished writes in", self._root / prefix):
            for folder, found in self._walk(folder_prefix(prefix)):
                unfinished = UNFINISHED.fullmatch(found.name)
                if not unfinished or not abandoned(folder + unfinished["name"]):
                    continue
                path = Path(found.path)
                self._refuse_escape(path)
                with _unless_gone():
                    if found.is_dir(follow_symlinks=False):
                        shutil.rmtree(path)
                    else:
                        path.unlink()
                self._remove_emptied(path.parent)

    def _read(self, key: str, consume: Callable[[io.FileIO], T]) -> T:
        path = self._root / checked_key(key)
        attempts = 0
        with _explained("read", path):
            while True:
                try:
                    with files.open_fresh(path) as file:
                        return consume(file)
                except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
                    raise MissingObject(f"{path} does not exist") from None
                except OSError as error:
                    # On NFS, a file that another node replaces goes stale under its readers.
                    attempts += 1
                    if error.errno != errno.ESTALE or attempts == _STALE_ATTEMPTS:
                        raise

    @contextmanager
    def _writing(self, key: str, durable: bool) -> Iterator[Path]:
        path = self._root / checked_key(key)
        with _explained("write", path):
            try:
                yield path
            except OSError:
                self._remove_emptied(path.parent)
                raise
            if durable:
                # Any folder on the way may be new, the root included.
                for folder in path.parents[: key.count("/") + 2]:
                    files.sync_folder(folder)

    def _scan(self, folder: str) -> builtins.list[os.DirEntry[str]]:
        try:
            with os.scandir(self._root / folder) as found:
                return [*found]
        except FileNotFoundError:
            if self._root.is_symlink() and not self._root.exists():
                raise  # Most likely a volume that is not mounted, which must not pass for an empty one.
        except OSError as error:
            if error.errno not in (errno.ENOTDIR, errno.ESTALE) or not self._root.is_dir():
                raise
        return []

    def _walk(self, folder: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        for found in self._scan(folder):
            if _is_folder(found):
                yield from self._walk(f"{folder}{found.name}/")
            else:
                yield folder, found

    def _refuse_escape(self, path: Path) -> None:
        if not Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(self._root)):
            raise StorageError(f"cannot delete {path}: a symbolic link leads outside {self._root}")

    def _remove_emptied(self, folder: Path) -> None:
        # rmdir refuses a folder that holds anything, so a concurrent writer loses nothing.
        with suppress(OSError, StorageError):
            while folder != self._root:
                self._refuse_escape(folder)
                with suppress(FileNotFoundError):
                    folder.rmdir()
                folder = folder.parent


def _is_hidden(name: str) -> bool:
    return bool(UNFINISHED.fullmatch(name) or _NFS_LEFTOVER.fullmatch(name))


def _is_folder(found: os.DirEntry[str]) -> bool:
    return found.is_dir(follow_symlinks=False) and not _is_hidden(found.name)


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE, errno.ELOOP):
            raise


@contextmanager
def _explained(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {action} {path}: {error.strerror or error}") from error
