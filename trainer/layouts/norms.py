"""The gradient's norm, in parts whose root sum of squares it is."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer import torch_private

_BINS, _EXPONENTS_PER_BIN, _KEPT_BITS = 160, 4, 24
"""They span the squares of all float32 numbers. A bin's sum is exact for up to 2²⁵ rows."""


def norms_of(gradients: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
    if not gradients:
        return []
    if exact:
        return [squares(gradients, gradients[0].device, exact=True).sqrt()]
    return [torch.stack(torch_private.foreach_norm(list(gradients))).double()]


def squares(gradients: Sequence[Tensor], device: torch.device, *, exact: bool) -> Tensor:
    """They add up over shards. If `exact`, not one bit of that sum depends on where the rows were cut.

    Each row's square is then rounded, and added only to others of its magnitude, which is exact.
    """
    bins = torch.zeros(_BINS if exact else 1, dtype=torch.float64, device=device)
    if not gradients:
        return bins
    if not exact:
        return bins + norms_of(gradients)[0].square().sum()
    fractions, exponents = torch.cat(list(map(_of_rows, gradients))).square().frexp()
    rounded = torch.ldexp((fractions * 2**_KEPT_BITS).round(), exponents.double() - _KEPT_BITS)
    places = (exponents.long() // _EXPONENTS_PER_BIN + _BINS // 2).clamp(0, _BINS - 1)
    return bins.index_add_(0, places, rounded)


def _of_rows(gradient: Tensor) -> Tensor:
    rows = torch.view_as_real(gradient) if gradient.is_complex() else gradient
    rows = rows.reshape(len(gradient), -1) if gradient.ndim and gradient.numel() else rows.reshape(1, -1)
    # A GPU's order of adding depends on the number of rows. In 64 bits that is below what is kept.
    least = torch.float32 if rows.is_cpu else torch.float64
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, dtype=torch.promote_types(rows.dtype, least))
    return norms.double()
