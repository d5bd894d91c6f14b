"""The three ways to name a task: `file.py:Class`, `module:Class` and a built-in recipe's name."""

import os
import re
from pathlib import Path

from trainer.config.problems import suggest

RECIPES: dict[str, str] = {
    "super-resolution": "trainer.recipes.super_resolution:SuperResolution",
    "masked-autoencoder": "trainer.recipes.masked_autoencoder:MaskedAutoencoder",
    "segmentation": "trainer.recipes.segmentation:Segmentation",
    "multitask": "trainer.recipes.multitask:Multitask",
    "language-model": "trainer.recipes.language.task:LanguageModel",
}


def split_task(task: str) -> tuple[str, str]:
    """The file (which ends in `.py`) or module, and the class in it."""
    home, _, name = RECIPES.get(task, task).rpartition(":")
    return home, name


def check_task_name(task: str) -> str:
    home, name = split_task(task)
    if task.endswith(".py"):
        raise ValueError("names no class; write file.py:Class")
    if not home:
        forms = f"write file.py:Class, module:Class or one of {', '.join(RECIPES)}"
        raise ValueError(f"is not a built-in recipe; {suggest(task, RECIPES, forms)}")
    if not is_dotted_name(name):
        raise ValueError("needs a class's name right after the colon, as in task.py:MyTask")
    if "://" in home or not (home.endswith(".py") or is_dotted_name(home)):
        raise ValueError("needs a .py file or a module before the colon, as in task.py:MyTask")
    return task


def is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def relative_import_depth(file: Path) -> int:
    """The most dots that any `from . import` in the file has."""
    try:
        dots = re.findall(rb"(?m)^[ \t]*from[ \t]*(\.+)[\w. \t]*\bimport\b", file.read_bytes())
    except OSError:
        return 0
    return max(map(len, dots), default=0)


def imports(file: Path, package: str) -> bool:
    statement = rb"(?m)^[ \t]*(from|import)[ \t]+" + re.escape(os.fsencode(package)) + rb"\b"
    return re.search(statement, file.read_bytes()) is not None


def top_package_of(file: Path) -> Path | None:
    """The outermost package around a file, going by its relative imports and then by `__init__.py`."""
    folders, depth = file.parents[:-1], relative_import_depth(file)
    while depth < len(folders) and (folders[depth] / "__init__.py").is_file():
        depth += 1
    return folders[min(depth, len(folders)) - 1] if depth and folders else None
