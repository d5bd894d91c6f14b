"""The code that a spec's folder does not hold: the packages of the project around it."""

import contextlib
import importlib.util
import itertools
import os
from dataclasses import dataclass
from pathlib import Path

from trainer.config.tasks import top_package_of
from trainer.process.shadowing import import_path

_MARKS = ("pyproject.toml", "setup.py", "setup.cfg", ".git")
_NOT_IMPORTED = ("tests", "test", "setup.py", "conftest.py")
_MOST_ENTRIES_SEEN = 200
_OUR_ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class ImportRoot:
    """A folder that top-level packages and modules are in."""

    folder: Path
    names: frozenset[str]
    loose: frozenset[str]
    """Other folders with Python files. They can be imported too, but may well be mostly data."""
    goes_on_path: bool
    """Only where it is needed or has been there, since it could hide a module that the code relies on."""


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
        names, loose = _importable_in(folder) if folder in folders else (set(), set())
        loose = {name for name in loose if not home.is_relative_to(folder / name)}
        is_own = own is not None and own.parent == folder
        names |= {own.name} if own and is_own else set()
        # The loader of a task's file finds the package around it by itself.
        goes_on_path = (is_own and entry_module is not None) or any(
            _is_imported_from(folder, name.removesuffix(".py")) for name in names
        )
        if (names or loose) and folder != home:
            roots.append(ImportRoot(folder, frozenset(names), frozenset(loose - names), goes_on_path))
    return roots


def _project_of(home: Path) -> Path | None:
    """The nearest folder that is marked as one, or is on the import path. Else the one above `configs/`."""
    on_path = {Path(entry).resolve() for entry in import_path()}
    too_wide = Path(os.path.realpath(os.path.expanduser("~")))  # noqa: PTH111 (Path's raises for a nameless user)
    above = [folder for folder in (home, *home.parents) if not too_wide.is_relative_to(folder)]
    found = [
        *(folder for folder in above if any(os.path.lexists(folder / mark) for mark in _MARKS)),
        *(folder for folder in above[1:] if {folder, folder / "src"} & on_path),
        *(folder.parent for folder in above[:-1] if folder.name in ("conf", "config", "configs")),
    ]
    nearest = max(found, key=lambda folder: len(folder.parts), default=None)
    return None if nearest == _OUR_ROOT else nearest


def _importable_in(folder: Path) -> tuple[set[str], set[str]]:
    names, loose = set(), set()
    for path in folder.glob("*"):
        if path.name in _NOT_IMPORTED or not path.name.removesuffix(".py").isidentifier():
            continue
        if path.suffix == ".py" or os.path.isfile(path / "__init__.py"):  # noqa: PTH113 (Path's may raise)
            names.add(path.name)
        elif _holds_python(path):
            loose.add(path.name)
    return names, loose


def _holds_python(folder: Path, depth: int = 2) -> bool:
    """Looks at a few entries only, since it may be a data set."""
    with contextlib.suppress(OSError), os.scandir(folder) as found:
        entries = list(itertools.islice(found, _MOST_ENTRIES_SEEN))
        inner = (Path(one) for one in entries if depth > 1 and one.name.isidentifier() and one.is_dir())
        return any(one.name.endswith(".py") for one in entries) or any(
            _holds_python(one, depth - 1) for one in inner
        )
    return False


def _is_imported_from(folder: Path, name: str) -> bool:
    """By this process, as through PYTHONPATH or an editable install."""
    try:
        found = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    places = found and (found.submodule_search_locations or [found.origin or ""])
    return any(place and Path(place).resolve().parent == folder for place in places or ())
