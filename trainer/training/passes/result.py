"""What a step has done, and what `loss` may return."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from trainer.data.plan import StepPlan
from trainer.distributed.tally import Votes
from trainer.errors import ConfigError


@dataclass
class StepResult:
    plan: StepPlan
    votes: Votes = field(default_factory=Votes)
    terms: dict[str, float] = field(default_factory=dict)
    """Means over the whole step, on all workers."""
    count: float = 0.0
    grad_norm: float = 0.0
    skipped: bool = False
    own_micro_batches: int = 0
    data_seconds: float = 0.0
    """This worker's own, like the other times."""
    busy_seconds: float = 0.0
    """On its own micro-batches, with reading them."""
    communication_seconds: float = 0.0
    seconds: float = 0.0


def named_terms(returned: Any) -> Mapping[str, Any]:
    named = returned if isinstance(returned, Mapping) else {"loss": returned}
    if not isinstance(named.get("loss"), Tensor):
        raise ConfigError('loss() must return a tensor, or a dict with a tensor under "loss".')
    for name, value in named.items():
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)):
            found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is {value!r:.40}"
            raise ConfigError(f"loss() must return means, but '{name}' {found}.")
    return named
