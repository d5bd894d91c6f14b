"""PSNR and SSIM as BasicSR defines them, which is what super-resolution papers report.

Images are (batch, channels, height, width) in [0, 1]. Each score is one float64 per image.
"""

import torch
from torch import Tensor

SSIM_WINDOW = 11
_LUMA = (65.481, 128.553, 24.966)


def psnr(
    prediction: Tensor, truth: Tensor, *, border: int = 0, luma: bool = True, clamp: bool = False
) -> Tensor:
    """Peak signal-to-noise ratio in decibels. Equal images score 80."""
    prediction, truth = _prepare(prediction, truth, border, luma, clamp)
    return -10 * torch.log10((prediction - truth).square().mean((1, 2, 3)) + 1e-8)


def ssim(
    prediction: Tensor, truth: Tensor, *, border: int = 0, luma: bool = True, clamp: bool = False
) -> Tensor:
    """Structural similarity over 11x11 Gaussian windows, without padding."""
    return structural_similarity(*_prepare(prediction, truth, border, luma, clamp))


def structural_similarity(a: Tensor, b: Tensor) -> Tensor:
    """SSIM of each image, averaged over channels, in the inputs' precision. It has a gradient."""
    if min(a.shape[-2:]) < SSIM_WINDOW:
        raise ValueError(f"SSIM needs {SSIM_WINDOW} pixels each way, but got {tuple(a.shape[-2:])}")
    # The usual 6.5025 and 58.5225, for values that are 255 times smaller.
    c1, c2 = 0.01**2, 0.03**2
    mean_a, mean_b = _blur(a), _blur(b)
    product, squares = mean_a * mean_b, mean_a.square() + mean_b.square()
    covariance = _blur(a * b) - product
    variances = _blur(a.square() + b.square()) - squares
    return ((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))).mean((1, 2, 3))


def _blur(images: Tensor) -> Tensor:
    # Shifted sums rather than a convolution, which autocast and TF32 would round too coarsely for variances.
    bell = torch.exp(
        -((torch.arange(SSIM_WINDOW, dtype=torch.float64) - SSIM_WINDOW // 2) ** 2) / (2 * 1.5**2)
    )
    first, *others = (bell / bell.sum()).tolist()
    for axis in (-1, -2):
        length = images.shape[axis] - SSIM_WINDOW + 1
        total = images.narrow(axis, 0, length) * first
        for offset, weight in enumerate(others, 1):
            total = total.add(images.narrow(axis, offset, length), alpha=weight)
        images = total
    return images


def _prepare(
    prediction: Tensor, truth: Tensor, border: int, luma: bool, clamp: bool
) -> tuple[Tensor, Tensor]:
    if prediction.shape != truth.shape or truth.ndim != 4:
        raise ValueError(
            "Expected two batches of one shape (batch, channels, height, width), "
            f"but got {tuple(prediction.shape)} and {tuple(truth.shape)}"
        )
    height, width = truth.shape[-2:]
    if not 0 <= 2 * border < min(height, width):
        raise ValueError(f"A border of {border} does not fit an image of {width}x{height}")
    pair = torch.stack([prediction.double(), truth.double()])
    pair = pair[..., border : height - border, border : width - border]
    if clamp:
        pair = pair.clamp(0, 1)
    if luma and truth.shape[1] == 3:
        pair = (16 + (pair * pair.new_tensor(_LUMA)[:, None, None]).sum(2, keepdim=True)) / 255
    return pair[0], pair[1]
