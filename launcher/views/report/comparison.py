"""The page of `launcher compare`: the table, and the runs' curves laid over each other."""

import time
from collections.abc import Mapping, Sequence

from launcher.runs.comparison import Compared, Order
from launcher.views import display
from launcher.views.comparison import columns, score_names, state_of
from launcher.views.curves import Curves, curves
from launcher.views.report import charts
from launcher.views.report.page import MOST_CHARTS, template
from trainer.run.journal import Row, read_history
from trainer.storage import Storage
from trainer.storage.parallel import parallel_map

MOST_CURVES = 12
"""Six colours, solid and dashed. More could not be told apart."""


def render_comparison(runs: Sequence[Compared], order: Order | None, folders: Mapping[str, Storage]) -> str:
    """`runs` come best first, with only the settings that differ. `folders` are theirs, by URL."""
    drawn = runs[:MOST_CURVES]
    found = parallel_map(lambda run: read_history(folders[run.status.url]), drawn, threads=MOST_CURVES)
    is_unique = len({run.name for run in drawn}) == len(drawn)
    histories = {
        run.name if is_unique else run.status.url: rows for run, rows in zip(drawn, found, strict=True)
    }
    last_step = max((rows[-1]["step"] for rows in found if rows), default=0)
    scores, terms, rates = (_by_title(histories, key) for key in ("scores", "terms", "lr"))
    named = [
        *(
            (f"Validation {name}", scores[name])
            for name in score_names(runs, order)[:MOST_CHARTS]
            if name in scores
        ),
        *(
            (f"Training {name}", terms[name])
            for name in sorted(terms, key=lambda name: name != "loss")[:MOST_CHARTS]
        ),
        *(("Learning rate", series) for series in list(rates.values())[:1]),
    ]
    colours = {name: index for index, name in enumerate(histories)}
    return template("comparison.html").render(
        runs=runs,
        order=order,
        table=columns(runs, order),
        states=[state_of(run.status) for run in runs],
        steps=[display.steps(run.status) for run in runs],
        drawn=len(drawn),
        charts=[charts.line_chart(title, series, last_step, colours=colours) for title, series in named],
        now=time.time(),
    )


def _by_title(histories: Mapping[str, Sequence[Row]], key: str) -> dict[str, Curves]:
    """For each name under the rows' `key`, a curve of each run."""
    found: dict[str, Curves] = {}
    for run, history in histories.items():
        for name, points in curves(history, key).items():
            found.setdefault(name, {})[run] = points
    return found
