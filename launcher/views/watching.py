"""`launcher status --watch`. All text goes in as `Text`, so none of a user's is taken for markup."""

import itertools
import time
from collections.abc import Sequence
from datetime import datetime

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from launcher.runs.status import RunStatus, run_status
from launcher.views import display
from launcher.views.curves import Point, curves, number, thinned
from trainer.run.folder import Submission
from trainer.run.journal import Follower, Row, merge_history
from trainer.storage import StorageError

_STATE_COLOURS = {"running": "blue", "succeeded": "green", "failed": "red"}
_EVENT_COLOURS = {
    "checkpoint": "dim",
    "group": "yellow",
    "restored": "yellow",
    "recovered": "",
    "succeeded": "green",
}
_BRAILLE_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
"""The bit of each dot of a character, by row and column."""


def watch(submission: Submission) -> RunStatus:
    """Until the run is over. Outside a terminal it prints a line whenever the run has moved."""
    run, console = submission.run, Console(highlight=False)
    history_stream, event_stream = Follower(run.storage, "history"), Follower(run.storage, "events")
    history: list[Row] = []
    events: list[Row] = []
    status, last_line = run_status(submission), ""
    with Live(console=console, auto_refresh=False) as live:
        while True:
            trouble = None
            try:
                status = run_status(run.latest_submission() or submission)
                history.extend(history_stream.read())
                events.extend(event_stream.read())
            except StorageError as error:
                trouble = f"The run's folder cannot be read just now: {error}"
            if console.is_terminal:
                live.update(
                    screen(status, merge_history(history), events, console.size, trouble), refresh=True
                )
            elif (line := trouble or _summary(status)) != last_line:
                print(display.printable(last_line := line), flush=True)
            if not status.is_live:
                return status
            time.sleep(1.0)


def screen(
    status: RunStatus,
    history: Sequence[Row],
    events: Sequence[Row],
    size: tuple[int, int],
    trouble: str | None = None,
) -> RenderableType:
    width, height = size
    error = status.refusal or status.error
    problem = trouble or status.storage_error or (error and str(error)) or status.reason
    problem = f"{display.staleness(status)} {problem or ''}".strip()
    heading: list[RenderableType] = [
        _title(status),
        _progress(status),
        _facts(status),
        *([_line(problem, "red")] if problem else []),
        *(_line(line, "yellow") for line in _set_aside(status, most=max(1, height // 8))),
    ]
    room = height - len(heading) - 2
    event_lines = max(1, min(6, room // 3 - 2))
    recent = sorted(events, key=lambda event: event["time"])
    # Routine saves would crowd out everything else.
    last_save = next((event for event in reversed(recent) if event["kind"] == "checkpoint"), None)
    recent = [event for event in recent if event["kind"] != "checkpoint" or event is last_save]
    log = Group(*map(_event, recent[-event_lines:]))
    plots = _plots(status, history, width, room - event_lines - 2)
    return Group(*heading, plots, Panel(log, title=Text("events"), title_align="left", border_style="dim"))


def _summary(status: RunStatus) -> str:
    state = "  ".join(filter(None, [status.state, _step(status), status.storage_error]))
    return "  ".join([state, *_set_aside(status, most=len(status.bad_nodes))])


def _step(status: RunStatus) -> str:
    return "" if status.is_script else f"step {display.steps(status)}"


def _set_aside(status: RunStatus, most: int) -> list[str]:
    nodes = status.bad_nodes
    if len(nodes) > most:
        return [f"{len(nodes)} set aside: {', '.join(f'{one.node} ({one.fault})' for one in nodes)}"]
    return [f"set aside: {node}" for node in nodes]


def plot(points: Sequence[Point], width: int, height: int) -> list[str]:
    """A curve in Braille characters, each two dots wide and four high."""
    xs, ys = [x for x, _ in points], [y for _, y in points]
    left, across, top, down = min(xs), max(xs) - min(xs), max(ys), max(ys) / 2 - min(ys) / 2
    dots = [
        (
            round((x - left) / across * (2 * width - 1)) if across else 0,
            round((top / 2 - y / 2) / down * (4 * height - 1)) if down else 2 * height,
        )
        for x, y in points
    ]
    cells = [[0] * width for _ in range(height)]
    for (x0, y0), (x1, y1) in itertools.pairwise([dots[0], *dots]):
        length = max(abs(x1 - x0), abs(y1 - y0), 1)
        for along in range(1, length + 1):
            x, y = round(x0 + (x1 - x0) * along / length), round(y0 + (y1 - y0) * along / length)
            cells[y // 4][x // 2] |= _BRAILLE_DOTS[y % 4][x % 2]
    return ["".join(chr(0x2800 + cell) if cell else " " for cell in row) for row in cells]


def _plots(status: RunStatus, history: Sequence[Row], width: int, height: int) -> RenderableType:
    terms, scores = curves(history, "terms"), curves(history, "scores")
    losses = [(name, points, "cyan") for name, points in terms.items() if name.rpartition("/")[2] == "loss"]
    tracked_first = sorted(scores, key=lambda name: name not in status.best)
    validation = [(f"validation {name}", scores[name], "magenta") for name in tracked_first]
    speed = [("samples/s", points, "green") for points in curves(history, "samples_per_second").values()]
    columns, rows = 2 if width >= 70 else 1, 2 if height >= 12 else 1
    chosen = [*losses[:1], *speed, *validation[:1], *losses[1:], *validation[1:]][: columns * rows]
    if not chosen or height < 4:
        return Text("")
    panel_height = min(14, height // -(-len(chosen) // columns))
    panels = [_curve(*one, width // columns, panel_height) for one in chosen]
    grid = Table.grid()
    for start in range(0, len(panels), columns):
        grid.add_row(*panels[start : start + columns])
    return grid


def _curve(name: str, points: list[Point], colour: str, width: int, height: int) -> Panel:
    shown = thinned(points, max(1, width - 12))
    high, low = number(max(y for _, y in shown)), number(min(y for _, y in shown))
    margin = max(len(high), len(low)) + 1
    labels = [high, *[""] * (height - 4), low]
    lines = plot(shown, max(1, width - 4 - margin), height - 2)
    body = [
        Text.assemble((label.ljust(margin), "dim"), (line, colour))
        for label, line in zip(labels, lines, strict=True)
    ]
    title = Text.assemble((display.printable(name), "not dim"), " ", (number(points[-1][1]), "bold not dim"))
    steps = Text(f"steps {number(points[0][0])} to {number(points[-1][0])}")
    return Panel(
        Group(*body),
        title=title,
        title_align="left",
        subtitle=steps,
        subtitle_align="right",
        border_style="dim",
        width=width,
    )


def _title(status: RunStatus) -> Text:
    busy = status.state == "running" and status.activity != "training"
    title = _line(f"{status.name} ", "bold")
    title.append(
        f" {status.activity if busy else status.state} ",
        f"reverse {_STATE_COLOURS.get(status.state, 'yellow')}",
    )
    return title.append(f" on {status.scheduler}, workers: {status.world_size}", "not bold dim")


def _progress(status: RunStatus) -> Table:
    row = Table.grid(expand=True, padding=(0, 1))
    row.add_column(ratio=1)
    row.add_column(no_wrap=True)
    bar = ProgressBar(status.total_steps or 1, status.step, complete_style="blue", finished_style="green")
    row.add_row(bar, Text(f"{_step(status)}  {display.speed(status)}".rstrip()))
    return row


def _facts(status: RunStatus) -> Text:
    facts = {}
    if ledger := status.ledger:
        facts["goodput"] = f"{ledger.goodput():.0%}"
        facts["recoveries"] = str(sum(ledger.recoveries.values()))
        facts["redone"] = str(ledger.steps_redone)
    if status.checkpoint_age is not None:
        facts["saved"] = f"{display.duration(status.checkpoint_age)} ago"
    facts |= {f"best {name}": number(best.value) for name, best in status.best.items()}
    line = _line("")
    for name, value in facts.items():
        line.append(f"{display.printable(name)} ", "dim").append(f"{value}   ")
    line.rstrip()
    return line


def _event(event: Row) -> Text:
    line = _line("").append(f"{datetime.fromtimestamp(event['time']):%H:%M:%S} ", "dim")
    return line.append(_line(event["message"], _EVENT_COLOURS.get(event["kind"], "red")))


def _line(text: str, style: str = "") -> Text:
    return Text(display.printable(text).replace("\n", " "), style, no_wrap=True, overflow="ellipsis")
