"""The image recipes make the same samples of streamed records as of the files in a folder."""

import pytest
import torch

from tests.support.corpora import as_parquet, as_tar
from tests.support.recipe_files import TINY, batch_of, stripes, write_labelled, write_rows
from tests.support.runs import assert_same_bits
from trainer.errors import ConfigError
from trainer.recipes.masked_autoencoder import MaskedAutoencoder
from trainer.recipes.multitask import Multitask
from trainer.recipes.segmentation import Segmentation
from trainer.recipes.super_resolution import SuperResolution

CAPTIONS = ["a cat", "two dogs", "a dog", "cats"]


@pytest.fixture
def folder(tmp_path):
    return write_labelled(tmp_path / "set", *(stripes([0, 1, 2][: 2 + n % 2], 32, 32) for n in range(4)))


@pytest.fixture(params=["parquet", "tar"])
def stream(request, folder, tmp_path):
    rows = [[(folder / role / f"{n}.png").read_bytes() for role in ("images", "masks")] for n in range(4)]
    rows = [(*row, caption) for row, caption in zip(rows, CAPTIONS, strict=True)]
    if request.param == "parquet":
        data = as_parquet([{"image": {"bytes": a, "path": "x"}, "mask": b, "caption": c} for a, b, c in rows])
    else:
        files = [{"png": a, "mask.png": b, "txt": c.encode()} for a, b, c in rows]
        data = as_tar((f"{n}.{name}", one) for n, some in enumerate(files) for name, one in some.items())
    (tmp_path / f"set.{request.param}").write_bytes(data)
    return str(tmp_path / f"*.{request.param}")


@pytest.mark.parametrize(
    ("recipe", "part", "options"),
    [
        (SuperResolution, "images", TINY["super-resolution"]),
        (
            MaskedAutoencoder,
            "images",
            TINY["masked-autoencoder"] | {"image_size": 32, "heads": 2, "decoder_heads": 2},
        ),
        (Segmentation, "", TINY["segmentation"] | {"classes": 3}),
    ],
)
def test_images_and_masks(make_run, folder, stream, recipe, part, options):
    listed, streamed = (recipe(place, place, **options) for place in (folder / part, stream))
    assert_same_bits(batch_of(streamed.val_data), batch_of(listed.val_data))
    if stream.endswith("tar"):
        assert make_run(steps=3).fit_task(recipe, train=stream, val=stream, **options).progress.validation


def test_captions(folder, stream):
    rows = [{"image": f"images/{n}.png", "caption": caption} for n, caption in enumerate(CAPTIONS)]
    (words := folder / "words.txt").write_text("\n".join(sorted(set(" ".join(CAPTIONS).split()))))

    def batch(manifest):
        sets = {"set": {"kind": "caption", "manifest": manifest}}
        task = Multitask(
            sets, sets, vocabulary=words, image_size=8, patch_size=4, heads=2, **TINY["multitask"]
        )
        return {key: one for key, one in batch_of(task.train_data["set"]).items() if torch.is_tensor(one)}

    assert_same_bits(batch(stream), batch(write_rows(folder / "rows.jsonl", rows)))


def test_what_a_stream_cannot_tell_beforehand_is_asked_for_and_a_damaged_image_is_named(stream, tmp_path):
    with pytest.raises(ConfigError, match=r"Streamed masks need args\.classes"):
        Segmentation(stream)
    with pytest.raises(ConfigError, match="held out as files of their own"):
        Segmentation(stream, val=0.5, classes=3)
    (path := tmp_path / "damaged.tar").write_bytes(as_tar([("0.jpg", b"no picture")]))
    with pytest.raises(ConfigError, match=r"the image in record 1 of .*damaged\.tar"):
        batch_of(MaskedAutoencoder(path).train_data)
