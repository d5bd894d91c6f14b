"""Opens every file before training, so that a bad one stops the run in its first minute."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

from trainer.errors import ConfigError
from trainer.recipes.files.cache import cached_folder

_FORMAT = 1
"""Raise it when an `inspect` function starts to return something else."""
_FILES_AT_ONCE = 512


def survey(paths: Sequence[Path], inspect: Callable[[Path], Any]) -> list[Any]:
    """`inspect` of each file, as JSON gives it back. Kept until a file's size or time changes."""

    def fill(folder: Path) -> None:
        facts: list[Any] = []
        remaining = iter(paths)
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            while chunk := list(islice(remaining, _FILES_AT_ONCE)):
                facts += pool.map(inspect, chunk)
        (folder / "facts.json").write_text(json.dumps(facts))

    folder = cached_folder(f"{inspect.__name__}-{_FORMAT}-{_fingerprint(paths)}", fill)
    facts: list[Any] = json.loads((folder / "facts.json").read_text())
    return facts


def _fingerprint(paths: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            stat = path.stat()
        except FileNotFoundError:
            raise ConfigError(f"{path} does not exist, or is a link to nothing") from None
        digest.update(repr((str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return digest.hexdigest()[:32]
