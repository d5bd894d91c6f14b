import pytest
import torch

from trainer.recipes.metrics import recall_at_k


@pytest.mark.parametrize("k", [1, 5, 10, 50])
def test_recall_equals_a_look_at_the_top_k(k):
    similarity, relevant = torch.randn(40, 30), torch.rand(40, 30) < 0.1
    top = similarity.topk(min(k, 30)).indices
    assert recall_at_k(similarity, k, relevant) == relevant.gather(1, top).any(1).double().mean()


def test_by_default_each_query_has_its_own_item():
    assert recall_at_k(torch.tensor([[2.0, 1.0], [2.0, 1.0]]), 1) == 0.5


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_a_collapsed_model_scores_nothing(value):
    assert recall_at_k(torch.full((20, 20), value), 10) == 0
