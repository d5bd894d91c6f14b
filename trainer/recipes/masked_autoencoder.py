"""`task: masked-autoencoder`: learns image features by rebuilding hidden patches."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from trainer.errors import ConfigError
from trainer.recipes.arguments import as_terms, checked, choose_loss, expect_shape, own_model
from trainer.recipes.data.squares import Squares
from trainer.recipes.files.sets import Place, Validation, as_val_data, find_images, find_sets
from trainer.recipes.losses import gradient_difference
from trainer.recipes.metrics.fidelity import SSIM_WINDOW, structural_similarity
from trainer.recipes.models.lpips import LPIPS, SMALLEST_IMAGE, Network
from trainer.recipes.models.masked_vit import MaskedViT
from trainer.recipes.models.transformer import patches_per_side, patchify, unpatchify
from trainer.recipes.pictures import a_few, contact_sheet
from trainer.task import Task

Term = Literal["mse", "ssim", "lpips", "gradient"]


@dataclass(frozen=True)
class Rebuilt:
    """What a loss is given. Patches are (batch, patches, values), and normalised if the targets are."""

    predicted: Tensor
    target: Tensor
    hidden: Tensor
    """Which patches the encoder did not see, as booleans of (batch, patches)."""
    image: Tensor
    """The visible patches with the predicted ones between them, as pixels."""
    original: Tensor

    def mean_over_hidden(self, patches: Tensor) -> Tensor:
        """Each image's mean hidden patch, as (batch, values)."""
        return (patches * self.hidden[..., None]).sum(1) / self.hidden.sum(1, keepdim=True)

    def error_of(self, patches: Tensor) -> Tensor:
        """Each image's squared error over its hidden patches."""
        return self.mean_over_hidden((patches - self.target).square()).mean(1)


class MaskedAutoencoder(Task):
    """Masks come from torch's global generator, so validation sees the same ones each time."""

    @checked
    def __init__(
        self,
        train: Place,
        val: Validation = None,
        image_size: PositiveInt = 224,
        channels: Literal[1, 3] = 3,
        min_crop_area: Annotated[float, Field(gt=0, le=1)] = 0.2,
        flips: bool = True,
        check_files: bool = True,
        patch_size: PositiveInt = 16,
        mask_ratio: float = 0.75,
        normalize_patches: bool = False,
        width: PositiveInt = 768,
        depth: PositiveInt = 12,
        heads: PositiveInt = 12,
        decoder_width: PositiveInt = 512,
        decoder_depth: PositiveInt = 8,
        decoder_heads: PositiveInt = 16,
        model: str | None = None,
        model_args: dict[str, Any] | None = None,
        loss: str | dict[Term, NonNegativeFloat] = "mse",
        loss_args: dict[str, Any] | None = None,
        lpips_network: Network = "vgg",
        lpips_backbone: Path | None = None,
        lpips_heads: Path | None = None,
    ) -> None:
        self.patch_size, self.normalize_patches = patch_size, normalize_patches
        patches = patches_per_side(image_size, patch_size) ** 2
        self.visible_patches = round(patches * (1 - mask_ratio))
        if not 0 < self.visible_patches < patches:
            raise ConfigError(
                f"args.mask_ratio ({mask_ratio}) must hide some of {patches} patches, but not all"
            )

        shape = {"image_size": image_size, "patch_size": patch_size, "channels": channels}
        if model:
            self.model = own_model(model, model_args, **shape)
        else:
            sizes = (width, depth, heads, decoder_width, decoder_depth, decoder_heads)
            self.model = MaskedViT(image_size, patch_size, channels, *sizes)

        if isinstance(loss, str):
            self.criterion = choose_loss(loss, loss_args, {"mse": _masked_mse})
        else:
            self.criterion = self._combined_loss
            self.weights = {term: weight for term, weight in loss.items() if weight}
            _check_terms(self.weights, image_size, lpips_network)
            if "lpips" in self.weights:
                self.lpips = LPIPS(lpips_network, lpips_backbone, lpips_heads)

        train_files, val_files = find_sets(train, val, find_images)
        squares = partial(Squares, size=image_size, channels=channels, check=check_files)
        self.train_data = squares(train_files, min_area=min_crop_area, flips=flips)
        self.val_data = as_val_data(val_files, squares)

    def loss(self, batch: Tensor, source: str) -> dict[str, Tensor]:
        return as_terms(self.criterion(self._rebuild(batch)))

    def evaluate(self, batch: Tensor, source: str) -> dict[str, Tensor]:
        rebuilt = self._rebuild(batch)
        visible = ~rebuilt.hidden[..., None]
        mean_visible = (rebuilt.target * visible).sum(1, keepdim=True) / self.visible_patches
        return {
            **as_terms(self.criterion(rebuilt)),
            "mse": rebuilt.error_of(rebuilt.predicted),
            "visible_mean_mse": rebuilt.error_of(mean_visible),
            "mean_patch": rebuilt.mean_over_hidden(rebuilt.target),
            "mean_square": rebuilt.mean_over_hidden(rebuilt.target.square()).mean(1),
        }

    def summarize(self, columns: dict[str, Any], source: str) -> dict[str, Any]:
        # The error of always predicting the set's mean patch is the variance of its patches.
        mean_patch, mean_square = (
            columns.pop(name).double().mean(0) for name in ("mean_patch", "mean_square")
        )
        return {
            **super().summarize(columns, source),
            "mean_patch_mse": mean_square - mean_patch.square().mean(),
        }

    def preview(self, batch: Tensor, source: str) -> dict[str, bytes]:
        images = batch[a_few(len(batch))]
        rebuilt = self._rebuild(images)
        seen = patchify(images, self.patch_size).masked_fill(rebuilt.hidden[..., None], 0.5)
        rows = list(zip(unpatchify(seen, self.patch_size), rebuilt.image, images, strict=True))
        return {"patches.png": contact_sheet(rows, ["input", "prediction", "truth"])}

    def _rebuild(self, images: Tensor) -> Rebuilt:
        pixels = patchify(images, self.patch_size)
        order = torch.rand(pixels.shape[:2], device=images.device).argsort(stable=True)
        hidden = order.argsort() >= self.visible_patches
        predicted = expect_shape(self.model(images, order[:, : self.visible_patches]), pixels.shape).float()
        target, painted = pixels, predicted
        if self.normalize_patches:
            mean, spread = pixels.mean(2, keepdim=True), (pixels.var(2, keepdim=True) + 1e-6).sqrt()
            target, painted = (pixels - mean) / spread, predicted * spread + mean
        image = unpatchify(torch.where(hidden[..., None], painted, pixels), self.patch_size)
        return Rebuilt(predicted, target, hidden, image, images)

    def _combined_loss(self, rebuilt: Rebuilt) -> dict[str, Tensor]:
        terms = {term: self._measure(term, rebuilt) for term in self.weights}
        total = torch.stack([self.weights[term] * value for term, value in terms.items()]).sum()
        # A score called `ssim` that falls as the images improve would mislead.
        return {"loss": total, **{"ssim_loss" if term == "ssim" else term: terms[term] for term in terms}}

    def _measure(self, term: Term, rebuilt: Rebuilt) -> Tensor:
        pair = rebuilt.image, rebuilt.original
        match term:
            case "mse":
                return _masked_mse(rebuilt)
            case "ssim":
                return 1 - structural_similarity(*pair).mean()
            case "lpips":
                return torch.mean(self.lpips(*pair))
            case "gradient":
                return gradient_difference(*pair)


def _masked_mse(rebuilt: Rebuilt) -> Tensor:
    return rebuilt.error_of(rebuilt.predicted).mean()


def _check_terms(weights: dict[Term, float], image_size: int, network: Network) -> None:
    if not weights:
        raise ConfigError("args.loss needs a term with a weight above 0")
    for term, smallest in (("ssim", SSIM_WINDOW), ("lpips", SMALLEST_IMAGE[network])):
        if term in weights and image_size < smallest:
            raise ConfigError(f"args.loss: {term} needs an image_size of at least {smallest}")
