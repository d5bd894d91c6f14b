"""Decodes any ordinary picture into the same form."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainer.errors import ConfigError
from trainer.recipes.extra import recipes_extra

with recipes_extra():
    from PIL import Image, ImageOps

EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm"}
    | {".tga", ".tif", ".tiff", ".webp"}
)
MAX_16_BIT = 65535


@dataclass(frozen=True)
class Embedded:
    """A picture's file inside a record."""

    name: str
    data: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.name


Picture = Path | Embedded


@contextmanager
def open_upright(path: Picture) -> Iterator[Image.Image]:
    """The decoded file, turned as its EXIF data says."""
    try:
        with Image.open(io.BytesIO(path.data) if isinstance(path, Embedded) else path) as image:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            yield image
    except FileNotFoundError:
        raise ConfigError(f"{path} does not exist") from None
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, PermissionError):
            error.filename = error.filename or str(path)
            raise  # The disk failed, not the file: a retry may well succeed.
        raise ConfigError(f"{path} cannot be read as an image ({error}). Replace or remove it.") from None


def read_image(path: Picture, channels: int = 3) -> Tensor:
    """Floats in [0, 1], as (channels, height, width). Transparent parts are laid over white."""
    with open_upright(path) as image:
        if image.mode.startswith(("I", "F")):
            return _deep_grey(image, path).expand(channels, -1, -1)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        pixels = np.atleast_3d(np.array(image.convert("RGB" if channels == 3 else "L")))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 255


def image_size(path: Picture) -> tuple[int, int]:
    """Height and width. It decodes every pixel, so a truncated file is found."""
    _, height, width = read_image(path, channels=1).shape
    return height, width


def _deep_grey(image: Image.Image, path: Picture) -> Tensor:
    # Pillow's own conversion would clip these at 255.
    pixels = torch.from_numpy(np.array(image).astype(np.float32))
    white = 1 if image.mode == "F" else MAX_16_BIT
    low, high = pixels.min().item(), pixels.max().item()
    if not 0 <= low <= high <= white:
        raise ConfigError(
            f"{path} has values from {low:g} to {high:g}. Rescale it to the range 0 to {white}."
        )
    return pixels[None] / white
