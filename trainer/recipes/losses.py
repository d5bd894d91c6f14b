"""The recipes' built-in losses. Each is a mean of per-sample values, so micro-batches add up exactly.

Only the contrastive terms are different: they depend on the other samples that they are given.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.recipes.data.vocabulary import PAD
from trainer.recipes.files.decoding.masks import IGNORED


def l1(prediction: Tensor, truth: Tensor) -> Tensor:
    return F.l1_loss(prediction, truth)


def charbonnier(prediction: Tensor, truth: Tensor, epsilon: float = 1e-3) -> Tensor:
    """L1 with its corner rounded off."""
    return ((prediction - truth).square() + epsilon**2).sqrt().mean()


def gradient_difference(prediction: Tensor, truth: Tensor) -> Tensor:
    """L1 between the images' steps from pixel to pixel, across and down."""
    error = prediction - truth
    return (error.diff(dim=-1).abs().mean() + error.diff(dim=-2).abs().mean()) / 2


def cross_entropy(logits: Tensor, mask: Tensor) -> Tensor:
    return _cross_entropy_per_sample(logits, mask, IGNORED)


def soft_dice(logits: Tensor, mask: Tensor, smoothing: float = 1.0) -> Tensor:
    """One minus the Dice of the probabilities, per image and class."""
    classes = torch.arange(logits.shape[1], device=mask.device)[:, None, None]
    truth = mask[:, None] == classes
    probabilities = logits.softmax(1) * (mask != IGNORED)[:, None]
    overlap, areas = (probabilities * truth).sum((2, 3)), (probabilities + truth).sum((2, 3))
    return 1 - ((2 * overlap + smoothing) / (areas + smoothing)).mean()


def cross_entropy_and_dice(logits: Tensor, mask: Tensor, dice_weight: float = 1.0) -> dict[str, Tensor]:
    entropy, dice = cross_entropy(logits, mask), soft_dice(logits, mask)
    return {"loss": entropy + dice_weight * dice, "cross_entropy": entropy, "dice_loss": dice}


def image_text_terms(outputs: Mapping[str, Tensor], batch: Mapping[str, Any], kind: str) -> dict[str, Tensor]:
    """A term for each output of `ImageTextTransformer`."""
    terms = {}
    if "next_words" in outputs:
        name = "answer" if kind == "qa" else "caption"
        terms[name] = _cross_entropy_per_sample(
            outputs["next_words"].float().transpose(1, 2), batch["text"], PAD
        )
    if "keywords" in outputs:
        # Naming the text's words from the image alone teaches the backbone before the decoder attends to it.
        surprise = -outputs["keywords"].float().log_softmax(1).gather(1, batch["text"])
        terms["keywords"] = _mean_per_sample(surprise, batch["text"] != PAD)
    if "similarity" in outputs:
        # Another caption of the same image, or the same caption of another, is no negative.
        targets = batch["matches"] / batch["matches"].sum(1, keepdim=True)
        terms["image_to_text"] = F.cross_entropy(outputs["similarity"], targets)
        terms["text_to_image"] = F.cross_entropy(outputs["similarity"].T, targets)
    return terms


def _cross_entropy_per_sample(logits: Tensor, targets: Tensor, ignore: int) -> Tensor:
    surprise = F.cross_entropy(logits, targets, ignore_index=ignore, reduction="none")
    return _mean_per_sample(surprise, targets != ignore)


def _mean_per_sample(values: Tensor, counted: Tensor) -> Tensor:
    return ((values * counted).flatten(1).sum(1) / counted.flatten(1).sum(1).clamp(min=1)).mean()
