"""Crops, flips and resizing. Chance comes from Python's global generator, which the trainer seeds."""

import math
import random

import torch.nn.functional as F
from torch import Tensor


def resize(images: Tensor, height: int, width: int) -> Tensor:
    """Bicubic over the last two axes, with the kernel and antialiasing of Pillow and MATLAB."""
    if images.shape[-2:] == (height, width):
        return images
    batch = images.reshape(-1, *images.shape[-3:])
    resized = F.interpolate(batch, (height, width), mode="bicubic", antialias=True)
    return resized.reshape(*images.shape[:-2], height, width)


def crop(image: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    return image[..., top : top + height, left : left + width]


def random_corner(image: Tensor, height: int, width: int) -> tuple[int, int]:
    """The top and left of a random window of this size."""
    return random.randint(0, image.shape[-2] - height), random.randint(0, image.shape[-1] - width)


def random_flips(*images: Tensor, horizontal: bool, vertical: bool = False) -> list[Tensor]:
    """Mirrors all the images alike."""
    axes = [axis for axis, allowed in ((-1, horizontal), (-2, vertical)) if allowed and random.random() < 0.5]
    return [image.flip(axes) for image in images]


def centre_square(image: Tensor, size: int) -> Tensor:
    """The largest square in the middle, resized."""
    height, width = image.shape[-2:]
    side = min(height, width)
    return resize(crop(image, (height - side) // 2, (width - side) // 2, side, side), size, size).clamp(0, 1)


def random_square(image: Tensor, size: int, min_area: float) -> Tensor:
    """A window of `min_area` to all of the largest square, up to a third longer one way, resized."""
    full_height, full_width = image.shape[-2:]
    side = min(full_height, full_width) * math.sqrt(random.uniform(min_area, 1))
    stretch = (4 / 3) ** random.uniform(-0.5, 0.5)
    height = max(1, min(full_height, round(side * stretch)))
    width = max(1, min(full_width, round(side / stretch)))
    window = crop(image, *random_corner(image, height, width), height, width)
    return resize(window, size, size).clamp(0, 1)
