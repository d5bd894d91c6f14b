"""torchmetrics objects. Each batch's state is taken apart, and all are added up in the batches' order.

So the score is the whole set's, with the same bits at any number of workers.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.inspection.objects import is_metric

_LARGEST_STATE = 2**20
"""In bytes. It is kept for every batch."""
_JOIN: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "dim_zero_sum": torch.add,
    "dim_zero_max": torch.maximum,
    "dim_zero_min": torch.minimum,
}

Contribution = list[dict[str, Any] | None]
"""A batch's, to each metric that it updated."""


class MetricObjects:
    def __init__(self, found: Iterable[Any]) -> None:
        every = list(filter(is_metric, found))
        for collection in (one for one in every if not hasattr(one, "_reductions")):
            # It would update only one of the members whose states happen to agree on a worker's first batch.
            collection._groups, collection._enable_compute_groups, collection._groups_checked = (
                {},
                False,
                False,
            )
        self.metrics = [one for one in every if _can_be_added_up(one)]
        self._scored: dict[int, Any] = {}

    def held(self) -> Contribution:
        return [dict(metric.metric_state) if metric.update_called else None for metric in self.metrics]

    def go_back_to(self, held: Contribution) -> None:
        self.reset()
        self.add_up([held])

    def reset(self, *, only_scored: bool = False) -> None:
        for metric in self._scored.values() if only_scored else self.metrics:
            for name, value in metric.metric_state.items():
                if isinstance(value, list):  # It may be shared, and `reset` would empty it in place.
                    setattr(metric, name, [])
            metric.reset()

    def take(self) -> Contribution:
        """What has been added since the last call."""
        taken = self.held()
        self.reset()
        return taken

    def add_up(self, contributions: Sequence[Contribution], *, scored: bool = False) -> None:
        """`scored` is whether they come from `evaluate`."""
        for metric, parts in zip(self.metrics, zip(*contributions, strict=True), strict=False):
            for part in filter(None, parts):
                if scored:
                    self._scored[id(metric)] = metric
                for name, value in part.items():
                    total = getattr(metric, name)
                    if isinstance(total, list):
                        total.extend(
                            one.to(metric.device) if isinstance(one, Tensor) else one for one in value
                        )
                    else:
                        setattr(
                            metric,
                            name,
                            _JOIN[metric._reductions[name].__name__](total, value.to(total.device)),
                        )
                metric._update_count += 1


def _can_be_added_up(metric: Any) -> bool:
    """Any other is scored by one worker, like all state that `evaluate` leaves."""
    defaults = getattr(metric, "_defaults", None)
    if not defaults or metric.full_state_update or any(map(is_metric, list(metric.modules())[1:])):
        return False
    for name, default in defaults.items():
        join = getattr(metric._reductions[name], "__name__", None)
        if isinstance(default, list):
            if join not in (None, "dim_zero_cat"):
                return False
        elif (
            join not in _JOIN or default.nbytes > _LARGEST_STATE or (join == "dim_zero_sum" and default.any())
        ):
            return False
    return True
