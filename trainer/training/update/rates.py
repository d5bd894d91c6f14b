"""An optimizer's learning rates: its own, as any scheduler leaves them, times the spec's schedule."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from trainer.errors import ConfigError


class Rates:
    def __init__(self, optimizer: Any, prefix: str, *, has_scheduler: bool) -> None:
        self._optimizer, self._prefix, self._has_scheduler = optimizer, prefix, has_scheduler
        self._scaled: list[tuple[dict[str, Any], Any, Any]] = []
        """A group, its own rate, and the one that stands in its place."""
        self.used = self._current()
        """By the latest update. An optimizer that finds its rate by itself has none."""

    @contextlib.contextmanager
    def scaled(self, factor: float) -> Iterator[None]:
        """Without a scheduler, which goes on from what it finds, the task can read the rate afterwards."""
        self.unscale()
        if factor != 1:
            self._scaled = [
                (group, group["lr"], group["lr"] * factor) for group in self._optimizer.param_groups
            ]
            self._apply()
        self.used = self._current()
        yield
        for label, group in self._groups():
            if "scheduled_lr" in group:  # A schedule-free optimizer has a warm-up of its own.
                self.used[label] = group["scheduled_lr"]
        self._scaled = [(group, own, rate) for group, own, rate in self._scaled if group["lr"] is rate]
        if self._has_scheduler:
            self.unscale()

    @contextlib.contextmanager
    def unscaled(self) -> Iterator[None]:
        scaled = self._scaled
        self.unscale()
        try:
            yield
        finally:
            self._scaled = scaled
            self._apply()

    def unscale(self) -> None:
        for group, own, rate in self._scaled:
            if group["lr"] is not rate:
                raise ConfigError(
                    "Both train.schedule and the task set the learning rate. Leave train.schedule out, or "
                    "use a scheduler, whose rates train.schedule then scales."
                )
            group["lr"] = own
        self._scaled = []

    def _apply(self) -> None:
        for group, _, rate in self._scaled:
            group["lr"] = rate

    def _current(self) -> dict[str, Any]:
        rates = {label: group["lr"] for label, group in self._groups() if group.get("lr") is not None}
        return {label: rate.clone() if isinstance(rate, Tensor) else rate for label, rate in rates.items()}

    def _groups(self) -> list[tuple[str, dict[str, Any]]]:
        groups = enumerate(self._optimizer.param_groups)
        return [(f"{self._prefix}{group.get('name', index)}", group) for index, group in groups]
