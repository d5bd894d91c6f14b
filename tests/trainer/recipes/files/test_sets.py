import shutil
from functools import partial

import pytest

from tests.support.recipe_files import save, write_photos
from trainer.errors import ConfigError
from trainer.recipes.files.sets import find_images, find_pairs, find_sets

ROLES = ("images", "masks")


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def names(files):
    return [tuple(path.name for path in entry) for entry in files]


def test_a_folder_gives_its_images_in_natural_order_without_clutter(tmp_path):
    clutter = ["._1.png", ".DS_Store", "Thumbs.db", "notes.txt", ".cache/4.png", "__MACOSX/5.png"]
    touch(tmp_path, "10.JPG", "2.Png", "sub/1.jpeg", *clutter)
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert names(find_images(tmp_path)) == [("2.Png",), ("10.JPG",), ("1.jpeg",)]


def test_a_folder_without_images_says_what_it_holds(tmp_path):
    with pytest.raises(ConfigError, match=r"holds no images, only \.dcm"):
        find_images(touch(tmp_path, "scan.dcm"))


@pytest.mark.parametrize(
    ("image", "mask"),
    [("a.JPG", "a.png"), ("a.png", "a_mask.png"), ("0001x2.png", "0001.png"), ("A_LR.png", "a_HR.png")],
)
def test_pairs_are_found_by_name(tmp_path, image, mask):
    touch(tmp_path, f"Images/{image}", f"masks/{mask}", "Images/0.png", "masks/0.png")
    assert names(find_pairs(tmp_path, ROLES)) == [("0.png", "0.png"), (image, mask)]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("images/b.png", r"images/b\.png has no partner in .*masks"),
        ("masks/b.png", r"masks/b\.png has no partner in .*images"),
        ("images/a.jpg", r"a\.jpg and .*a\.png have the same name"),
    ],
)
def test_a_file_that_cannot_be_paired_is_named(tmp_path, extra, message):
    with pytest.raises(ConfigError, match=message):
        find_pairs(touch(tmp_path, "images/a.png", "masks/a.png", extra), ROLES)


def test_pairs_can_come_from_a_manifest(tmp_path):
    touch(tmp_path, "x/a.png", "x/b.png")
    (tmp_path / "pairs.csv").write_text("mask;image\nx\\b.png;x/a.png\n")
    assert names(find_pairs(tmp_path / "pairs.csv", ROLES)) == [("a.png", "b.png")]


def test_validation_sets_may_be_one_pair_of_folders_or_named(tmp_path):
    touch(tmp_path, "images/a.png", "masks/a.png")
    pair = {role: tmp_path / role for role in ROLES}
    sets = partial(find_sets, tmp_path, find=partial(find_pairs, roles=ROLES), roles=ROLES)
    assert list(sets(pair)[1]) == ["default"]
    assert list(sets({"near": pair, "far": tmp_path})[1]) == ["near", "far"]


def test_a_held_out_share_is_the_same_wherever_the_folder_is(tmp_path):
    write_photos(tmp_path / "here", [(4, 4)] * 10)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    train, val = find_sets(tmp_path / "here", 0.2, find_images)
    assert (len(train), len(val["default"]), len({*train, *val["default"]})) == (8, 2, 10)
    assert names(find_sets(tmp_path / "there", 0.2, find_images)[1]["default"]) == names(val["default"])


def test_a_wrong_place_is_explained(tmp_path):
    with pytest.raises(ConfigError, match="nowhere does not exist"):
        find_images(tmp_path / "nowhere")
    with pytest.raises(ConfigError, match="must be a local path"):
        find_images("gs://bucket/images")
    with pytest.raises(ConfigError, match="needs the subfolders images and masks"):
        find_pairs(tmp_path, ROLES)
    with pytest.raises(ConfigError, match="is not a text file"):
        find_images(save(tmp_path / "one.png"))
