"""The cells of a comparison, for the terminal and the page alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from launcher.runs.comparison import Compared, Order
from launcher.runs.settings import as_text, short_keys
from launcher.runs.status import RunStatus
from launcher.views import display
from launcher.views.curves import number

_MOST_SCORES = 6
_WIDEST_CELL = 40


@dataclass(frozen=True)
class Table:
    """Each is a list of columns by their headings."""

    settings: dict[str, list[str]]
    scores: dict[str, list[str]]


def columns(runs: Sequence[Compared], order: Order | None) -> Table:
    """`runs` have only the settings that differ."""
    keys = list(runs[0].settings)
    settings = {
        short: ["" if run.settings[key] is None else as_text(run.settings[key]) for run in runs]
        for key, short in zip(keys, short_keys(keys), strict=True)
    }
    if len({run.code for run in runs}) > 1:
        settings["(code)"] = [(run.code or "")[:7] for run in runs]
    if any(run.parent for run in runs):
        parents = (run.parent for run in runs)
        settings["(forked from)"] = [
            f"{one.url.rpartition('/')[2]} at {one.step}" if one else "" for one in parents
        ]
    statuses, scores = [run.status for run in runs], {}
    for name in score_names(runs, order)[:_MOST_SCORES]:
        if any(name in one.best for one in statuses):
            scores[f"best {name}"] = [_best(run, name) for run in runs]
        scores[f"last {name}"] = [
            number(one.validation[name]) if name in one.validation else "" for one in statuses
        ]
    return Table(settings, scores)


def score_names(runs: Sequence[Compared], order: Order | None) -> list[str]:
    """The one that they are sorted by comes first, and then the tracked ones."""
    tracked = (name for run in runs for name in run.status.best)
    others = (name for run in runs for name in run.status.validation)
    return list(dict.fromkeys([*([order.score] if order else []), *tracked, *others]))


def describe(runs: Sequence[Compared], order: Order | None) -> str:
    table = columns(runs, order)
    cells = [
        [run.name for run in runs],
        [state_of(run.status) for run in runs],
        [display.steps(run.status) for run in runs],
        *([display.shortened(cell, _WIDEST_CELL) for cell in column] for column in table.settings.values()),
        *table.scores.values(),
    ]
    return display.table(
        ("NAME", "STATE", "STEP", *table.settings, *table.scores), list(zip(*cells, strict=True))
    )


def state_of(status: RunStatus) -> str:
    return "stopped early" if status.stopped_early and status.state == "succeeded" else status.state


def _best(run: Compared, score: str) -> str:
    if score not in run.status.best:
        return ""
    value = number(run.status.best[score].value)
    return f"{value} (parent's)" if run.has_parents_best(score) else value
