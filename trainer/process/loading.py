"""Imports a user's task, model or loss by the name that a spec gives it."""

import importlib
import importlib.util
import os
import sys
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from trainer.config import Config
from trainer.config.tasks import RECIPES, imports, relative_import_depth, top_package_of
from trainer.errors import ConfigError
from trainer.process import seeds
from trainer.process.shadowing import OUR_PACKAGES, holds_module, restore_user_paths
from trainer.run.code import PATH_VARIABLE
from trainer.task import Task

SHARDS_BEING_BUILT_FOR = ContextVar[int | None]("shards", default=None)
"""For a recipe. None unless the trainer builds it, and so will fill what it leaves on the meta device."""


def build_task(config: Config) -> Task:
    kind = import_object(RECIPES.get(config.task, config.task))
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise ConfigError(f"{config.task} is not a subclass of trainer.Task.")
    return construct(kind, config)


def construct(kind: type[Task], config: Config) -> Task:
    seed_construction(config)
    token = SHARDS_BEING_BUILT_FOR.set(config.train.shards)
    try:
        return kind(**config.args)
    finally:
        SHARDS_BEING_BUILT_FOR.reset(token)


def seed_construction(config: Config) -> None:
    seeds.seed_globals(seeds.derive(config.train.seed, "build"))
    torch.cuda.manual_seed_all(seeds.derive(config.train.seed, "build"))


def import_object(reference: str) -> Any:
    """What `file.py:Name` or `module:Name` names. Looked for in the frozen code, else from here."""
    place, _, name = reference.rpartition(":")
    if not place:
        raise ConfigError(f"'{reference}' must be written as file.py:Name or module:Name.")
    restore_user_paths()
    frozen = [Path(folder) for folder in os.environ.get(PATH_VARIABLE, "").split(os.pathsep) if folder]
    homes = frozen or [Path.cwd()]
    path = (homes[0] / place).resolve() if place.endswith(".py") else None
    folders = [*reversed(homes), *([path.parent] if path else [])]
    for folder in folders:
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    try:
        module = _import_file(path) if path else importlib.import_module(place)
    except (ImportError, AttributeError) as error:
        _explain(error, place)
        raise
    if not hasattr(module, name):
        raise ConfigError(f"{place} has no '{name}'.")
    return getattr(module, name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ConfigError(f"{path} does not exist.")
    # Both only where they must, since a package runs its `__init__.py`, and its neighbours may hide a module.
    package, is_relative = top_package_of(path), relative_import_depth(path) > 0
    if package and (is_relative or imports(path, package.name)) and str(package.parent) not in sys.path:
        sys.path.append(str(package.parent))
    if package and is_relative:
        inner = [part for part in path.relative_to(package).with_suffix("").parts if part != "__init__"]
        return importlib.import_module(".".join([_import_package(package).__name__, *inner]))
    return _import_as(path.stem, path)


def _import_package(folder: Path) -> ModuleType:
    return _import_as(folder.name.replace(".", "_"), folder / "__init__.py", folder)


def _import_as(name: str, path: Path, package: Path | None = None) -> ModuleType:
    """Under its own name where that is free, so that a sibling's `import task` gets the same module."""
    while name in sys.modules or name in OUR_PACKAGES:
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name = f"user_{name}"
    spec = importlib.util.spec_from_file_location(
        name, path, submodule_search_locations=[str(package)] if package else None
    )
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        if path.is_file():  # A package may have no `__init__.py`.
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _explain(error: ImportError | AttributeError, place: str) -> None:
    wanted = (error.name if isinstance(error, ImportError) else getattr(error.obj, "__name__", "")) or ""
    package = wanted.partition(".")[0]
    if package in OUR_PACKAGES:
        for folder in map(Path, sys.path):
            if holds_module(folder, package):
                raise ConfigError(
                    f"{place} imports your own '{package}' from {folder}, but that name belongs to "
                    f"elastic-launcher here ({error}). Rename yours, to 'my_{package}' for example."
                ) from error
    if isinstance(error, ModuleNotFoundError):
        raise ConfigError(f"Importing {place} failed: {error}. Install it where the workers run.") from error
