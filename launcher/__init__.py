"""The command line, the Python API, the spec and the schedulers. Nothing here imports torch."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.api import Run, submit

__all__ = ["Run", "submit"]


def __getattr__(name: str) -> Any:
    """On first use, so that a command imports only what it needs."""
    if name not in __all__:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}", name=name)
    return getattr(import_module("launcher.api"), name)


def _hide_shadowing_paths() -> None:
    """The other half is `trainer.process.shadowing`, which cannot be imported safely before this has run."""
    ours = Path(__file__).resolve().parents[1]
    rivals = ("trainer.py", "trainer/__init__.py", "components.py", "components/__init__.py")

    def shadows(entry: str) -> bool:
        return Path(entry).resolve() != ours and any(Path(entry, rival).is_file() for rival in rivals)

    entries = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    if hidden := [str(Path(entry).resolve()) for entry in entries if shadows(entry)]:
        os.environ["LAUNCHER_USER_PATH"] = os.pathsep.join(hidden)
        os.environ["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if not shadows(entry))
    sys.path.sort(key=shadows)


_hide_shadowing_paths()
import_module("trainer")  # It makes the module paths of earlier releases importable.
