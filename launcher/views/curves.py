"""A run's history as curves over its steps, for the report and the terminal alike."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from trainer.run.journal import Row

Point = tuple[float, float]
Curves = dict[str, list[Point]]


def curves(history: Iterable[Row], key: str) -> Curves:
    """Of each name under the rows' `key`, or of the key itself if it holds a number."""
    found: Curves = {}
    for row in history:
        values = row.get(key)
        for name, value in (values if isinstance(values, dict) else {key: values}).items():
            if value is not None:
                found.setdefault(name, []).append((row["step"], value))
    return found


def thinned(points: Sequence[Point], most: int) -> list[Point]:
    """Means of neighbours, so that a spike still shows."""
    if len(points) <= most:
        return list(points)
    groups = (
        points[len(points) * index // most : len(points) * (index + 1) // most] for index in range(most)
    )
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def number(value: float | None) -> str:
    if value is None:
        return "nan"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
