"""How often a key may be rewritten, in a store that bills every write and may keep every version."""

from collections.abc import Collection

BURST = 5
"""How many writes a key that has been quiet gets without waiting."""


class Pace:
    """A token bucket per key: rare news is written at once, and a steady stream once a period."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._due: dict[str, float] = {}

    def allows_any(self, keys: Collection[str], now: float) -> bool:
        return any(self._due.get(key, now) <= now for key in keys)

    def wrote(self, keys: Collection[str], now: float) -> None:
        rested = now - (BURST - 1) * self._period
        self._due = {key: due for key, due in self._due.items() if due > rested}
        for key in keys:
            # A key that was written out of turn, along with another, runs up no debt.
            self._due[key] = min(self._due.get(key, rested), now) + self._period
