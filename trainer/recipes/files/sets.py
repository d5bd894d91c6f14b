"""Turns a recipe's `train` and `val` arguments into lists of files, or streams of them."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import torch
from pydantic import Field
from torch import Tensor

from trainer.errors import ConfigError
from trainer.recipes.files.decoding.images import Picture
from trainer.recipes.files.folders import list_images, pair_images
from trainer.recipes.files.manifest import read_manifest
from trainer.recipes.files.records import Records, is_streamed
from trainer.recipes.files.samples import SAMPLE_PREFIX, sample_path
from trainer.task import DEFAULT_SOURCE, Source

Place = str | Path | dict[str, str | Path]
"""A folder, a manifest, or two folders by role."""
Share = Annotated[float, Field(gt=0, lt=1, strict=True)]
Validation = Share | Place | dict[str, Place] | None
"""One place, several by name, or the share of the training files to hold out."""
Listed = list[tuple[Path, ...]]
Files = Listed | Records
"""One entry per sample: an image, or a pair."""

T = TypeVar("T")
MEMORY_BUDGET = 256 * 2**20
"""Bytes of decoded samples that one dataset may keep."""


def locate(place: str | Path) -> Path:
    if isinstance(place, str) and place.startswith(SAMPLE_PREFIX):
        return sample_path(place)
    if "://" in str(place):
        raise ConfigError(
            f"{place} must be a local path. Only Parquet and tar files are streamed, from s3://."
        )
    return Path(place).expanduser()


def find_images(place: Place) -> Files:
    """The images of a folder, or of a manifest's `image` column."""
    if isinstance(place, dict):
        raise ConfigError(f"Expected a folder or a manifest, but got the keys {', '.join(place)}")
    if is_streamed(place):
        return Records(place, lambda fields: fields.images("image")[:1])
    if (path := _existing(place)).is_dir():
        return [(image,) for image in list_images(path)]
    return [(row.file("image"),) for row in read_manifest(path, ["image"])]


def find_pairs(place: Place, roles: tuple[str, str]) -> Files:
    """Pairs from two folders given by role, a folder with one subfolder per role, or a manifest."""
    if isinstance(place, dict):
        if set(place) != set(roles):
            raise ConfigError(f"Expected the keys {' and '.join(roles)}, but got {', '.join(place)}")
        return pair_images(*(locate(place[role]) for role in roles))
    columns = [role.removesuffix("s") for role in roles]
    if is_streamed(place):
        return Records(place, lambda fields: tuple(fields.images(column)[0] for column in columns))
    if not (path := _existing(place)).is_dir():
        return [tuple(map(row.file, columns)) for row in read_manifest(path, columns)]
    if not (folders := role_folders(path, roles)):
        raise ConfigError(
            f"{path.absolute()} needs the subfolders {' and '.join(roles)}. "
            f"Or name both: {{{roles[0]}: FOLDER, {roles[1]}: FOLDER}}"
        )
    return pair_images(*folders)


def role_folders(folder: Path, roles: tuple[str, str]) -> list[Path]:
    """The subfolder of each role, or nothing unless both are there."""
    children = {child.name.lower(): child for child in sorted(folder.iterdir()) if child.is_dir()}
    return [children[role] for role in roles] if set(roles) <= set(children) else []


def find_sets(
    train: Place, val: Validation, find: Callable[[Place], Files], roles: tuple[str, ...] = ()
) -> tuple[Files, dict[str, Files]]:
    """The training files, and those of each validation set."""
    files = find(train)
    if val is None:
        return files, {}
    if isinstance(val, float):
        if isinstance(files, Records):
            raise ConfigError("args.val: streamed images are held out as files of their own. Name those.")
        files, held_out = _hold_out(files, val)
        return files, {DEFAULT_SOURCE: held_out}
    named: Mapping[str, Any] = (
        val if isinstance(val, dict) and not set(val) & set(roles) else {DEFAULT_SOURCE: val}
    )
    return files, {name: find(place) for name, place in named.items()}


def as_val_data(
    sets: Mapping[str, Files],
    dataset: Callable[[Files], Any],
    collate: Callable[[list[Any]], Any] | None = None,
) -> Source | dict[str, Source] | None:
    """Leaves a lone set unnamed, so that its scores have no prefix."""
    sources = {name: Source(dataset(files), collate=collate) for name, files in sets.items()}
    return sources[DEFAULT_SOURCE] if list(sources) == [DEFAULT_SOURCE] else sources or None


def as_lists(samples: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Collates samples of unequal sizes."""
    return {key: [sample[key] for sample in samples] for key in samples[0]}


def join_columns(scores: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Columns for a batch, from the scores of its images taken one at a time."""
    lists = as_lists([dict(row) for row in scores])
    return {name: torch.cat(torch.atleast_1d(values)) for name, values in lists.items()}


class Decoded(Generic[T]):
    """`decode` of each entry, by index. A set small enough to fit in memory is decoded only once."""

    def __init__(self, files: Files, decode: Callable[[tuple[Picture, ...]], T], total_bytes: float) -> None:
        self._files, self._decode = files, decode
        self._fits = isinstance(files, list) and total_bytes <= MEMORY_BUDGET
        self._kept: dict[tuple[Path, ...], T] = {}

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> T:
        paths = self._files[index]
        if not self._fits:
            return self._decode(paths)
        if paths not in self._kept:
            self._kept[paths] = self._decode(paths)
        return self._kept[paths]


def _existing(place: str | Path) -> Path:
    if not (path := locate(place)).exists():
        raise ConfigError(f"{path.absolute()} does not exist")
    return path


def _hold_out(files: Listed, share: float) -> tuple[Listed, Listed]:
    """Chooses by a hash of the file's name, so that neither the seed nor the mount point matters."""
    count = max(1, round(share * len(files)))
    if count >= len(files):
        raise ConfigError(f"args.val: holding out {share:g} of {len(files)} images leaves none to train on")
    held = set(sorted(files, key=lambda entry: hashlib.sha256(bytes(Path(entry[0].name))).digest())[:count])
    return [entry for entry in files if entry not in held], [entry for entry in files if entry in held]
