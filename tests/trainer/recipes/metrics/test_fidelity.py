import numpy as np
import pytest
import torch
from skimage import color, data, metrics

from trainer.recipes.metrics import psnr, ssim


@pytest.fixture(scope="module")
def pair():
    truth = data.chelsea()[100:147, 150:203] / 255
    return truth + np.random.RandomState(0).normal(0, 0.2, truth.shape), truth


def batch(image):
    return torch.from_numpy(image).permute(2, 0, 1)[None]


@pytest.mark.parametrize("luma", [True, False])
@pytest.mark.parametrize(("border", "clamp"), [(0, False), (4, True)])
def test_scores_equal_scikit_images(pair, luma, border, clamp):
    a, b = (image[border : 47 - border, border : 53 - border] for image in pair)
    a = a.clip(0, 1) if clamp else a
    a, b = (color.rgb2ycbcr(image)[..., :1] if luma else 255 * image for image in (a, b))
    expected_ssim = metrics.structural_similarity(
        a, b, data_range=255, channel_axis=2, gaussian_weights=True, sigma=1.5, use_sample_covariance=False
    )
    options = {"luma": luma, "border": border, "clamp": clamp}
    assert ssim(*map(batch, pair), **options).item() == pytest.approx(expected_ssim, abs=1e-10)
    expected_psnr = metrics.peak_signal_noise_ratio(b, a, data_range=255)
    assert psnr(*map(batch, pair), **options).item() == pytest.approx(expected_psnr, abs=1e-5)


@pytest.mark.parametrize("channels", [1, 3])
def test_equal_images_get_the_best_finite_scores(channels):
    images = torch.stack([torch.zeros(channels, 11, 11), torch.rand(channels, 11, 11)])
    assert psnr(images, images).tolist() == pytest.approx([80, 80])
    assert ssim(images, images).tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize("metric", [psnr, ssim])
def test_autocast_changes_nothing(pair, metric):
    a, b = (batch(image).float() for image in pair)
    with torch.autocast("cpu", torch.bfloat16):
        inside = metric(a, b)
    assert inside.dtype == torch.float64
    assert torch.equal(inside, metric(a, b))


def test_images_that_cannot_be_scored_are_refused():
    images = torch.rand(1, 3, 12, 12)
    with pytest.raises(ValueError, match="11 pixels"):
        ssim(images, images, border=1)
    with pytest.raises(ValueError, match="border of 6"):
        psnr(images, images, border=6)
    with pytest.raises(ValueError, match="one shape"):
        psnr(images, images[:, :1])
