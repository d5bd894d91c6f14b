"""Looks, in a worker's first step, for state that would not be the same on another cluster or after a resume.

These are warnings, since a counter that only feeds a log does no harm, and the first release accepted them.
"""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from trainer.devices.runtime import modules_of
from trainer.inspection.changes import Watch
from trainer.inspection.hooks import overrides
from trainer.inspection.objects import is_metric
from trainer.inspection.reach import Reach
from trainer.training.saved.optimizer import is_optimizer
from trainer.training.workload import Workload

_METHODS = (
    "loss",
    "encode",
    "joint_loss",
    "count",
    "evaluate",
    "summarize",
    "before_step",
    "after_step",
    "after_validation",
)


@contextlib.contextmanager
def hook_watched(workload: Workload, hook: str, saved: Collection[Any]) -> Iterator[None]:
    """For a hook that changes what the task reads, and no checkpoint holds."""
    task = workload.task
    if overrides(task, "state_dict"):
        yield
        return
    apart = [*saved, *workload.datasets, *(one for one in modules_of(task) if not is_metric(one))]
    watch = Reach(task, _METHODS, thorough=False, reading=True).watch(apart)
    yield
    for name in sorted({change.name for change in watch.changes()}):
        if not hasattr(getattr(task, name, None), "load_state_dict") or is_metric(getattr(task, name)):
            workload.warn(
                f"{hook}() changes self.{name}, which no checkpoint holds, so a resume or a new worker would "
                "start it afresh. Return it from state_dict(), or use self.context."
            )


@contextlib.contextmanager
def loss_watched(workload: Workload, attributes: dict[str, Any]) -> Iterator[None]:
    """For a loss that changes state."""
    skipped = {id(one) for one in (workload.task, *workload.datasets)}
    watch = Watch(
        [(attributes, None)],
        skips=lambda one: id(one) in skipped or isinstance(one, nn.Module) or is_optimizer(one),
    )
    yield
    for name in sorted({change.name for change in watch.changes()}):
        workload.warn(
            f"loss() changes self.{name}, and each worker runs other micro-batches, so the result may depend "
            "on the cluster. Keep that state in a buffer, or change it in after_step()."
        )
