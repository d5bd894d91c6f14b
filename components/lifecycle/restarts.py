"""When a node's agent is started again, for the schedulers that do not do that by themselves."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from components.lifecycle import budget, exit_codes

STEADY_SECONDS = 600.0
"""An agent that has lived this long has its earlier crashes forgiven."""


@dataclass
class Restarts:
    """Of one node."""

    max_crashes: int
    return_seconds: float = 0.0
    """How long a node that left stays away. By then it shows whether all the others are leaving too."""
    shortest_pause: float = 0.0
    clock: Callable[[], float] = time.monotonic
    code: int | None = field(default=None, init=False)
    """How the agent last ended."""
    _crashes: int = field(default=0, init=False)
    _started_at: float = field(default=0.0, init=False)
    _due_at: float = field(default=0.0, init=False)

    @property
    def due(self) -> bool:
        return self.clock() >= self._due_at

    @property
    def exhausted(self) -> bool:
        return self._crashes > self.max_crashes

    def started(self, seconds_ago: float = 0.0) -> None:
        self._started_at = self.clock() - seconds_ago

    def exited(self, code: int, *, crashed: bool | None = None) -> None:
        """`crashed` is for a scheduler whose codes do not tell. By default, the code does."""
        now, self.code = self.clock(), code
        pause = self.return_seconds if exit_codes.has_left(code) else 0.0
        if exit_codes.has_crashed(code) if crashed is None else crashed:
            self._crashes = 1 if now - self._started_at > STEADY_SECONDS else self._crashes + 1
            pause = budget.backoff_seconds(self._crashes)
        self._due_at = now + max(pause, self.shortest_pause)
