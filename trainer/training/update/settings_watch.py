"""`before_step` runs again when a step is redone. A scheduler that it steps must not count twice."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from trainer.inspection.changes import Change, Watch
from trainer.training.saved.optimizer import is_optimizer
from trainer.training.update.updater import Updater
from trainer.training.workload import Workload

_SETTINGS = "the optimizers"


class SettingsWatch:
    def __init__(self, workload: Workload, updaters: Sequence[Updater], attributes: Iterable[Any]) -> None:
        task = workload.task
        settings = [(one.optimizer.param_groups, one.scheduler) for one in updaters]
        schedulers = [one for one in attributes if is_optimizer(getattr(one, "optimizer", None))]
        skipped = {id(one) for one in (task, task.train_data, task.val_data, *workload.datasets)}
        skipped |= {id(group["params"]) for groups, _ in settings for group in groups}

        def skips(value: Any) -> bool:
            is_long = isinstance(value, list | dict) and len(value) > 1000
            return (
                id(value) in skipped
                or is_long
                or isinstance(value, nn.Module | Tensor)
                or is_optimizer(value)
            )

        self._watch = Watch(
            [({_SETTINGS: (settings, schedulers)}, None), (vars(task), None)], skips=skips, numbers=False
        )

    def changes(self) -> list[Change]:
        """With the optimizers' settings come the task's attributes, which may say that a change is made.

        Without them they stay, since they may say so of a change to the weights, which is not undone.
        """
        changes = self._watch.changes()
        return changes if any(change.name == _SETTINGS for change in changes) else []
