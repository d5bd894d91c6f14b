"""Small real datasets for the examples, written from installed packages into the user's cache.

They become ordinary folders and manifests, so the examples go through the same readers as users' data.
"""

import json
from collections.abc import Callable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.errors import ConfigError
from trainer.recipes.extra import recipes_extra
from trainer.recipes.files.cache import cached_folder

with recipes_extra():
    from PIL import Image

SAMPLE_PREFIX = "sample:"
_FORMAT = 1
"""Raise it when any of the data changes."""

_PHOTOS = {
    "train": [
        "skimage/data/astronaut.png",
        "skimage/data/hubble_deep_field.jpg",
        "skimage/data/retina.jpg",
        "skimage/data/rocket.jpg",
        "sklearn/datasets/images/china.jpg",
        "sklearn/datasets/images/flower.jpg",
    ],
    "val": ["skimage/data/chelsea.png", "skimage/data/coffee.png"],
}
_TILE = 64
# Millimetres from the bottom of the volume. The gaps keep near-copies of a held-out slice out of training.
_SLABS = {"train": [*range(20, 70), *range(96, 146)], "val": range(76, 90)}
_DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_INKS = {"red": (1, 0.2, 0.2), "green": (0.2, 1, 0.2), "blue": (0.3, 0.4, 1), "yellow": (1, 1, 0.2)}


def sample_path(address: str) -> Path:
    """The file or folder that `sample:<dataset>/<path>` stands for."""
    name, _, inside = address.removeprefix(SAMPLE_PREFIX).partition("/")
    if name not in _WRITERS:
        raise ConfigError(f"{address}: the sample datasets are {', '.join(_WRITERS)}")
    with recipes_extra():
        return cached_folder(f"sample-{name}-{_FORMAT}", _WRITERS[name]) / inside


def _photos() -> Iterator[tuple[str, str, Image.Image]]:
    for split, resources in _PHOTOS.items():
        for resource in resources:
            package, inside = resource.split("/", 1)
            with (files(package) / inside).open("rb") as file:
                yield split, Path(inside).stem, Image.open(file).convert("RGB")


def _write_photos(folder: Path) -> None:
    for split, name, photo in _photos():
        _save(np.array(photo), folder / split / f"{name}.png")


def _write_tiles(folder: Path) -> None:
    for split, name, photo in _photos():
        photo.thumbnail((640, 640))  # Or the two large, dark photographs would be most of the tiles.
        pixels = np.array(photo)
        for top in range(0, photo.height - _TILE + 1, _TILE // 2):
            for left in range(0, photo.width - _TILE + 1, _TILE // 2):
                _save(
                    pixels[top : top + _TILE, left : left + _TILE],
                    folder / split / f"{name}-{top}-{left}.png",
                )


def _write_brain(folder: Path) -> None:
    from nilearn import datasets  # type: ignore[import-untyped]

    loaders = (
        datasets.load_mni152_template,
        datasets.load_mni152_gm_template,
        datasets.load_mni152_wm_template,
    )
    scan, grey, white = (np.rot90(load(resolution=1).get_fdata()[::2, ::2]) for load in loaders)
    tissue = np.argmax([1 - grey - white, grey, white], axis=0)
    for split, levels in _SLABS.items():
        for level in levels:
            _save(255 * scan[..., level] / scan.max(), folder / split / "images" / f"{level}.png")
            _save(tissue[..., level], folder / split / "masks" / f"{level}.png")


def _write_digits(folder: Path) -> None:
    from sklearn.datasets import load_digits  # type: ignore[import-untyped]

    digits = load_digits()
    chance = np.random.RandomState(0)  # The one NumPy generator whose stream is frozen across versions.
    # No handwritten digit of a validation picture appears in training.
    for split, pool, pictures in (("train", range(1400), 3000), ("val", range(1400, 1797), 200)):
        captions, questions = [], []
        for number in range(pictures):
            chosen = chance.choice(pool, 2)
            inks = chance.choice(list(_INKS), 2, replace=False).tolist()
            names = [_DIGITS[label] for label in digits.target[chosen]]
            stacked, lane = chance.randint(2, size=2)
            canvas = np.zeros((16, 16, 3))
            for position in range(2):
                top, left = (8 * position, 8 * lane) if stacked else (8 * lane, 8 * position)
                ink = 255 / 16 * np.array(_INKS[inks[position]])
                canvas[top : top + 8, left : left + 8] = digits.images[chosen[position], :, :, None] * ink
            image = f"images/{number}.png"
            _save(canvas, folder / split / image)
            relation = "above" if stacked else "left of"
            caption = f"a {inks[0]} {names[0]} {relation} a {inks[1]} {names[1]}"
            captions.append({"image": image, "caption": caption})
            questions += [{"image": image, **pair} for pair in _questions(inks, names, bool(stacked))]
        for name, rows in (("captions", captions), ("questions", questions)):
            (folder / split / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _questions(inks: list[str], names: list[str], stacked: bool) -> Iterator[dict[str, str]]:
    for ink, name, side in zip(
        inks, names, ("upper", "lower") if stacked else ("left", "right"), strict=True
    ):
        yield {"question": f"Which digit is {ink}?", "answer": name}
        yield {"question": f"What colour is the {side} digit?", "answer": ink}


def _save(pixels: NDArray[Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8)).save(path, compress_level=1)


_WRITERS: dict[str, Callable[[Path], None]] = {
    "photos": _write_photos,
    "tiles": _write_tiles,
    "brain": _write_brain,
    "digits": _write_digits,
}
