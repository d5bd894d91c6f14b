"""Passes on a newcomer's own weights, so that compiling and the like hold nobody up once it has joined."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from trainer.data.plan import DataPlan, StepPlan
from trainer.devices.runtime import modules_of
from trainer.inspection.reach import Reach
from trainer.process.status import WorkerStatus
from trainer.training.passes.trial import forward_and_backward
from trainer.training.saved.optimizer import is_optimizer
from trainer.training.workload import Workload

_STEPS_SEARCHED = 1000
_MEMOISED = type(functools.cache(int))


def warm_up_passes(
    workload: Workload, status: WorkerStatus, step: int, phases: Sequence[str | None], loss: Any, encode: Any
) -> None:
    """On one micro-batch of each source, from the steps up to that one. It spoils the saved state."""
    with _caches_undone(workload):
        for plan in _latest_of_each_source(workload.plan, min(step, workload.total_steps)):
            status.expect(workload.config.recovery.slow_timeout)
            loaded = next(workload.loader.load([workload.plan.micro_batch(plan, 0)]))
            for phase in phases:
                workload.enter(plan.step, phase)
                forward_and_backward(workload, loaded, plan.source, plan.step, loss, encode)


@contextlib.contextmanager
def _caches_undone(workload: Workload) -> Iterator[None]:
    """What the task keeps from these weights would outlive them. Flags stay, if nothing else has changed."""
    task, modules = workload.task, modules_of(workload.task)
    saved = [one for module in modules for one in module.state_dict(keep_vars=True).values()]
    apart = [*workload.datasets, *saved, *filter(is_optimizer, vars(task).values())]
    watch = Reach(task, ("loss", "encode"), thorough=True).watch(apart)
    try:
        yield
    finally:
        changes = [change for change in watch.changes() if change.name != "context"]
        for change in changes if not all(_is_flag(change.value) for change in changes) else ():
            change.undo()
        kinds = {type(one) for one in (task, *(layer for module in modules for layer in module.modules()))}
        for method in (one for kind in kinds for base in kind.__mro__ for one in vars(base).values()):
            if isinstance(method, _MEMOISED):
                method.cache_clear()
        for module in modules:
            module.zero_grad()


def _is_flag(value: Any) -> bool:
    items = value if isinstance(value, list | set) else [value]
    return all(isinstance(item, int | str) for item in items)


def _latest_of_each_source(plan: DataPlan, step: int) -> Iterable[StepPlan]:
    found: dict[str, StepPlan] = {}
    for earlier in map(plan.step, range(step, max(0, step - _STEPS_SEARCHED), -1)):
        found.setdefault(earlier.source, earlier)
        if len(found) == len(plan.sources):
            break
    return found.values()
