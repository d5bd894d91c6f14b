"""Recall at k over a whole similarity matrix."""

import torch
from torch import Tensor


def recall_at_k(similarity: Tensor, k: int, relevant: Tensor | None = None) -> float:
    """The share of queries (rows) with a relevant item (column) among their `k` most similar.

    `relevant` is a boolean matrix of the same shape; by default item i belongs to query i. Ties and NaN count
    against the query, so a model that scores everything alike does not look perfect.
    """
    if relevant is None:
        relevant = torch.eye(len(similarity), dtype=torch.bool, device=similarity.device)
    if relevant.shape != similarity.shape:
        raise ValueError(f"`relevant` must have the shape of the similarities, {tuple(similarity.shape)}")
    usable = relevant & ~similarity.isnan()
    best = similarity.masked_fill(~usable, -torch.inf).amax(1, keepdim=True)
    ahead = (~(similarity < best) & ~relevant).sum(1)
    return ((ahead < k) & usable.any(1)).double().mean().item()
