from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch

from trainer import Source
from trainer.data.loader import Loader
from trainer.data.plan import MicroBatch
from trainer.tensors.batches import to_device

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


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_an_expanded_tensor_reaches_the_pinning_thread_in_a_form_that_it_can_copy():
    source = Source(torch.arange(4.0), collate=lambda rows: {"grey": torch.stack(rows).expand(3, -1)})
    loader = Loader({"train": {"a": source}}, processes=1, prefetch=0, pinned=True)
    (batch,) = loader.load([MicroBatch(split="train", source="a", indices=[1, 3], seed=0)])
    loader.close()
    as_torch_pins = torch.empty_strided(batch["grey"].shape, batch["grey"].stride()).copy_(batch["grey"])
    assert as_torch_pins.tolist() == [[1, 3]] * 3
