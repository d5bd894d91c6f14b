import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.recipe_files import batch_of, noise, save, scores_of, truncate, write_photos, write_rows
from trainer.errors import ConfigError
from trainer.recipes.super_resolution import SuperResolution


def build(train, **options):
    return SuperResolution(train, **{"val": train, "crop_size": 12, "width": 4, "depth": 1, **options})


def write_pair(folder, scale=2):
    low = noise(9, 13)
    save(folder / "LR" / "0001x2.png", low)
    save(folder / "HR" / "0001.png", np.pad(low.repeat(scale, 0).repeat(scale, 1), [(0, 1), (0, 1), (0, 0)]))
    return folder


@pytest.mark.parametrize("scale", [1, 2, 3, 4])
def test_an_untrained_network_scores_as_bicubic_on_images_of_odd_sizes(tmp_path, scale):
    scores = scores_of(build(write_photos(tmp_path), scale=scale))
    assert (scores["psnr"], scores["ssim"]) == (scores["bicubic_psnr"], scores["bicubic_ssim"])


def test_downscaling_is_pillows_bicubic(tmp_path):
    pixels = noise(24, 30) // 2 + 64
    save(tmp_path / "a.png", pixels)
    expected = np.array(Image.fromarray(pixels).resize((15, 12), Image.Resampling.BICUBIC))
    made = build(tmp_path).val_data.dataset[0]["lr"].permute(1, 2, 0).numpy()
    assert np.abs((255 * made).round() - expected).max() <= 1


def test_crops_and_flips_keep_a_pair_aligned(tmp_path):
    batch = batch_of(build(write_pair(tmp_path), crops_per_image=20).train_data)
    assert torch.equal(batch["hr"], batch["lr"].repeat_interleave(2, 2).repeat_interleave(2, 3))
    assert len(batch["lr"].unique(dim=0)) > 5


def test_a_manifest_lists_pairs_or_single_images(tmp_path):
    write_pair(tmp_path)
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"lr": "LR/0001x2.png", "hr": "HR/0001.png"}])
    singles = write_rows(tmp_path / "singles.jsonl", [{"image": "HR/0001.png"}])
    assert scores_of(build(pairs)) == scores_of(build(tmp_path))
    assert scores_of(build(singles)) == scores_of(build(tmp_path / "HR")) != scores_of(build(pairs))


def test_charbonnier_is_a_rounded_l1(tmp_path):
    write_photos(tmp_path)
    l1 = scores_of(build(tmp_path))["loss"]
    assert (
        l1 < scores_of(build(tmp_path, loss="charbonnier", loss_args={"epsilon": 0.01}))["loss"] < l1 + 0.01
    )


def test_bad_files_are_named_before_training(tmp_path):
    with pytest.raises(
        ConfigError, match=r"0001\.png is 40x28, which is not 2 times the 13x9 of .*0001x2\.png"
    ):
        build(write_pair(tmp_path / "pairs", scale=3))
    photos = write_photos(tmp_path / "photos")
    with pytest.raises(ConfigError, match=r"0\.png is 24x24, but args\.crop_size needs 26"):
        build(photos, crop_size=26)
    with pytest.raises(ConfigError, match=r"0\.png is 24x24, but SSIM needs 25"):
        build(photos, border=7)
    truncate(photos / "1.png")
    with pytest.raises(ConfigError, match=r"1\.png cannot be read"):
        build(photos)
