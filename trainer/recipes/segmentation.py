"""`task: segmentation`: gives each pixel a class."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from trainer.recipes import losses
from trainer.recipes.arguments import as_terms, checked, choose_loss, expect_shape, own_model
from trainer.recipes.data.labelled import ROLES, LabelledImages, pad_and_stack, survey_pairs
from trainer.recipes.files.decoding.masks import IGNORED, choose_labels
from trainer.recipes.files.sets import (
    Place,
    Validation,
    as_lists,
    as_val_data,
    find_pairs,
    find_sets,
    join_columns,
)
from trainer.recipes.metrics import overlap
from trainer.recipes.models.unet import UNet
from trainer.recipes.pictures import a_few, contact_sheet, paint
from trainer.task import DEFAULT_SOURCE, Source, Task

_LOSSES: dict[str, Any] = {
    "cross-entropy": losses.cross_entropy,
    "dice": losses.soft_dice,
    "both": losses.cross_entropy_and_dice,
}


class Segmentation(Task):
    """Scores whole images one by one, beside the guess that every pixel has one class."""

    @checked
    def __init__(
        self,
        train: Place,
        val: Validation = None,
        classes: PositiveInt | list[int | str] | None = None,
        ignore_label: int | str | None = None,
        channels: Literal[1, 3] = 3,
        crop_size: PositiveInt | None = None,
        flips: Literal["none", "horizontal", "both"] = "horizontal",
        width: PositiveInt = 32,
        depth: PositiveInt = 4,
        model: str | None = None,
        model_args: dict[str, Any] | None = None,
        loss: str = "both",
        loss_args: dict[str, Any] | None = None,
        include_background: bool = False,
        hd95: bool = False,
    ) -> None:
        self.criterion = choose_loss(loss, loss_args, _LOSSES)
        self.include_background, self.hd95 = include_background, hd95

        train_files, val_files = find_sets(train, val, partial(find_pairs, roles=ROLES), ROLES)
        pairs = survey_pairs(train_files)
        # A rare class may be only in the held-out share, and is no mistake there.
        held_out = survey_pairs(val_files[DEFAULT_SOURCE]).values if isinstance(val, float) else {}
        labels = choose_labels(pairs.values | held_out, classes, ignore_label)
        self.classes = len(labels.values)
        self.train_data = Source(
            LabelledImages(pairs, labels, channels, crop_size, flips), collate=pad_and_stack
        )
        self.val_data = as_val_data(
            val_files, lambda files: LabelledImages(survey_pairs(files), labels, channels), collate=as_lists
        )

        if model:
            self.model = own_model(model, model_args, classes=self.classes, channels=channels)
        else:
            self.model = UNet(self.classes, channels, width, depth)

    def loss(self, batch: Any, source: str) -> dict[str, Tensor]:
        return as_terms(self.criterion(self._logits(batch["image"]), batch["mask"]))

    def evaluate(self, batch: Any, source: str) -> dict[str, Tensor]:
        return join_columns(self._score(logits, truth) for _, logits, truth in self._each_image(batch))

    def summarize(self, columns: dict[str, Any], source: str) -> dict[str, Any]:
        areas = columns.pop("areas")
        by_class = {name: columns.pop(name) for name in ("dice", "iou", "hd95") if name in columns}
        guesses = self._dice_of_constant_guesses(areas)
        return {
            **super().summarize(columns, source),
            **{name: self._mean(scores) for name, scores in by_class.items()},
            **{
                f"dice_class_{label}": score
                for label, score in enumerate(by_class["dice"].nanmean(0))
                if not score.isnan()
            },
            "majority_dice": guesses[int(areas.sum(0).argmax())],
            "best_constant_dice": torch.stack(guesses).nan_to_num().max(),
        }

    def preview(self, batch: Any, source: str) -> dict[str, bytes]:
        shown = {key: [column[row] for row in a_few(len(column))] for key, column in batch.items()}
        rows = [
            (image, paint(logits[0].argmax(0)), paint(truth[0]))
            for image, logits, truth in self._each_image(shown)
        ]
        return {"masks.png": contact_sheet(rows, ["input", "prediction", "truth"])}

    def _each_image(self, batch: Any) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for image, mask in zip(batch["image"], batch["mask"], strict=True):
            yield image, self._logits(image[None]), mask[None]

    def _logits(self, images: Tensor) -> Tensor:
        return expect_shape(self.model(images), (len(images), self.classes, *images.shape[2:])).float()

    def _score(self, logits: Tensor, truth: Tensor) -> dict[str, Tensor]:
        maps = (logits.argmax(1), truth, self.classes)
        scores = {
            **as_terms(self.criterion(logits, truth)),
            "dice": overlap.dice(*maps, ignore=IGNORED),
            "iou": overlap.iou(*maps, ignore=IGNORED),
            "areas": truth[truth != IGNORED].bincount(minlength=self.classes)[None],
        }
        if self.hd95:
            # A missed or invented class costs the image's diagonal. Infinity would hide all other images.
            scores["hd95"] = overlap.hd95(*maps, ignore=IGNORED).clamp(max=math.hypot(*truth.shape[1:]))
        return scores

    def _dice_of_constant_guesses(self, areas: Tensor) -> list[Tensor]:
        """For each class, the score of giving it to every pixel."""
        guessed = (areas.sum(1, keepdim=True) * row for row in torch.eye(self.classes, dtype=torch.float64))
        return [self._mean(2 * guess.minimum(areas) / (guess + areas)) for guess in guessed]

    def _mean(self, scores: Tensor) -> Tensor:
        return overlap.mean_over_classes(scores, include_background=self.include_background).nanmean()
