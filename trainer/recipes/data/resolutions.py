"""Pairs of a small image and its full-size truth."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from trainer.errors import ConfigError
from trainer.recipes.data.augment import crop, random_corner, random_flips, resize
from trainer.recipes.files.decoding.images import Picture, image_size, read_image
from trainer.recipes.files.manifest import has_columns
from trainer.recipes.files.records import Fields, Records, is_streamed
from trainer.recipes.files.sets import Decoded, Files, Place, find_images, find_pairs, locate, role_folders
from trainer.recipes.files.survey import survey

ROLES = ("lr", "hr")


def find_resolutions(place: Place) -> Files:
    """Pairs where `place` has both roles, else single images to downscale."""
    if is_streamed(place):
        return Records(place, _images_in)
    if not isinstance(place, dict):
        path = locate(place)
        if not (role_folders(path, ROLES) if path.is_dir() else has_columns(path, ROLES)):
            return find_images(place)
    return find_pairs(place, ROLES)


def _images_in(fields: Fields) -> tuple[Picture, ...]:
    roles = ROLES if fields.has("lr") else ["hr" if fields.has("hr") else "image"]
    return tuple(fields.images(role)[0] for role in roles)


class WholeImages:
    """Samples of `lr` and `hr`. Each truth must have `smallest` pixels each way, for the reason `why`."""

    def __init__(self, files: Files, scale: int, channels: int, smallest: int, why: str) -> None:
        check, pixels = partial(_check_sizes, scale=scale, smallest=smallest, why=why), 0
        if isinstance(files, list):
            sizes = [survey(paths, image_size) for paths in zip(*files, strict=True)]
            for paths, low, high in zip(files, sizes[0], sizes[-1], strict=True):
                check(paths, low, high)
                pixels += math.prod(high)
        read = partial(_read_pair, scale=scale, channels=channels, check=check)
        self._pairs = Decoded(files, read, 4 * channels * (1 + scale**-2) * pixels)

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return dict(zip(ROLES, self._pairs[index], strict=True))


class RandomCrops:
    """Matching windows, `size` pixels wide in the truth."""

    def __init__(self, images: WholeImages, scale: int, size: int, per_image: int, flips: bool) -> None:
        self._images, self._scale, self._size, self._per_image, self._flips = (
            images,
            scale,
            size,
            per_image,
            flips,
        )

    def __len__(self) -> int:
        return len(self._images) * self._per_image

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        whole = self._images[index // self._per_image]
        side = self._size // self._scale
        window = (*random_corner(whole["lr"], side, side), side, side)
        crops = crop(whole["lr"], *window), crop(whole["hr"], *(self._scale * edge for edge in window))
        return dict(
            zip(ROLES, random_flips(*crops, horizontal=self._flips, vertical=self._flips), strict=True)
        )


def _check_sizes(
    paths: Sequence[Picture], low: Sequence[int], high: Sequence[int], scale: int, smallest: int, why: str
) -> None:
    height, width = high
    # Benchmark truths often keep the few rows that did not divide by the scale.
    if len(paths) == 2 and list(low) != [height // scale, width // scale]:
        raise ConfigError(
            f"{paths[1]} is {width}x{height}, which is not {scale} times "
            f"the {low[1]}x{low[0]} of {paths[0]}. Mend the pair, or args.scale."
        )
    if min(height, width) // scale * scale < smallest:
        raise ConfigError(f"{paths[-1]} is {width}x{height}, but {why} needs {smallest} pixels each way")


def _read_pair(
    paths: tuple[Picture, ...], scale: int, channels: int, check: Callable[..., None]
) -> tuple[Tensor, Tensor]:
    images = [read_image(path, channels) for path in paths]
    low, truth = images[0], images[-1]
    check(paths, low.shape[1:], truth.shape[1:])
    height, width = (side // scale for side in truth.shape[1:])
    truth = crop(truth, 0, 0, height * scale, width * scale)
    if len(paths) == 2:
        return low, truth
    # Rounded to 8 bits, like the saved images that the model will be given in use.
    return (resize(truth, height, width).clamp(0, 1) * 255).round() / 255, truth
