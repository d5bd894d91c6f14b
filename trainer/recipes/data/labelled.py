"""Images with a class for each pixel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.errors import ConfigError
from trainer.recipes.data.augment import crop, random_corner, random_flips
from trainer.recipes.files.decoding.images import Picture, image_size, read_image
from trainer.recipes.files.decoding.masks import IGNORED, Labels, read_mask
from trainer.recipes.files.sets import Decoded, Files
from trainer.recipes.files.survey import survey

ROLES = ("images", "masks")


@dataclass(frozen=True)
class SurveyedPairs:
    """Images and masks that all open, and whose sizes agree. Streamed ones are checked as they are read."""

    files: Files
    values: dict[Path, Sequence[int]]
    """What each mask holds."""
    pixels: int


def survey_pairs(files: Files) -> SurveyedPairs:
    if not isinstance(files, list):
        return SurveyedPairs(files, {}, 0)
    images, masks = zip(*files, strict=True)
    sizes, facts = survey(images, image_size), survey(masks, _mask_facts)
    for (image, mask), size, (mask_size, _) in zip(files, sizes, facts, strict=True):
        _check_sizes(image, size, mask, mask_size)
    values = {mask: found for mask, (_, found) in zip(masks, facts, strict=True)}
    return SurveyedPairs(files, values, sum(height * width for height, width in sizes))


class LabelledImages:
    """Samples of `image` and `mask`: whole, or as random windows and mirror images."""

    def __init__(
        self,
        pairs: SurveyedPairs,
        labels: Labels,
        channels: int,
        crop_size: int | None = None,
        flips: str = "none",
    ) -> None:
        for path, found in pairs.values.items():
            labels.check(found, path)
        read = partial(_read_pair, labels=labels, channels=channels)
        self._pairs = Decoded(pairs.files, read, pairs.pixels * (4 * channels + 2))
        self._crop_size, self._flips = crop_size, flips

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        image, mask = self._pairs[index]
        if self._crop_size:
            size = [min(side, self._crop_size) for side in mask.shape]
            window = (*random_corner(mask, *size), *size)
            image, mask = crop(image, *window), crop(mask, *window)
        image, mask = random_flips(
            image, mask, horizontal=self._flips != "none", vertical=self._flips == "both"
        )
        return {"image": image, "mask": mask.long()}


def pad_and_stack(samples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Collates at the size of the largest. The padding is ignored."""
    height, width = (max(sample["mask"].shape[axis] for sample in samples) for axis in (0, 1))

    def padded(tensor: Tensor, value: int) -> Tensor:
        return F.pad(tensor, (0, width - tensor.shape[-1], 0, height - tensor.shape[-2]), value=value)

    return {
        key: torch.stack([padded(sample[key], value) for sample in samples])
        for key, value in (("image", 0), ("mask", IGNORED))
    }


def _mask_facts(path: Path) -> tuple[list[int], list[int]]:
    mask = read_mask(path)
    return list(mask.shape), mask.unique().tolist()


def _check_sizes(image: Picture, size: Sequence[int], mask: Picture, mask_size: Sequence[int]) -> None:
    if size != mask_size:
        raise ConfigError(f"{mask} is {mask_size[1]}x{mask_size[0]}, but {image} is {size[1]}x{size[0]}")


def _read_pair(paths: tuple[Picture, ...], labels: Labels, channels: int) -> tuple[Tensor, Tensor]:
    image, mask = read_image(paths[0], channels), read_mask(paths[1])
    _check_sizes(paths[0], image.shape[1:], paths[1], mask.shape)
    return image, labels.classes_of(mask, paths[1])
