import math

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support.runs import assert_same_bits
from trainer.errors import ConfigError
from trainer.tensors import shards


def test_any_nested_state_comes_back_as_it_was():
    plain = {
        "text": "é\n",
        3: (1, [2.5, None]),
        "$tensor": b"\0\xff",
        "big": 2**80,
        "inf": -math.inf,
        "on": True,
    }
    tensors = {
        "bf16": torch.randn(3, 5).bfloat16().t(),
        "flags": torch.tensor([True, False, True]),
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 4),
        "image": torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last),
        "large": [torch.randn(2**18) for _ in range(5)],
    }
    state = {"plain": plain, "tensors": tensors, "array": np.arange(4.0), "number": np.float32(0.5)}
    pieces = shards.split(state, parts=2)
    assert len(pieces) > 3

    for back in (shards.join(piece.pack() for piece in pieces), shards.join([shards.pack(state)])):
        assert (back["plain"], back["array"].tolist(), back["number"]) == (plain, [0, 1, 2, 3], 0.5)
        assert_same_bits(back["tensors"], tensors)


def test_the_safetensors_library_reads_every_shard_and_tied_weights_are_stored_once():
    weight = torch.randn(4, 4)
    state = {
        "model": {"embed": weight, "head": weight, "row": weight[0], "mask": torch.ones(3, dtype=torch.int8)}
    }
    read = {}
    for piece in shards.split(state):
        read |= safetensors.torch.load(bytes(shards.as_bytes(piece.pack())))

    assert_same_bits(read, {f"model/{name}": state["model"][name] for name in ("embed", "row", "mask")})
    back = shards.join([shards.pack(state)])["model"]
    assert back["head"] is back["embed"]


def test_what_would_need_pickle_is_refused_by_its_path():
    with pytest.raises(ConfigError, match="'task/seen/0' is a object"):
        shards.pack({"task": {"seen": [object()]}})


def test_workers_get_about_equal_bytes():
    sizes = [9, 1, 5, 4, 3, 8]
    owners = shards.assign(sizes, 3)
    loads = [
        sum(size for size, owner in zip(sizes, owners, strict=True) if owner == rank) for rank in range(3)
    ]
    assert max(loads) - min(loads) <= 2
