"""The code that a spec's folder does not hold: the packages of the project around it."""

import importlib.machinery
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainer.config.tasks import top_package_of
from trainer.process.shadowing import OUR_PACKAGES

_MARKS = ("pyproject.toml", "setup.py", "setup.cfg", ".git")
_NOT_IMPORTED = ("tests", "test", "setup.py", "conftest.py")
_OUR_ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class ImportRoot:
    """A folder that top-level packages and modules are in."""

    folder: Path
    names: frozenset[str]
    goes_on_path: bool
    """Not if that would hide an installed package from code that has relied on it."""


def import_roots(home: Path, entry_file: Path | None, entry_module: str | None) -> list[ImportRoot]:
    project = _project_of(home)
    folders = [project, project / "src"] if project else []
    own: Path | None = None
    if entry_file:
        own = top_package_of(entry_file)
    elif entry_module:
        top = entry_module.partition(".")[0]
        places = (folder / name for folder in (home, *folders) for name in (top, f"{top}.py"))
        own = next((place for place in places if place.exists()), None)
    roots = []
    for folder in dict.fromkeys([*([own.parent] if own else []), *folders]):
        is_own = own is not None and own.parent == folder
        names = {
            *(_importable_in(folder) if folder in folders else ()),
            *([own.name] if own and is_own else []),
        }
        # The loader of a task's file finds the package around it by itself.
        is_needed = is_own and entry_module is not None
        hides = any(_is_installed_elsewhere(name.removesuffix(".py"), folder) for name in names)
        if names and folder != home:
            roots.append(ImportRoot(folder, frozenset(names), is_needed or (folder in folders and not hides)))
    return roots


def _project_of(home: Path) -> Path | None:
    """The nearest folder that is marked as one, or is on the import path. Else the one above `configs/`."""
    listed = [os.environ.get(name, "").split(os.pathsep) for name in ("PYTHONPATH", "LAUNCHER_USER_PATH")]
    on_path = {Path(entry).resolve() for entry in (*listed[0], *listed[1], *sys.path) if entry}
    too_wide = Path(os.path.realpath(os.path.expanduser("~")))  # noqa: PTH111 (Path's raises for a nameless user)
    above = [folder for folder in (home, *home.parents) if not too_wide.is_relative_to(folder)]
    found = [
        *(folder for folder in above if any(os.path.lexists(folder / mark) for mark in _MARKS)),
        *(folder for folder in above[1:] if {folder, folder / "src"} & on_path),
        *(folder.parent for folder in above[:-1] if folder.name in ("conf", "config", "configs")),
    ]
    nearest = max(found, key=lambda folder: len(folder.parts), default=None)
    return None if nearest == _OUR_ROOT else nearest


def _importable_in(folder: Path) -> Iterator[str]:
    for path in (*folder.glob("*.py"), *(file.parent for file in folder.glob("*/__init__.py"))):
        if path.name not in _NOT_IMPORTED:
            yield path.name


def _is_installed_elsewhere(name: str, folder: Path) -> bool:
    if name in OUR_PACKAGES or name in sys.stdlib_module_names:
        return True
    elsewhere = [entry for entry in sys.path if entry and Path(entry).resolve() != folder]
    found = importlib.machinery.PathFinder.find_spec(name, elsewhere)
    return found is not None and found.origin is not None
