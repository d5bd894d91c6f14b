import pytest
import torch

from trainer.tensors.digests import checksum


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8, torch.complex64])
def test_a_checksum_sees_all_values_move_alike(dtype):
    assert checksum(torch.full([2**18], 3, dtype=dtype)) != checksum(torch.full([2**18], 4, dtype=dtype))


@pytest.mark.parametrize("shape", [(), (0, 2), (1,), (1, 1), (3, 5), (2, 3, 4, 5)])
def test_a_checksum_does_not_depend_on_the_layout(shape):
    spread = torch.rand(*shape, 2, generator=torch.Generator().manual_seed(0))[..., 1]
    assert checksum(spread) == checksum(spread.clone(memory_format=torch.contiguous_format))
