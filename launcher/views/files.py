"""Where a command's output goes."""

import os
from pathlib import Path

from trainer.errors import ConfigError


def file_at(output: str, name: str) -> Path:
    """`output`, or the file of that name in it if it names a folder. `Path` would drop a final slash."""
    is_folder = output.rpartition("/")[2] in ("", ".", "..") or os.path.isdir(output)  # noqa: PTH112 (Path's may raise)
    return Path(output, name) if is_folder else Path(output)


def write_page(page: str, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error
