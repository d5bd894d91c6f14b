import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.recipe_files import batch_of, save, scores_of, stripes, write_labelled
from trainer.errors import ConfigError
from trainer.recipes.segmentation import Segmentation


def build(train, **options):
    return Segmentation(train, **{"val": train, "width": 4, "depth": 2, **options})


class Constant(torch.nn.Module):
    def __init__(self, label, classes):
        super().__init__()
        self.logits = F.one_hot(torch.tensor(label), classes).float()

    def forward(self, images):
        return self.logits[:, None, None].expand(len(images), -1, *images.shape[2:])


def test_the_network_has_one_output_per_class_in_the_data(tmp_path):
    task = build(write_labelled(tmp_path, stripes([0, 1]), stripes([3, 2, 255])))
    assert task.model(torch.rand(1, 3, 7, 13)).shape == (1, 4, 7, 13)


@pytest.mark.parametrize("highest", [(1, 2), (2, 1)])
def test_a_held_out_share_cannot_lose_a_class(tmp_path, highest):
    assert build(write_labelled(tmp_path, *(stripes([0, label]) for label in highest)), val=0.5).classes == 3


def test_dice_is_a_mean_over_classes_and_then_over_images(tmp_path):
    task = build(write_labelled(tmp_path, stripes([1, 1, 2]), stripes([0, 1, 255])), hd95=True)
    task.model = Constant(1, 3)
    scores = scores_of(task)
    assert scores["dice"] == pytest.approx(((4 / 5 + 0) / 2 + 2 / 3) / 2)
    assert scores["iou"] == pytest.approx(((2 / 3 + 0) / 2 + 1 / 2) / 2)
    assert scores["dice_class_1"] == pytest.approx((4 / 5 + 2 / 3) / 2)
    assert scores["majority_dice"] == scores["best_constant_dice"] == pytest.approx(scores["dice"])
    assert scores["hd95"] == pytest.approx(((7 + math.hypot(18, 21)) / 2 + 7) / 2)


def test_an_image_without_foreground_is_left_out_unless_background_counts(tmp_path):
    write_labelled(tmp_path, stripes([0]), stripes([0, 0, 255]))
    for include_background, expected in ((False, 0), (True, (1 + 0.4) / 2)):
        task = build(tmp_path, include_background=include_background)
        task.model = Constant(0, 2)
        assert scores_of(task)["dice"] == pytest.approx(expected)


@pytest.mark.parametrize("loss", ["cross-entropy", "dice", "both"])
def test_ignored_pixels_and_padding_get_no_gradient(tmp_path, loss):
    masks = stripes([0, 1, 255]), stripes([1, 0], 9, 11), stripes([255])
    task = build(write_labelled(tmp_path, *masks), loss=loss, flips="none")
    logits = torch.randn(3, 2, 18, 21, requires_grad=True)
    task.model = lambda images: logits
    task.loss(batch_of(task.train_data), "default")["loss"].backward()
    counted = torch.zeros(3, 18, 21, dtype=torch.bool)
    counted[0, :, :14] = counted[1, :9, :11] = True
    assert torch.equal(logits.grad[:, 0] != 0, counted)


def test_crops_and_flips_keep_image_and_mask_aligned(tmp_path):
    mask = 255 * (torch.rand(20, 30) < 0.5).byte().numpy()
    for role in ("images", "masks"):
        save(tmp_path / role / "a.png", mask)
    samples = [build(tmp_path, crop_size=24, flips="both").train_data.dataset[0] for _ in range(10)]
    assert all(torch.equal(sample["image"][0].long(), sample["mask"]) for sample in samples)
    assert {sample["mask"].shape for sample in samples} == {(20, 24)}
    assert len(torch.stack([sample["mask"] for sample in samples]).unique(dim=0)) > 1


def test_bad_masks_are_named_before_training(tmp_path):
    train = write_labelled(tmp_path / "train", stripes([0, 1]), stripes([0, 2]))
    with pytest.raises(ConfigError, match=r"train/masks/1\.png holds the label 2"):
        build(train, classes=2)
    with pytest.raises(ConfigError, match=r"val/masks/0\.png holds the label 3"):
        build(train, val=write_labelled(tmp_path / "val", stripes([0, 3])))
    save(train / "masks" / "0.png", stripes([0, 1], 5, 6))
    with pytest.raises(ConfigError, match=r"masks/0\.png is 6x5, but .*images/0\.png is 21x18"):
        build(train)
