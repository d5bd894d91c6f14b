"""Pairs of a small image and its full-size truth."""

from functools import partial
from pathlib import Path

from torch import Tensor

from trainer.errors import ConfigError
from trainer.recipes.data.augment import crop, random_corner, random_flips, resize
from trainer.recipes.files.images import image_size, read_image
from trainer.recipes.files.manifest import has_columns
from trainer.recipes.files.sets import Decoded, Files, Place, find_images, find_pairs, locate, role_folders
from trainer.recipes.files.survey import survey

ROLES = ("lr", "hr")


def find_resolutions(place: Place) -> Files:
    """Pairs where `place` has both roles, else single images to downscale."""
    if not isinstance(place, dict):
        path = locate(place)
        if not (role_folders(path, ROLES) if path.is_dir() else has_columns(path, ROLES)):
            return find_images(place)
    return find_pairs(place, ROLES)


class WholeImages:
    """Samples of `lr` and `hr`. Each truth must have `smallest` pixels each way, for the reason `why`."""

    def __init__(self, files: Files, scale: int, channels: int, smallest: int, why: str) -> None:
        sizes = [survey(paths, image_size) for paths in zip(*files, strict=True)]
        for paths, low, (height, width) in zip(files, sizes[0], sizes[-1], strict=True):
            # Benchmark truths often keep the few rows that did not divide by the scale.
            if len(paths) == 2 and low != [height // scale, width // scale]:
                raise ConfigError(
                    f"{paths[1]} is {width}x{height}, which is not {scale} times "
                    f"the {low[1]}x{low[0]} of {paths[0]}. Mend the pair, or args.scale."
                )
            if min(height, width) // scale * scale < smallest:
                raise ConfigError(
                    f"{paths[-1]} is {width}x{height}, but {why} needs {smallest} pixels each way"
                )
        total_bytes = 4 * channels * (1 + scale**-2) * sum(height * width for height, width in sizes[-1])
        self._pairs = Decoded(files, partial(_read_pair, scale=scale, channels=channels), total_bytes)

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


def _read_pair(paths: tuple[Path, ...], scale: int, channels: int) -> tuple[Tensor, Tensor]:
    truth = read_image(paths[-1], channels)
    height, width = (side // scale for side in truth.shape[1:])
    truth = crop(truth, 0, 0, height * scale, width * scale)
    if len(paths) == 2:
        return read_image(paths[0], channels), truth
    # Rounded to 8 bits, like the saved images that the model will be given in use.
    return (resize(truth, height, width).clamp(0, 1) * 255).round() / 255, truth
