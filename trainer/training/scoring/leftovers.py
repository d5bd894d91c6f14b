"""State that a validation keeps instead of returning it: in an attribute, a meter, a global or a buffer.

What `evaluate` leaves would be one worker's share. So it is noticed, and one worker scores the whole set.
What `summarize` reads of it is taken out afterwards, so that no later validation depends on who did this one.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from trainer.errors import ConfigError
from trainer.inspection.changes import Change
from trainer.inspection.reach import Reach
from trainer.tensors.codec import is_storable
from trainer.training.buffers import Buffers
from trainer.training.saved.values import placed_like
from trainer.training.scoring.metric_objects import MetricObjects
from trainer.training.workload import Workload


class Leftovers:
    def __init__(
        self,
        workload: Workload,
        buffers: Buffers,
        at_end: contextlib.ExitStack,
        unless_done: contextlib.ExitStack,
    ) -> None:
        """The two stacks are closed after the validation, and the second only if that was cut short."""
        self._workload, self._buffers, self._at_end, self._unless_done = (
            workload,
            buffers,
            at_end,
            unless_done,
        )
        task = workload.task
        self._summarize = Reach(task, ["summarize"], thorough=True)
        self._evaluate = Reach(task, ["evaluate"], thorough=False)
        self._hook = Reach(task, ["after_validation"], thorough=False, reading=True)
        watches = (reach.watch(workload.datasets) for reach in (self._summarize, self._evaluate))
        self.metrics = MetricObjects(
            {id(one): one for watch in watches for one in watch.objects.values()}.values()
        )
        self._known = [*workload.datasets, *self.metrics.metrics]
        self._left: set[str] = set()
        unless_done.callback(self.metrics.go_back_to, held := self.metrics.held())
        at_end.callback(self.metrics.reset, only_scored=True)
        for metric in itertools.compress(self.metrics.metrics, held):
            workload.warn(
                f"The task's {type(metric).__name__} is updated outside evaluate(). No checkpoint holds "
                "that, so a failure or a resume loses some. Return a term from loss() instead."
            )

    @contextlib.contextmanager
    def of_evaluate(self, *, whole: bool) -> Iterator[Callable[[], bool]]:
        """Gives a test for any. Those of less than the `whole` set are taken out at once."""
        read, own = (reach.watch(self._known) for reach in (self._summarize, self._evaluate))
        hooks, buffers = self._hook.watch(self._workload.datasets), self._buffers.copies()
        try:
            yield lambda: bool(read.changes() or own.changes()) or not self._buffers.equal(buffers)
            if self._workload.hooks.after_validation and (misread := hooks.changes()):
                raise ConfigError(
                    f"after_validation() reads self.{misread[0].name}, of which each worker has seen "
                    "another part. Read it in summarize(), and take what that returns from `scores`."
                )
        finally:
            for_summarize, for_itself = read.changes(), own.changes()
            if whole:
                self._left |= {change.name for change in for_summarize}
                _undo_with(self._unless_done, for_itself)
                _undo_with(self._at_end, for_summarize)
            else:
                with contextlib.ExitStack() as now:
                    now.callback(self._buffers.assign, buffers)
                    _undo_with(now, for_summarize + for_itself)

    @contextlib.contextmanager
    def of_summarize(self) -> Iterator[dict[str, Any]]:
        """Fills the dict with what `share` needs, since one worker runs `summarize`."""
        watch, attributes = self._summarize.watch(self._known), vars(self._workload.task)
        before = dict(attributes)
        report: dict[str, Any] = {}
        yield report
        changes = [change for change in watch.changes() if change.name not in self._left]
        _undo_with(self._unless_done, changes)
        names = sorted({change.name for change in changes})
        rebound = {
            name: attributes[name]
            for name in names
            if attributes.get(name) is not before.get(name) and name in attributes
        }
        report["values"] = {name: value for name, value in rebound.items() if is_storable(value)}
        report["unshared"] = [name for name in names if name not in report["values"]]
        for name in names:
            self._workload.warn(
                f"summarize() changes `{name}`, but one worker runs it, and a failure may lose that. "
                "Change state in after_validation(), and return it from state_dict()."
            )

    def share(self, report: dict[str, Any]) -> None:
        """On the workers that did not run `summarize`."""
        attributes = vars(self._workload.task)
        for name, value in report["values"].items():
            self._unless_done.callback(functools.partial(attributes.__setitem__, name, attributes.get(name)))
            attributes[name] = placed_like(value, attributes.get(name), None)


def _undo_with(stack: contextlib.ExitStack, changes: list[Change]) -> None:
    for change in changes:
        stack.callback(change.undo)
