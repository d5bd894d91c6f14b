"""The command line, the spec and the schedulers. Nothing here imports torch."""

import os
import sys
from importlib import import_module
from pathlib import Path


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
