import pytest
import torch

from trainer.layouts.norms import squares

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_exact_squares_add_up_to_the_same_bits_however_the_rows_are_cut(dtype):
    torch.manual_seed(0)
    shapes = [(301, 77), (1000,), (5, 3, 3, 3), (2, 1)]
    gradients = [(torch.randn(shape) * (4 * torch.randn(shape)).exp()).to(dtype) for shape in shapes]
    whole = squares(gradients, CPU, exact=True)
    assert float(whole.sum()) == pytest.approx(sum(float(one.double().square().sum()) for one in gradients))
    for shards in (2, 3, 7):
        parts = zip(*(one.tensor_split(shards) for one in gradients), strict=True)
        assert sum(squares(part, CPU, exact=True) for part in parts).equal(whole)


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_an_overflow_shows(value):
    assert not squares([torch.tensor([1.0, value])], CPU, exact=True).sum().isfinite()
