from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.recipe_files import save, stripes
from trainer.errors import ConfigError
from trainer.recipes.files.decoding.masks import IGNORED, Labels, choose_labels, read_mask


def labels_of(*values, classes=None, ignore=None):
    return choose_labels({Path(f"{n}.png"): found for n, found in enumerate(values)}, classes, ignore)


def with_palette(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    return image


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I"])
def test_a_black_and_white_mask_reads_alike_in_every_mode(tmp_path, mode):
    mask = stripes([0, 255])
    assert read_mask(save(tmp_path / "m.tif", Image.fromarray(mask).convert(mode))).tolist() == mask.tolist()


def test_a_colour_palette_gives_its_indices(tmp_path):
    image = with_palette(stripes([0, 1, 2]), [0, 0, 0, 128, 0, 0, 0, 128, 0])
    assert read_mask(save(tmp_path / "m.png", image)).tolist() == stripes([0, 1, 2]).tolist()


def test_a_reordered_grey_palette_gives_its_levels(tmp_path):
    image = with_palette(stripes([0, 1, 2]), [2, 2, 2, 0, 0, 0, 1, 1, 1])
    assert read_mask(save(tmp_path / "m.png", image)).tolist() == stripes([2, 0, 1]).tolist()


def test_jpeg_noise_is_removed_from_a_black_and_white_mask(tmp_path):
    assert read_mask(save(tmp_path / "m.jpg", stripes([0, 255]))).tolist() == stripes([0, 255]).tolist()


@pytest.mark.parametrize("values", [[0, 1, 2], [0, 128, 255]])
def test_other_jpeg_masks_are_refused(tmp_path, values):
    with pytest.raises(ConfigError, match=r"m\.jpg: JPEG"):
        read_mask(save(tmp_path / "m.jpg", stripes(values)))


@pytest.mark.parametrize(
    ("found", "options", "expected"),
    [
        ([[0, 1], [0, 3]], {}, Labels((0, 1, 2, 3))),
        ([[0], [0, 255]], {}, Labels((0, 255))),
        ([[0, 65535]], {}, Labels((0, 65535))),
        ([[0, 255]], {"classes": 2}, Labels((0, 255))),
        ([[0, 128, 255]], {"ignore": 128}, Labels((0, 255), 128)),
        ([[0, 1, 255]], {}, Labels((0, 1), 255)),
        ([[0, 1], [2, 255]], {}, Labels((0, 1, 2), 255)),
        ([[0, 1], [0, 255]], {"ignore": 255}, Labels((0, 1), 255)),
        ([[-1, 0, 1]], {"ignore": -1}, Labels((0, 1), -1)),
        ([[0, 1]], {"classes": 4}, Labels((0, 1, 2, 3))),
        ([[0, 128, 255]], {"classes": [0, 255, 128]}, Labels((0, 255, 128))),
    ],
)
def test_classes_come_from_the_data(found, options, expected):
    assert labels_of(*found, **options) == expected


@pytest.mark.parametrize(
    ("found", "message"),
    [
        ([[0, 1], [0, 255]], r"0\.png marks pixels with 1, but 1\.png with 255"),
        ([[0, 128, 255]], r"0, 128, 255, which do not look like class numbers"),
        ([[0, 1, 2], [0, 77]], r"see 1\.png"),
        ([list(range(256))], "do not look like class numbers"),
        ([[0], [0]], "No training mask has any foreground"),
    ],
)
def test_ambiguous_values_are_not_guessed_at(found, message):
    with pytest.raises(ConfigError, match=message):
        labels_of(*found)


def test_colours_work_once_they_are_listed(tmp_path):
    path = save(tmp_path / "m.png", np.array([[[0, 0, 0], [255, 0, 0], [9, 9, 9]]], np.uint8))
    stored = read_mask(path)
    with pytest.raises(ConfigError, match='0, 9, "#ff0000"'):
        labels_of(stored.unique().tolist())
    labels = labels_of(stored.unique().tolist(), classes=["#000000", "#FF0000"], ignore="#090909")
    assert labels.classes_of(stored, path).tolist() == [[0, 1, IGNORED]]
