"""Lists the images in a folder, and pairs those of two folders by name."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from trainer.errors import ConfigError
from trainer.recipes.files.decoding.images import EXTENSIONS

log = logging.getLogger(__name__)

_CLUTTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}
_ROLE_SUFFIX = re.compile(r"([_\-. ]?x\d|[_\-. ](lr|hr|lq|gt|img|image|mask|label|seg|segmentation))+$")


def list_images(folder: Path) -> list[Path]:
    """Every image under `folder`, in the same order on any machine, with frame 2 before frame 10."""
    if not folder.is_dir():
        raise ConfigError(f"{folder.absolute()} is not a folder")
    files = list(_visible_files(folder, frozenset()))
    images = [path for path in files if path.suffix.lower() in EXTENSIONS]
    others = ", ".join(sorted({path.suffix.lower() or path.name for path in files} - EXTENSIONS)[:8])
    if not images:
        raise ConfigError(f"{folder.absolute()} holds no images" + (f", only {others}" if others else ""))
    if others:
        log.warning("%s: skipped %d files that are not images (%s)", folder, len(files) - len(images), others)
    return images


def pair_images(first: Path, second: Path) -> list[tuple[Path, ...]]:
    """Pairs by path within each folder, whatever the extension or a suffix such as `x2` or `_mask`."""
    if first.resolve() == second.resolve():
        raise ConfigError(f"{first} is named for both halves of the pairs. Use two folders, or a manifest.")
    left, right = _by_name(first), _by_name(second)
    pairs: list[tuple[Path, ...]] = [
        (left.pop(name), right.pop(name)) for name in list(left) if name in right
    ]

    partners: dict[str, list[str]] = {}
    for name in right:
        partners.setdefault(_without_role(name), []).append(name)
    for name in list(left):
        if len(candidates := partners.get(_without_role(name), [])) == 1:
            pairs.append((left.pop(name), right.pop(candidates.pop())))

    for unpaired, other in ((left, second), (right, first)):
        if unpaired:
            more = f", nor have {len(unpaired) - 1} more files" if len(unpaired) > 1 else ""
            raise ConfigError(f"{next(iter(unpaired.values()))} has no partner in {other}{more}")
    return pairs


def _visible_files(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in ancestors:
        return  # A link that leads back up.
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: _natural_order(entry.name))
    except PermissionError:
        raise ConfigError(f"{folder.absolute()} may not be read by this user") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
            continue
        if entry.is_dir():
            yield from _visible_files(folder / entry.name, ancestors | {real})
        else:
            yield folder / entry.name


def _natural_order(name: str) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name


def _by_name(folder: Path) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for path in list_images(folder):
        twin = named.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)
        if twin != path:
            raise ConfigError(f"{twin} and {path} have the same name, so neither can be paired. Remove one.")
    return named


def _without_role(name: str) -> str:
    return _ROLE_SUFFIX.sub("", name.casefold())
