"""The small sum that ends a step: what the workers want, which parameters they used, and the losses."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.distributed.group import Group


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
    failed: float = 0
    """These are among the `leaving`."""
    save_first: float = 0
    """What comes next may end the run."""
    paces_due: float = 0
    save_is_void: float = 0


class Terms:
    """The named terms of a worker's micro-batches, added up on the device."""

    def __init__(self, zero: Tensor) -> None:
        self._zero = zero
        self._sums: dict[str, Tensor] = {}
        self.weights: dict[str, float] = {}

    def add(self, name: str, mean: Tensor | float, weight: float) -> None:
        value = mean.detach().reshape(()) if isinstance(mean, Tensor) else float(mean)
        self._sums[name] = torch.add(self._sums.get(name, self._zero), value, alpha=weight)
        self.weights[name] = self.weights.get(name, 0.0) + weight

    def lay_out(self, names: Sequence[str]) -> tuple[list[float], list[Tensor]]:
        """The weights, which the host knows, and the weighted sums."""
        return [self.weights.get(name, 0.0) for name in names], [self._sums.get(n, self._zero) for n in names]


class Totals(NamedTuple):
    votes: Votes
    used: Sequence[float]
    terms: dict[str, tuple[float, float]]
    """Each term's weighted sum and weight."""
    norms: Sequence[float]


class Tally:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._names: list[str] = []
        self._zero = torch.zeros(1, dtype=torch.float64, device=group.device)

    def new_terms(self) -> Terms:
        return Terms(self._zero)

    def count(
        self, votes: Votes, used: Sequence[float], terms: Terms, norms: Callable[[], Sequence[Tensor]]
    ) -> Totals:
        """The first three summed over the workers, and the `norms` of the summed gradients, in one read."""
        group = self._group
        has_new_name = any(name not in self._names for name in terms.weights)
        weights, sums = terms.lay_out(self._names)
        numbers = iter(group.sum([*votes, has_new_name, *used, *weights], sums, norms))
        all_votes, (new_names,), all_used, of_terms = (
            list(itertools.islice(numbers, length)) for length in (len(votes), 1, len(used), 2 * len(weights))
        )
        if new_names:
            # A worker without a micro-batch cannot know the names, so they are agreed on as they turn up.
            self._names = sorted(set(self._names).union(*group.gather(list(terms.weights))))
            of_terms = group.sum(*terms.lay_out(self._names))
        rows = zip(self._names, of_terms, of_terms[len(self._names) :], strict=False)
        totals = {name: (total, weight) for name, weight, total in rows if weight}
        return Totals(Votes(*all_votes), all_used, totals, list(numbers))
