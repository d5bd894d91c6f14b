"""Small folders and manifests for the recipes' tests."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate

from trainer import Source

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = {
    "super-resolution": {"width": 4, "depth": 1, "crop_size": 16},
    "masked-autoencoder": {"width": 16, "depth": 1, "decoder_width": 16, "decoder_depth": 1},
    "segmentation": {"width": 4, "depth": 2, "crop_size": 32},
    "multitask": {"width": 16, "depth": 1, "text_depth": 1, "dropout": 0.1},
}


def tiny_args(name, folder):
    """Those that make a recipe's example small."""
    if name in TINY:
        return TINY[name]
    from tests.support.language_models import write_language_model

    return {"model": write_language_model(folder / "model"), "length": 32, "preview_tokens": 4}


def noise(height=24, width=24, seed=0):
    return np.random.RandomState(seed).randint(0, 256, (height, width, 3), dtype=np.uint8)


def save(path, pixels=None, **options):
    """Writes an array or a Pillow image, by default of noise."""
    pixels = noise() if pixels is None else pixels
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write_photos(folder, sizes=((24, 24), (31, 27), (26, 33))):
    for number, size in enumerate(sizes):
        save(folder / f"{number}.png", noise(*size, seed=number))
    return folder


def stripes(values, height=18, width=21):
    """A mask with a vertical stripe of each value."""
    return np.array(values, np.uint8)[np.arange(width) * len(values) // width][None].repeat(height, 0)


def write_labelled(folder, *masks):
    for number, mask in enumerate(masks):
        save(folder / "images" / f"{number}.png", noise(*mask.shape[:2], seed=number))
        save(folder / "masks" / f"{number}.png", mask)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def truncate(path):
    path.write_bytes(path.read_bytes()[:-200])


def batch_of(data):
    """All the samples of a task's dataset or source, as one batch."""
    source = data if isinstance(data, Source) else Source(data)
    return (source.collate or default_collate)([source.dataset[i] for i in range(len(source.dataset))])


def scores_of(task, name="default"):
    """The scores of a validation set that is taken as one batch."""
    batch = batch_of(task.val_data[name] if isinstance(task.val_data, dict) else task.val_data)
    task.model.eval()
    with torch.no_grad():
        return {key: float(value) for key, value in task.summarize(task.evaluate(batch, name), name).items()}
