"""Scores by their fields' usual definitions, for the recipes and for users' own tasks."""

from trainer.recipes.metrics.fidelity import psnr, ssim
from trainer.recipes.metrics.overlap import dice, hd95, iou, mean_over_classes
from trainer.recipes.metrics.retrieval import recall_at_k
from trainer.recipes.metrics.text import cider, exact_match

__all__ = ["cider", "dice", "exact_match", "hd95", "iou", "mean_over_classes", "psnr", "recall_at_k", "ssim"]
