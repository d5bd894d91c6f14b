"""Makes the settings of a fork or a trial take effect, or refuses them.

One that did nothing would pass one experiment off as another.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from trainer.errors import ConfigError
from trainer.run.catalog import Manifest
from trainer.run.records import INHERITED, Parent, Submitted
from trainer.training.state import TrainState
from trainer.training.workload import Workload

RATE_IS_STATE = (
    "The new learning rate has no effect, since the checkpoint holds the rates that the task or its "
    "scheduler has set. Undo the change, and multiply those rates with train.schedule.scale."
)


def parent_of(record: Submitted, restored: Manifest) -> Parent | None:
    """None once a fork has a checkpoint of its own."""
    return record.parent if restored.generation == INHERITED else None


def begin_fork(parent: Parent, workload: Workload, state: TrainState, saved: Mapping[str, Any]) -> None:
    """Once `saved` is loaded."""
    refuse_idle_optimizer_keys(parent.changed, state)
    if state.has_new_rate_outranked_by(saved):
        raise ConfigError(RATE_IS_STATE)
    if parent.changed and state.step >= workload.total_steps:
        raise ConfigError(parent.without_steps(workload.total_steps))
    state.scheduler_settings.renew()
    # It leaves its parent's sweep behind, and under new settings gets its patience anew.
    if parent.changed or not workload.config.validation.early_stop:
        state.board.stopped_early = False
    if parent.changed:
        state.board.validations_without_gain = 0


def refuse_idle_optimizer_keys(varied: Iterable[str], state: TrainState) -> None:
    idle = [key for key in varied if f"{key}.".startswith("train.optimizer.")]
    if idle and not state.updaters[0].follows_spec:
        raise ConfigError(
            f"{idle[0]} has no effect, since the task has make_optimizer(). Vary one of its `args`, or "
            "train.schedule.scale, which multiplies the rates."
        )
