"""Unlabelled images, cut to one square size."""

import math
from functools import partial

from torch import Tensor

from trainer.recipes.data.augment import centre_square, random_flips, random_square
from trainer.recipes.files.decoding.images import Picture, image_size, read_image
from trainer.recipes.files.sets import Decoded, Files
from trainer.recipes.files.survey import survey


class Squares:
    """The middle of each image or, with `min_area`, a random window of it."""

    def __init__(
        self,
        files: Files,
        size: int,
        channels: int,
        *,
        check: bool,
        min_area: float | None = None,
        flips: bool = False,
    ) -> None:
        check &= isinstance(files, list)
        pixels = sum(map(math.prod, survey([path for (path,) in files], image_size))) if check else math.inf
        self._images = Decoded(files, partial(_read, channels=channels), 4 * channels * pixels)
        self._size, self._min_area, self._flips = size, min_area, flips

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> Tensor:
        image = self._images[index]
        if self._min_area is None:
            return centre_square(image, self._size)
        return random_flips(random_square(image, self._size, self._min_area), horizontal=self._flips)[0]


def _read(paths: tuple[Picture, ...], channels: int) -> Tensor:
    return read_image(paths[0], channels)
