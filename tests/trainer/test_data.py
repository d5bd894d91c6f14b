from collections import UserDict, namedtuple
from dataclasses import dataclass

import torch

from trainer.data import to_device

Pair = namedtuple("Pair", "image name")


@dataclass
class Box:
    image: torch.Tensor


def test_a_batch_of_any_nesting_keeps_its_shape_on_the_way_to_the_device():
    image = torch.zeros(2, 3, 4, 4)
    batch = {
        "list": [image, "text"],
        "tuple": (Pair(image, "a"), 3),
        "box": Box(image),
        "own": UserDict(x=image),
    }
    moved = to_device(batch, torch.device("meta"), channels_last=True)

    assert (moved["list"][1], moved["tuple"][1], moved["tuple"][0].name) == ("text", 3, "a")
    assert (type(moved["tuple"]), type(moved["own"])) == (tuple, UserDict)
    for tensor in (moved["list"][0], moved["tuple"][0].image, moved["box"].image, moved["own"]["x"]):
        assert tensor.is_meta and tensor.is_contiguous(memory_format=torch.channels_last)
    assert batch["own"]["x"] is image
