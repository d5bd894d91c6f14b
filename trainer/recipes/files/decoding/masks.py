"""Reads segmentation masks, and decides which stored value means which class."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.errors import ConfigError
from trainer.recipes.files.decoding.images import MAX_16_BIT, Picture, open_upright

if TYPE_CHECKING:
    from PIL import Image

log = logging.getLogger(__name__)

IGNORED = -1
"""The class of pixels that count in no loss and no score."""
_COLOUR = 1 << 24
"""Added to 0xRRGGBB, so that colours and grey levels share one number line."""
_MOST_CLASSES_BESIDE_255 = 200
"""With more distinct values than this, 255 is the end of a smoothed edge rather than an ignore label."""


def read_mask(path: Picture) -> Tensor:
    """The stored value of each pixel: a grey level, a palette index or a colour."""
    with open_upright(path) as image:
        values = _stored_values(image, path)
        if image.format == "JPEG":
            values = _undo_jpeg(values, path)
    return torch.from_numpy(values.astype(np.int32))


def _stored_values(image: "Image.Image", path: Picture) -> NDArray[np.generic]:
    if image.mode.startswith(("L", "I", "F")) and image.mode not in ("LA", "LAB"):
        values = np.array(image)
        if image.mode == "F" and not np.array_equal(values, values.round()):
            raise ConfigError(f"{path} holds fractions, but a mask needs whole class numbers")
        return values
    # A grey palette is how PNG optimisers store grey levels, and they reorder it freely.
    if image.mode == "P" and np.ptp(np.reshape(image.getpalette() or [0] * 3, (-1, 3)), axis=1).any():
        return np.array(image)
    if image.mode == "P":
        image.info.pop("transparency", None)
    red, green, blue, alpha = np.array(image.convert("RGBA")).astype(np.int32).transpose(2, 0, 1)
    values = np.where((red == green) & (green == blue), red, _COLOUR + (red << 16) + (green << 8) + blue)
    return np.where(alpha == 0, 0, values)


def _undo_jpeg(values: NDArray[np.generic], path: Picture) -> NDArray[np.generic]:
    levels = values.astype(np.int32)
    levels = np.where(levels >= _COLOUR, (levels >> 8) & 255, levels)
    mid_grey = (levels > 48) & (levels < 208)
    if 0 < levels.max() < 208 or mid_grey.mean() > 0.05:
        raise ConfigError(f"{path}: JPEG blurs class numbers, so only black and white masks work. Use PNG.")
    return np.where(levels > 127, 255, 0)


@dataclass(frozen=True)
class Labels:
    """The meaning of the values in a dataset's masks."""

    values: tuple[int, ...]
    """The stored value of class 0, 1, and so on."""
    ignore: int | None = None

    def check(self, found: Sequence[int], path: Picture) -> None:
        if unknown := set(found) - {*self.values, self.ignore}:
            raise ConfigError(
                f"{path} holds the label {_show(sorted(unknown))}, but the classes are {_show(self.values)}. "
                "Mend the mask, or set args.classes or args.ignore_label."
            )

    def classes_of(self, stored: Tensor, path: Picture) -> Tensor:
        """Class numbers, with `IGNORED` for the ignore label."""
        found, positions = stored.unique(return_inverse=True)
        self.check(found.tolist(), path)
        classes = [IGNORED if value == self.ignore else self.values.index(value) for value in found.tolist()]
        return torch.tensor(classes, dtype=torch.int16)[positions]


def choose_labels(
    found: Mapping[Path, Sequence[int]], classes: int | Sequence[int | str] | None, ignore: int | str | None
) -> Labels:
    """The labels of masks that hold the values `found`. What the user did not state comes from the data."""
    ignored = None if ignore is None else _parse(ignore)
    if isinstance(classes, Sequence):
        values = tuple(map(_parse, classes))
        if len(values) < 2 or len({*values, ignored}) <= len(values):
            raise ConfigError("args.classes must list two or more different values, and not the ignore label")
        return Labels(values, ignored)

    if not found:  # Streamed masks are not opened before training.
        if classes is None:
            raise ConfigError("Streamed masks need args.classes: their number, or each one's value.")
        return Labels(tuple(range(classes)), ignored)

    present = {value for values in found.values() for value in values} - {ignored}
    if classes in (None, 2) and present - {0} in ({255}, {MAX_16_BIT}):
        return Labels((0, max(present)), ignored)
    if ignored is None and _is_ignore_255(found, present):
        log.warning(
            "Masks hold 255 beside small class numbers, so it is ignored. Set args.ignore_label: 255."
        )
        ignored = 255
        present.remove(255)
    return Labels(tuple(range(classes or _count_classes(found, present))), ignored)


def _is_ignore_255(found: Mapping[Path, Sequence[int]], present: set[int]) -> bool:
    if 255 not in present or not _is_numbering(present - {255}):
        return False
    if present <= {0, 1, 255} and not any({1, 255} <= set(values) for values in found.values()):
        raise ConfigError(
            f"{_holder(found, 1)} marks pixels with 1, but {_holder(found, 255)} with 255. Save all masks "
            "alike, or set args.ignore_label: 255 if that is what 255 means."
        )
    return max(present - {255}) < _MOST_CLASSES_BESIDE_255


def _count_classes(found: Mapping[Path, Sequence[int]], present: set[int]) -> int:
    if not present - {0}:
        raise ConfigError(f"No training mask has any foreground, {next(iter(found))} for one")
    if not _is_numbering(present) or max(present) == 255:
        raise ConfigError(
            f"The masks hold {_show(sorted(present))}, which do not look like class numbers (see "
            f"{_holder(found, max(present))}). Mend them, or list each class's value in args.classes."
        )
    return max(present) + 1


def _is_numbering(values: set[int]) -> bool:
    """Whether these look like 0, 1, 2, … with at most some gaps."""
    return bool(values) and min(values) >= 0 and max(values) < min(2 * len(values) + 1, 1 << 15)


def _holder(found: Mapping[Path, Sequence[int]], value: int) -> Path:
    return next(path for path, values in found.items() if value in values)


def _parse(label: int | str) -> int:
    if isinstance(label, int):
        return label
    if not re.fullmatch(r"#[0-9a-fA-F]{6}", label):
        raise ConfigError(f'The label {label!r} is neither a number nor a colour such as "#ff8000"')
    red, green, blue = bytes.fromhex(label[1:])
    return red if red == green == blue else _COLOUR + int(label[1:], 16)


def _show(values: Sequence[int]) -> str:
    shown = [f'"#{value - _COLOUR:06x}"' if value >= _COLOUR else str(value) for value in values]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:10], "…", shown[-1]])
