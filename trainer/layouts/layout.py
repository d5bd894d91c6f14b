"""All that the trainer asks about where the weights are. This class has them whole on each worker."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainer import torch_private
from trainer.config import Config
from trainer.distributed.bitwise import TreeSum
from trainer.distributed.gradients import AllReduceSum, GradientSum, LocalSum
from trainer.distributed.group import Group
from trainer.layouts.initial import InitialWeights
from trainer.layouts.norms import norms_of
from trainer.task import Task

T = TypeVar("T")
Section = contextlib.AbstractContextManager[None]
_NOTHING = contextlib.nullcontext()


class Layout:
    shards = 1
    waited = 0.0
    """The seconds for which passes have waited for other workers."""

    def __init__(self, task: Task, config: Config) -> None:
        self._train = config.train
        InitialWeights(task, config.train).deliver(lambda one, value: torch_private.set_data(one, value[...]))

    def on_device(self) -> None:
        """The task has been moved there."""

    def attach(self, group: Group, while_waiting: Callable[[], Section]) -> None:
        """Before anything else is done in that group."""

    def as_built(self, tensor: Tensor) -> Tensor:
        """One of the task's, whole, until the worker has its first state."""
        return tensor

    def start(self, *, as_built: bool, restored: Mapping[str, Any] | None = None) -> None:
        """The worker is about to get a state: the task's own, that of a checkpoint, or else a peer's."""

    def together(self, *, alike: bool = False) -> Section:
        """Around turns. All workers enter it, even with none. If `alike`, all must use the same blocks."""
        return _NOTHING

    def turn(self) -> Section:
        """Around one `run` and its backward pass."""
        return _NOTHING

    def run(self, method: Callable[..., T], *arguments: Any) -> T:
        """Calls a method of the task that computes with the model."""
        return method(*arguments)

    def on_own_rows(self, what: str, *, reads: bool = True) -> Section:
        """Around the task's code that every worker runs on the weights that it holds."""
        return _NOTHING

    def showing_gradients(self, look: Callable[[Sequence[Tensor]], None]) -> Section:
        """For a backward pass whose gradients never reach the parameters' `grad`."""
        return _NOTHING

    def gradient_sum(self, parameters: Sequence[Tensor], group: Group, *, shared: bool) -> GradientSum:
        if self._train.bitwise:
            return TreeSum(parameters, group)
        return AllReduceSum(parameters, group) if shared else LocalSum(parameters)

    def norms(self, gradients: GradientSum) -> Callable[[], list[Tensor]]:
        """Call it after `start_exchange`, and what it returns once the sums have arrived."""
        return lambda: norms_of(gradients.sums(), exact=self._needs_exact_norm)

    def rows_in(self, saved: Mapping[str, Any]) -> dict[str, int]:
        """The paths in a worker's state that have only some rows of a tensor, with how many it has in all."""
        return {}

    def rows_to_keep(self, paths: Sequence[str], shape: torch.Size) -> range | None:
        """Of a stored tensor. None stands for all."""
        return None

    def gathered_bytes(self) -> int:
        """About the most that a pass holds of other workers' weights, and of gradients for them."""
        return 0

    @property
    def _needs_exact_norm(self) -> bool:
        return self._train.bitwise and bool(self._train.clip_grad_norm)
