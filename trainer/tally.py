"""The one small collective of a step: what the workers want, which parameters they used, and the losses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.group import Group


class Votes(NamedTuple):
    """Each worker's own, or their sum. Acting only on sums keeps all workers on the same path."""

    leaving: float = 0
    cancelled: float = 0
    newcomers: float = 0
    save_timer_rang: float = 0
    saving: float = 0
    save_overdue: float = 0
    save_error_changed: float = 0
    unwritten_rows: float = 0
    held: float = 0


class Terms:
    """The named terms of a worker's micro-batches, left on the device until the step's end."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, Tensor | float, float]] = []

    def add(self, name: str, mean: Tensor | float, weight: float) -> None:
        self._entries.append((name, mean.detach() if isinstance(mean, Tensor) else mean, weight))

    def totals(self) -> dict[str, tuple[float, float]]:
        """Each term's weighted sum and weight, with one wait for the device."""
        on_gpu = [mean for _, mean, _ in self._entries if isinstance(mean, Tensor) and mean.is_cuda]
        fetched = iter(torch.stack([mean.reshape(()).double() for mean in on_gpu]).tolist() if on_gpu else ())
        totals: dict[str, tuple[float, float]] = {}
        for name, mean, weight in self._entries:
            value = next(fetched) if isinstance(mean, Tensor) and mean.is_cuda else float(mean)
            total, count = totals.get(name, (0.0, 0.0))
            totals[name] = (total + value * weight, count + weight)
        return totals


class Tally:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._names: list[str] = []

    def count(
        self, votes: Votes, used: Sequence[float], terms: dict[str, tuple[float, float]]
    ) -> tuple[Votes, Sequence[float], dict[str, tuple[float, float]]]:
        """The sums of all three over the workers."""
        has_new_name = any(name not in self._names for name in terms)
        sums = self._group.sum([*votes, has_new_name, *used, *self._lay_out(terms)])
        used_start = len(votes) + 1
        term_sums = sums[used_start + len(used) :]
        if sums[len(votes)]:
            # A worker without a micro-batch cannot know the names, so they are agreed on as they turn up.
            self._names = sorted(set(self._names).union(*self._group.gather(list(terms))))
            term_sums = self._group.sum(self._lay_out(terms))
        pairs = zip(self._names, term_sums[::2], term_sums[1::2], strict=True)
        totals = {name: (total, weight) for name, total, weight in pairs if weight}
        return Votes(*sums[: len(votes)]), sums[used_start : used_start + len(used)], totals

    def _lay_out(self, terms: dict[str, tuple[float, float]]) -> list[float]:
        return [number for name in self._names for number in terms.get(name, (0.0, 0.0))]
