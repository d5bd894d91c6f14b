"""Work that one worker does for all on its machine, and that a replacement finds done."""

import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


def cached_folder(name: str, fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` wrote, now or earlier. It appears whole or not at all."""
    folder = _root() / name
    if folder.is_dir():
        return folder
    # The lock only saves repeated work. The rename keeps this correct where locks do not span machines.
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            draft = Path(tempfile.mkdtemp(prefix=f".{name}-", dir=folder.parent))
            try:
                fill(draft)
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():
                    raise
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return folder


def _root() -> Path:
    try:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "elastic-launcher")
        root.mkdir(parents=True, exist_ok=True)
        if os.access(root, os.W_OK):
            return root
    except (OSError, RuntimeError):  # Containers often have no home, or a read-only one.
        pass
    return Path(_private_root().name)


@functools.cache
def _private_root() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="elastic-launcher-")
