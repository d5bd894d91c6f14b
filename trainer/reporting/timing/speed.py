"""How fast the group's recent steps were."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple


class _Step(NamedTuple):
    seconds: float
    source: str
    samples: int
    tokens: float


class Speed:
    def __init__(
        self, window: int, flops_per_sample: Mapping[str, float | None], *, counts_tokens: bool
    ) -> None:
        self._flops_per_sample, self._counts_tokens = flops_per_sample, counts_tokens
        self._steps: deque[_Step] = deque(maxlen=window)
        self.peak_flops: float | None = None
        """Per second, of all workers together."""

    def clear(self) -> None:
        self._steps.clear()

    def add(self, seconds: float, source: str, samples: int, tokens: float) -> None:
        self._steps.append(_Step(seconds, source, samples, tokens))

    def figures(self, steps_left: int) -> dict[str, float]:
        """Those of `Progress` that are known."""
        steps = list(self._steps)  # Another thread may be adding one.
        if not (seconds := sum(step.seconds for step in steps)):
            return {}
        figures = {
            "samples_per_second": sum(step.samples for step in steps) / seconds,
            "seconds_left": max(0, steps_left) * seconds / len(steps),
        }
        if self._counts_tokens:
            figures["tokens_per_second"] = sum(step.tokens for step in steps) / seconds
        flops = [step.samples * (self._flops_per_sample.get(step.source) or 0) for step in steps]
        if self.peak_flops and all(flops):
            figures["mfu"] = sum(flops) / seconds / self.peak_flops
        return figures
