"""Gathers the report from the run's folder. The template escapes every value."""

import time
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import jinja2
import yaml

from launcher.runs.status import RunStatus, run_status
from launcher.views import display
from launcher.views.curves import Curves, Point, curves, number
from launcher.views.report import charts, timeline
from launcher.views.report.previews import previews
from trainer.config import Config
from trainer.run.catalog import Catalog
from trainer.run.folder import Submission
from trainer.run.journal import Follower, Row, merge_history, read_events
from trainer.run.records import Ledger

MOST_CHARTS = 12
"""Of terms, and of scores. The table of scores has them all."""
MOST_EVENTS = 200
_ROUTINE = ("checkpoint", "recovered", "balanced")
"""Events that would crowd out the others."""
PHASES = {
    "compute": "Compute",
    "data": "Waiting for data",
    "communication": "Communication",
    "validation": "Validation",
    "checkpoint": "Checkpoint stalls",
    "startup": "Start-up",
    "recovery": "Recovery",
    "redone": "Steps that were lost",
}


def render_report(submission: Submission) -> str:
    run, status = submission.run, run_status(submission)
    written, events = list(Follower(run.storage, "history").read()), read_events(run.storage)
    history, ledger, catalog = merge_history(written), status.ledger or Ledger(), Catalog(run.storage)
    submissions = list(filter(None, map(run.submission, range(1, submission.number + 1))))
    failures = [failure for one in submissions for failure in one.failures()]
    row_times = [row["time"] for row in written if "time" in row]
    wall = sum(ledger.seconds.values())
    shares = [event for event in events if event["kind"] == "balanced"]
    notable = [event for event in events if event["kind"] not in _ROUTINE or event in shares[-1:]]
    return template("page.html").render(
        status=status,
        task=submission.config.task if isinstance(submission.config, Config) else "A script",
        ledger=ledger,
        wall=wall,
        speed=status.samples / ledger.kept_seconds if ledger.kept_seconds else None,
        phases=[
            (name, label, ledger.seconds[name]) for name, label in PHASES.items() if ledger.seconds.get(name)
        ],
        charts=_charts(status, history, events),
        timeline=timeline.timeline(events, row_times, failures, submissions[0].record.time),
        bad_nodes=[(one.number, node) for one in submissions for node in one.bad_nodes()],
        checkpoints=list(
            {one.step: one for one in reversed(list(catalog.readable(catalog.committed())))}.values()
        ),
        previews=previews(run.storage, status.step, [best.step for best in status.best.values()]),
        events=notable[-MOST_EVENTS:],
        events_left_out=max(0, len(notable) - MOST_EVENTS),
        spec=yaml.safe_dump(submission.record.spec, sort_keys=False, allow_unicode=True),
        now=time.time(),
    )


def _charts(status: RunStatus, history: Sequence[Row], events: Sequence[Row]) -> list[charts.Chart]:
    last = max([status.step, *(row["step"] for row in history[-1:])])
    regroups = {
        event["step"]: event["message"]
        for event in events
        if event["kind"] == "restored" or (event["kind"] == "group" and event["cause"] != "started")
    }
    bests = {name: {best.step: f"best {name}: {number(best.value)}"} for name, best in status.best.items()}
    terms = [
        charts.line_chart(f"Training {title}", series, last)
        for title, series in _by_last_word(curves(history, "terms"), ["loss"]).items()
    ]
    # A score that never moves, such as a baseline, is only in the table.
    moving = {name: points for name, points in curves(history, "scores").items() if not _is_flat(points)}
    scores = []
    for title, series in _by_last_word(moving, status.best).items():
        marks = {step: text for name in series for step, text in bests.get(name, {}).items()}
        scores.append(charts.line_chart(f"Validation {title}", series, last, marks))
    others = [
        charts.line_chart(title, series, last, marks, from_zero=True)
        for key, title, marks in (
            ("samples_per_second", "Throughput, samples/s", regroups),
            ("tokens_per_second", "Throughput, tokens/s", regroups),
            ("mfu", "Model FLOPs utilisation", regroups),
            ("world_size", "Workers", regroups),
            ("lr", "Learning rate", {}),
            ("grad_norm", "Gradient norm", {}),
            ("loss_scale", "Loss scale", {}),
        )
        if (series := curves(history, key))
    ]
    return [*terms[:1], *scores[:1], *others, *terms[1:], *scores[1:]]


def _is_flat(points: Sequence[Point]) -> bool:
    return len(points) > 2 and len({value for _, value in points}) == 1


def _by_last_word(series: Curves, foremost: Collection[str]) -> dict[str, Curves]:
    """The same term of several sources shares a chart."""
    grouped: dict[str, Curves] = {}
    for name in sorted(
        series, key=lambda name: name not in foremost and name.rpartition("/")[2] not in foremost
    ):
        grouped.setdefault(name.rpartition("/")[2], {})[name] = series[name]
    return dict(list(grouped.items())[:MOST_CHARTS])


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("launcher.views.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_without_control_characters,
    )
    environment.globals |= {"chart_box": charts, "timeline_box": timeline}
    environment.filters |= {
        "number": number,
        "duration": lambda seconds: f"{seconds:.2g}s" if 0.01 <= seconds < 9.5 else display.duration(seconds),
        "when": lambda moment: f"{datetime.fromtimestamp(moment).astimezone():%Y-%m-%d %H:%M:%S %Z}",
        "percent": lambda share: f"{share:.1%}",
    }
    return environment.get_template(name)


def _without_control_characters(value: Any) -> Any:
    return display.printable(value) if type(value) is str else value
