"""The frozen code, unpacked on a node."""

import contextlib
import os
from collections.abc import Container
from pathlib import Path

from trainer.run.code import fetch, unpack
from trainer.run.records import FrozenCode
from trainer.storage import Storage
from trainer.storage.retry import retry_for

_LINKED_PARENTS = 2
_MOST_LINKS_IN_A_PARENT = 1000


def files_below(folder: Path) -> list[Path]:
    """Folders and links too, but nothing that a link leads to."""
    return [Path(parent, name) for parent, folders, files in os.walk(folder) for name in (*folders, *files)]


class CodeCopy:
    """Each file has its original path below `mirror`, so paths from one file to another still hold."""

    def __init__(self, storage: Storage, code: FrozenCode, mirror: Path) -> None:
        self._mirror = mirror
        self.home = self._twin(code.home)
        self.entry = self._twin(code.entry) if code.entry else None
        self.import_roots = [self._twin(folder) for folder in code.import_roots]
        self._root, self._storage, self._digest = self._twin(code.root), storage, code.digest
        self.unpack()

    def unpack(self, only: Container[Path] | None = None) -> None:
        """Also over what is left of an earlier copy. With `only`, no other file is touched."""
        archive = retry_for(lambda: fetch(self._storage, self._digest), 60.0)
        self.home.mkdir(parents=True, exist_ok=True)
        for link in filter(Path.is_symlink, files_below(self._root) if only is None else ()):
            link.unlink()  # Or a file could be written through it, into the original.
        unpack(archive, self._root, only)
        self._top_files = [path.name for path in self.home.iterdir() if path.is_file()]
        for folder in [Path(found) for found, _, _ in os.walk(self._root)]:
            self._link_what_was_left_out(folder)
        for parent in self._root.parents[:_LINKED_PARENTS]:
            if parent.is_relative_to(self._mirror):
                self._link_what_was_left_out(parent, _MOST_LINKS_IN_A_PARENT)

    def is_copy_of(self, folder: str) -> bool:
        """False for a folder that only has the same name, such as an image's empty /app."""
        return not self._top_files or any(os.access(Path(folder, name), os.F_OK) for name in self._top_files)

    def find(self, original: str) -> Path | None:
        """The frozen file or folder that stands for a path of the submitting machine."""
        twin = self._twin(original)
        return twin if twin.is_relative_to(self._root) and twin.exists() and twin.resolve() == twin else None

    def _twin(self, original: str) -> Path:
        return self._mirror / os.path.normpath(f"/{original}").lstrip("/")

    def _link_what_was_left_out(self, folder: Path, most: int | None = None) -> None:
        """Where the original is in sight, `Path(__file__).parent / "data"` goes on finding ignored data."""
        with contextlib.suppress(OSError):
            originals = list(Path("/", folder.relative_to(self._mirror)).iterdir())
            for original in originals if most is None or len(originals) <= most else ():
                if original.name != "__pycache__" and not self._mirror.is_relative_to(original):
                    with contextlib.suppress(FileExistsError):
                        (folder / original.name).symlink_to(original)
