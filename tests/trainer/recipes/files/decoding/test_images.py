import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from tests.support.recipe_files import noise, save, truncate
from trainer.errors import ConfigError
from trainer.recipes.files.decoding.images import image_size, read_image


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
@pytest.mark.parametrize("channels", [1, 3])
def test_every_mode_gives_the_same_pixels(tmp_path, mode, channels):
    chequer = np.indices((5, 7)).sum(0) % 2
    path = save(tmp_path / "a.TIF", Image.fromarray(255 * chequer.astype(np.uint8)).convert(mode))
    assert torch.equal(read_image(path, channels), torch.tensor(chequer).float().expand(channels, 5, 7))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_16_bit_grey_keeps_its_range_and_depth(tmp_path, name):
    levels = np.array([[0, 300, 301, 65535]], np.uint16)
    assert (read_image(save(tmp_path / name, levels))[1] * 65535).round().tolist() == levels.tolist()


def test_transparent_pixels_are_white_whatever_hides_under_them(tmp_path):
    pixels = np.array([[[9, 200, 30, 0], [0, 0, 0, 255]]], np.uint8)
    assert read_image(save(tmp_path / "a.png", pixels))[:, 0].tolist() == [[1, 0]] * 3


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
def test_exif_rotation_is_applied_once(tmp_path, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    plain = read_image(save(tmp_path / f"plain-{name}", noise(8, 16)))
    turned = save(tmp_path / name, noise(8, 16), exif=exif)
    assert torch.equal(read_image(turned), plain.rot90(-1, (1, 2)))
    assert image_size(turned) == (16, 8)


@pytest.mark.parametrize("name", ["cut.png", "cut.jpg", "cut.bmp", "cut.tif", "cut.webp"])
def test_a_truncated_file_is_named(tmp_path, name):
    truncate(save(tmp_path / name, noise(64, 64)))
    with pytest.raises(ConfigError, match=f"{name} cannot be read"):
        image_size(tmp_path / name)


def test_floats_of_an_unknown_range_are_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"ct\.tif has values from -1000 to 400"):
        read_image(save(tmp_path / "ct.tif", np.array([[-1000, 400]], np.float32)))
