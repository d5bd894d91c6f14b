"""The geometry of a line chart. The template turns it into SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from launcher.views.curves import Curves, Point, number, thinned

WIDTH, HEIGHT = 360, 190
LEFT, RIGHT, TOP, BOTTOM = 46, 346, 10, 168
MOST_POINTS = 400


class Scale(NamedTuple):
    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        # Halved, since the span between two finite numbers may not be finite.
        share = (value / 2 - self.low / 2) / (self.high / 2 - self.low / 2 or 1)
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True)
class Line:
    name: str
    points: list[Point]
    last: str
    colour: int = 0


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[float, str]]
    """Vertical lines, and what each stands for."""


def line_chart(
    title: str,
    series: Curves,
    last_step: int,
    marks: Mapping[int, str] | None = None,
    from_zero: bool = False,
    colours: Mapping[str, int] | None = None,
) -> Chart:
    """`colours` keep a name's colour the same from chart to chart."""
    colours = colours or {name: index for index, name in enumerate(series)}
    shown = {name: thinned(points, MOST_POINTS) for name, points in series.items()}
    values = [y for points in shown.values() for _, y in points] + [0.0] * from_zero
    levels = round_ticks(min(values), max(values))
    x, y = Scale(0, max(1, last_step), LEFT, RIGHT), Scale(levels[0], levels[-1], BOTTOM, TOP)
    steps = [step for step in round_ticks(0, max(1, last_step)) if step <= last_step and step == int(step)]
    return Chart(
        title,
        [
            Line(name, [(x(a), y(b)) for a, b in shown[name]], number(series[name][-1][1]), colours[name])
            for name in shown
        ],
        [(x(step), _short(step)) for step in steps],
        [(y(level), _short(level)) for level in levels],
        [(x(step), text) for step, text in (marks or {}).items() if step <= last_step],
    )


def round_ticks(low: float, high: float) -> Sequence[float]:
    """About five round numbers that enclose the range."""
    low, high = (max(-1e300, min(value, 1e300)) for value in (low, high))
    if high - low <= max(1e-3 * abs(high), 1e-300):
        margin = max(abs(high) / 100, 1e-300) if high else 1.0
        low, high = low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= (high - low) / 5)
    return [gap * index for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.5g}{suffix}"
    return f"{value:.3g}" if 0 < abs(value) < 1e-3 else f"{value:.5g}"
