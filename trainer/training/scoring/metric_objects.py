"""torchmetrics objects. Each batch's state is taken apart, and all are added up in the batches' order.

So the score is the whole set's, with the same bits at any number of workers.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

_LARGEST_STATE = 2**20
"""In bytes. It is kept for every batch."""
_JOIN: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "dim_zero_sum": torch.add,
    "dim_zero_max": torch.maximum,
    "dim_zero_min": torch.minimum,
}

Contribution = list[dict[str, Any] | None]
"""A batch's, to each metric that it updated."""


def is_metric(value: Any) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric | library.MetricCollection)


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

    def reset(self) -> None:
        for metric in self.metrics:
            for name, value in metric.metric_state.items():
                if isinstance(value, list):  # It may be shared, and `reset` would empty it in place.
                    setattr(metric, name, [])
            metric.reset()

    def take(self) -> Contribution:
        """What has been added since the last call."""
        taken = [dict(metric.metric_state) if metric.update_called else None for metric in self.metrics]
        self.reset()
        return taken

    def add_up(self, contributions: Sequence[Contribution]) -> None:
        for metric, parts in zip(self.metrics, zip(*contributions, strict=True), strict=False):
            for part in filter(None, parts):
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
