"""Dice, IoU and HD95 of label maps.

Maps are integer tensors of (batch, height, width), or with more spatial axes. Each score is a float64 tensor
of (batch, classes), NaN where a class is in neither map. Pixels whose truth is `ignore` belong to no class.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.recipes.extra import recipes_extra


def dice(prediction: Tensor, truth: Tensor, classes: int, *, ignore: int | None = None) -> Tensor:
    """Twice the overlap, over the sum of both areas."""
    overlap, areas = _overlap_and_areas(prediction, truth, classes, ignore)
    return 2 * overlap / areas


def iou(prediction: Tensor, truth: Tensor, classes: int, *, ignore: int | None = None) -> Tensor:
    """The overlap, over the union."""
    overlap, areas = _overlap_and_areas(prediction, truth, classes, ignore)
    return overlap / (areas - overlap)


def hd95(
    prediction: Tensor,
    truth: Tensor,
    classes: int,
    *,
    ignore: int | None = None,
    spacing: Sequence[float] | None = None,
) -> Tensor:
    """The 95th percentile of the distance from one outline to the other, in the worse direction.

    It is in pixels unless `spacing` gives a pixel's size along each axis, and infinite where only one map
    has the class.
    """
    predicted, true = (labels.cpu().numpy() for labels in _checked(prediction, truth, classes, ignore))
    scores = [
        [_outline_distance(a == label, b == label, spacing) for label in range(classes)]
        for a, b in zip(predicted, true, strict=True)
    ]
    return torch.tensor(scores, dtype=torch.float64)


def mean_over_classes(scores: Tensor, *, include_background: bool = False) -> Tensor:
    """One score per image, skipping absent classes. Average these with `nanmean`."""
    return scores[:, 0 if include_background else 1 :].nanmean(1)


def _checked(prediction: Tensor, truth: Tensor, classes: int, ignore: int | None) -> list[Tensor]:
    """Both maps, with ignored pixels moved to an extra class after the last."""
    if prediction.shape != truth.shape:
        raise ValueError(f"The shapes differ: {tuple(prediction.shape)} and {tuple(truth.shape)}")
    maps = [prediction.long(), truth.long()]
    ignored = torch.zeros_like(truth, dtype=torch.bool) if ignore is None else maps[1] == ignore
    for labels in maps:
        if len(wrong := labels[((labels < 0) | (labels >= classes)) & ~ignored]):
            raise ValueError(f"The label {wrong[0]} is not one of {classes} classes")
    return [labels.masked_fill(ignored, classes) for labels in maps]


def _overlap_and_areas(
    prediction: Tensor, truth: Tensor, classes: int, ignore: int | None
) -> tuple[Tensor, Tensor]:
    def areas(maps: Tensor) -> Tensor:
        return torch.stack(
            [labels.flatten().bincount(minlength=classes)[:classes] for labels in maps]
        ).double()

    prediction, truth = _checked(prediction, truth, classes, ignore)
    return areas(truth.masked_fill(prediction != truth, classes)), areas(prediction) + areas(truth)


def _outline_distance(a: NDArray[np.bool_], b: NDArray[np.bool_], spacing: Sequence[float] | None) -> float:
    with recipes_extra():
        from scipy.ndimage import binary_erosion
        from scipy.spatial import KDTree

    if not (a.any() and b.any()):
        return math.inf if a.any() or b.any() else math.nan
    first, second = (np.argwhere(area & ~binary_erosion(area)) * np.asarray(spacing or 1) for area in (a, b))
    directions = ((first, second), (second, first))
    return max(float(np.percentile(KDTree(to).query(start)[0], 95)) for start, to in directions)
