import math

import pytest
import torch
import torch.nn.functional as F
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_iou

from trainer.recipes.metrics import dice, hd95, iou, mean_over_classes

pytestmark = pytest.mark.filterwarnings("ignore:::monai")


def blobs(*size):
    """Label maps with patches of classes 0 to 2, some of which touch the border."""
    return F.interpolate(torch.randn(3, 3, *[4] * len(size)), size).argmax(1)


def one_hot(labels):
    return F.one_hot(labels, 3).movedim(-1, 1)


@pytest.mark.parametrize(("size", "spacing"), [((23, 31), None), ((23, 31), (0.5, 2.0)), ((9, 8, 10), None)])
def test_scores_equal_monais(size, spacing):
    prediction, truth = blobs(*size), blobs(*size)
    pair = one_hot(prediction), one_hot(truth)
    torch.testing.assert_close(dice(prediction, truth, 3).float(), compute_dice(*pair))
    torch.testing.assert_close(iou(prediction, truth, 3).float(), compute_iou(*pair))
    expected = compute_hausdorff_distance(*pair, include_background=True, percentile=95, spacing=spacing)
    torch.testing.assert_close(hd95(prediction, truth, 3, spacing=spacing).float(), expected)


def test_a_class_in_neither_map_is_skipped_and_one_in_either_counts():
    truth = torch.tensor([[[0, 1, 1, 0]], [[0, 0, 0, 0]], [[0, 0, 0, 0]], [[0, 0, 2, 0]]])
    prediction = torch.tensor([[[0, 1, 0, 0]], [[0, 0, 0, 0]], [[0, 0, 0, 2]], [[0, 0, 0, 0]]])
    scores = dice(prediction, truth, 3)
    assert mean_over_classes(scores).tolist() == pytest.approx([2 / 3, math.nan, 0, 0], nan_ok=True)
    assert mean_over_classes(scores, include_background=True)[1] == 1
    distances = hd95(prediction, truth, 3)[:, 2].tolist()
    assert distances == pytest.approx([math.nan, math.nan, math.inf, math.inf], nan_ok=True)


@pytest.mark.parametrize(("metric", "perfect"), [(dice, 1), (iou, 1), (hd95, 0)])
def test_ignored_pixels_count_for_nothing(metric, perfect):
    truth, prediction = torch.tensor([[[0, 1, 255, 255]]]), torch.tensor([[[0, 1, 0, 1]]])
    assert metric(prediction, truth, 2, ignore=255).tolist() == [[perfect, perfect]]
    with pytest.raises(ValueError, match="255 is not one of 2 classes"):
        metric(prediction, truth, 2)
