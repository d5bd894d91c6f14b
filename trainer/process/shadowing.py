"""Keeps a user's own `trainer.py` or `components/` from standing in for ours.

`launcher/__init__.py` takes such folders off `PYTHONPATH`, and our processes start with `-P`, which leaves
out the working directory. A worker puts the folders back once our packages are imported.
"""

import os
import sys
from pathlib import Path

OUR_PACKAGES = ("launcher", "components", "trainer")
PYTHON = (sys.executable, "-P")
"""How to start a process of ours."""


def holds_module(folder: Path, name: str) -> bool:
    """Whether the folder has a module of that name that is not ours."""
    ours = Path(__file__).resolve().parents[2]
    return folder.resolve() != ours and ((folder / f"{name}.py").is_file() or (folder / name).is_dir())


def import_path() -> list[str]:
    """With the folders that were taken off it."""
    listed = [os.environ.get(name, "").split(os.pathsep) for name in ("PYTHONPATH", "LAUNCHER_USER_PATH")]
    return [entry for entry in (*listed[0], *listed[1], *sys.path) if entry]


def restore_user_paths() -> None:
    hidden = os.environ.get("LAUNCHER_USER_PATH", "").split(os.pathsep)
    sys.path.extend(entry for entry in hidden if entry and entry not in sys.path)
