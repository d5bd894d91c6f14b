"""`task: super-resolution`: enlarges images by a whole factor."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from trainer.errors import ConfigError
from trainer.recipes import losses
from trainer.recipes.arguments import as_terms, checked, choose_loss, expect_shape, own_model
from trainer.recipes.data.augment import crop, resize
from trainer.recipes.data.resolutions import ROLES, RandomCrops, WholeImages, find_resolutions
from trainer.recipes.files.sets import Place, Validation, as_lists, as_val_data, find_sets, join_columns
from trainer.recipes.metrics.fidelity import SSIM_WINDOW, psnr, ssim
from trainer.recipes.models.edsr import EDSR
from trainer.recipes.pictures import a_few, contact_sheet
from trainer.task import Task

_CLOSE_UP = 80
"""The side of a preview, in pixels of the input."""


class SuperResolution(Task):
    """Trains on random crops, and scores whole images beside bicubic enlargement."""

    @checked
    def __init__(
        self,
        train: Place,
        val: Validation = None,
        scale: PositiveInt = 2,
        channels: Literal[1, 3] = 3,
        crop_size: PositiveInt | None = None,
        crops_per_image: PositiveInt = 1,
        flips: bool = True,
        width: PositiveInt = 64,
        depth: PositiveInt = 16,
        residual_scale: PositiveFloat = 1.0,
        model: str | None = None,
        model_args: dict[str, Any] | None = None,
        loss: str = "l1",
        loss_args: dict[str, Any] | None = None,
        border: NonNegativeInt = 0,
        luma: bool = True,
        clamp: bool = False,
    ) -> None:
        crop_size = crop_size or 48 * scale
        if crop_size % scale:
            raise ConfigError(f"args.crop_size ({crop_size}) must be a multiple of args.scale ({scale})")
        self.criterion = choose_loss(loss, loss_args, {"l1": losses.l1, "charbonnier": losses.charbonnier})
        self.metrics = {m.__name__: partial(m, border=border, luma=luma, clamp=clamp) for m in (psnr, ssim)}
        if model:
            self.model = own_model(model, model_args, scale=scale, channels=channels)
        else:
            self.model = EDSR(scale, channels, width, depth, residual_scale)

        train_files, val_files = find_sets(train, val, find_resolutions, ROLES)
        images = partial(WholeImages, scale=scale, channels=channels)
        whole = images(train_files, smallest=crop_size, why="args.crop_size")
        self.train_data = RandomCrops(whole, scale, crop_size, crops_per_image, flips)
        self.val_data = as_val_data(
            val_files, partial(images, smallest=SSIM_WINDOW + 2 * border, why="SSIM"), collate=as_lists
        )

    def loss(self, batch: Any, source: str) -> dict[str, Tensor]:
        return as_terms(self.criterion(self._enlarge(batch["lr"], batch["hr"]), batch["hr"]))

    def evaluate(self, batch: Any, source: str) -> dict[str, Tensor]:
        return join_columns(
            {
                **as_terms(self.criterion(prediction, truth)),
                **{name: metric(prediction, truth) for name, metric in self.metrics.items()},
                **{f"bicubic_{name}": metric(bicubic, truth) for name, metric in self.metrics.items()},
            }
            for _, bicubic, prediction, truth in self._each_image(batch)
        )

    def preview(self, batch: Any, source: str) -> dict[str, bytes]:
        shown = {role: [batch[role][row] for row in a_few(len(batch[role]))] for role in ROLES}
        rows = [_close_up(images) for images in self._each_image(shown)]
        return {"images.png": contact_sheet(rows, ["input", "bicubic", "prediction", "truth"])}

    def _each_image(self, batch: Any) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        for low, truth in zip(batch["lr"], batch["hr"], strict=True):
            low, truth = low[None], truth[None]
            yield low, resize(low, *truth.shape[-2:]), self._enlarge(low, truth), truth

    def _enlarge(self, low: Tensor, truth: Tensor) -> Tensor:
        return expect_shape(self.model(low), truth.shape).float()


def _close_up(images: Sequence[Tensor]) -> list[Tensor]:
    """The middle of each batch of one. A whole image, shrunk to fit, would hide the detail that matters."""
    height, width = images[0].shape[-2:]
    side = min(height, width, _CLOSE_UP)
    window = (height - side) // 2, (width - side) // 2, side, side
    return [crop(image[0], *(image.shape[-1] // width * edge for edge in window)) for image in images]
