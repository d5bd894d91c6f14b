"""Lays validation images out side by side, as one PNG."""

import colorsys
import io
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.recipes.extra import recipes_extra

with recipes_extra():
    from PIL import Image, ImageDraw

_MOST_ROWS = 4
_SMALLEST, _LARGEST, _GAP, _TITLE = 192, 640, 6, 16


def a_few(samples: int) -> list[int]:
    """Which of a batch's samples to show. They are spread out, since neighbours tend to look alike."""
    rows = min(samples, _MOST_ROWS)
    return [row * samples // rows for row in range(rows)]


def contact_sheet(
    rows: Sequence[Sequence[Tensor]], titles: Sequence[str] = (), notes: Sequence[str] = ()
) -> bytes:
    """One row per sample, with a title over each column and a note beside each row.

    Images are (channels, height, width) in [0, 1]. All in a row are shown at the size of its last.
    """
    panels = [_row_of_panels(row) for row in rows]
    column = max(row[0].width for row in panels) + _GAP
    notes_left = _GAP + column * max(map(len, panels))
    height = _TITLE + sum(row[0].height + _GAP for row in panels)
    sheet = Image.new("RGB", (notes_left + (_LARGEST if notes else 0), height), "white")
    draw = ImageDraw.Draw(sheet)
    for position, title in enumerate(titles):
        draw.text((_GAP + position * column, 2), title, fill="black")
    top = _TITLE
    for number, row in enumerate(panels):
        for position, panel in enumerate(row):
            sheet.paste(panel, (_GAP + position * column, top))
        if notes:
            draw.text((notes_left, top), notes[number], fill="black", font_size=16)
        top += row[0].height + _GAP
    file = io.BytesIO()
    sheet.save(file, "PNG")
    return file.getvalue()


def paint(labels: Tensor) -> Tensor:
    """A label map in colour: class 0 is black, and ignored (negative) pixels are grey."""
    golden_turn = 0.618  # Keeps the hues of neighbouring classes far apart.
    hues = [colorsys.hsv_to_rgb(label * golden_turn % 1, 0.7, 1) for label in range(int(labels.max()))]
    colours = torch.tensor([(0.5, 0.5, 0.5), (0, 0, 0), *hues])
    return colours[labels.cpu().long().clamp(min=-1) + 1].permute(2, 0, 1)


def _row_of_panels(images: Sequence[Tensor]) -> list[Image.Image]:
    height, width = images[-1].shape[-2:]
    side = max(height, width)
    zoom = min(math.ceil(_SMALLEST / side), _LARGEST / side)
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    # Enlarging without smoothing shows the pixels that the model saw.
    method = Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX
    return [_to_pillow(image).resize(size, method) for image in images]


def _to_pillow(image: Tensor) -> Image.Image:
    levels = (image.detach().float().nan_to_num().clamp(0, 1) * 255).round().byte().cpu()
    return Image.fromarray(levels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
