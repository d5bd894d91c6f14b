"""What a run remembers of its losses and scores. It is part of the state, so it survives a resume."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trainer.config.model import Best
from trainer.errors import ConfigError
from trainer.task import DEFAULT_SOURCE

SMOOTHING = 0.98
"""How much of a moving average outlasts one step."""


def qualified(source: str, name: str) -> str:
    return name if source == DEFAULT_SOURCE else f"{source}/{name}"


@dataclass
class Scoreboard:
    window: dict[str, list[float]] = field(default_factory=dict)
    """Weighted sum and weight of each term since the last history row."""
    smoothed: dict[str, list[float]] = field(default_factory=dict)
    """The same with exponential decay, which needs no correction at the start."""
    skipped_updates: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    validated_step: int = -1
    best: dict[str, tuple[float, int]] = field(default_factory=dict)
    """Value and step of the best of each score that is tracked, or once was."""
    validations_without_gain: int = 0
    stopped_early: bool = False

    def add_term(self, name: str, mean: float, weight: float) -> None:
        total, count = self.window.get(name, (0.0, 0.0))
        self.window[name] = [total + mean * weight, count + weight]
        total, count = self.smoothed.get(name, (0.0, 0.0))
        self.smoothed[name] = [SMOOTHING * total + mean * weight, SMOOTHING * count + weight]

    def close_window(self) -> dict[str, float]:
        window, self.window = self.window, {}
        return {name: total / count for name, (total, count) in sorted(window.items())}

    def moving_averages(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in sorted(self.smoothed.items())}

    def add_scores(self, step: int, scores: Mapping[str, float], tracked: Sequence[Best]) -> None:
        best, gained = {}, False
        for wanted in tracked:
            if wanted.metric not in scores:
                raise ConfigError(
                    f"validation.best tracks '{wanted.metric}', but validation gives: {', '.join(scores)}."
                )
            value, previous = scores[wanted.metric], self.best.get(wanted.metric)
            sign = 1 if wanted.mode == "max" else -1
            if math.isfinite(value) and (previous is None or sign * value > sign * previous[0]):
                best[wanted.metric], gained = (value, step), True
            elif previous:
                best[wanted.metric] = previous
        # A resume that no longer tracks a score must not cost its best checkpoint. Tracked ones stay first.
        best |= {name: earlier for name, earlier in self.best.items() if name not in best}
        self.best, self.scores, self.validated_step = best, dict(scores), step
        self.validations_without_gain = 0 if gained else self.validations_without_gain + 1

    def best_steps(self) -> dict[str, int]:
        return {name: step for name, (_, step) in self.best.items()}
